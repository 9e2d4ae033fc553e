-- What members call. Each operation is atomic, and may be run twice.

local function announce()
  call('SET', P .. 'version', stamp)
  call('PUBLISH', P .. 'news', '')
end

local function retire(id)
  local member = ready(id)
  if not member then return end
  call('HDEL', P .. 'ready', id)
  known[id] = nil
  call('ZREM', P .. 'open:' .. member.fleet, id)
  call('ZREM', P .. 'backlog:' .. member.fleet, id)
  announce()
end

local function remove(id)
  retire(id)
  drop_all(id)
  for _, key in ipairs({'members', 'turns', 'avoid'}) do call('HDEL', P .. key, id) end
  call('ZREM', P .. 'alive', id)
  announce()
end

local function lose(id)
  remove(id)
  call('ZADD', P .. 'lost', now, id)
  call('ZREMRANGEBYSCORE', P .. 'lost', '-inf', now - 60000)
end

local function expire()
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'alive', '-inf', now)) do lose(id) end
end

local operations = {lose = lose, update_index = update_index, find_holders = find_holders}

function operations.beat(id, record, lifetime, fleet, fingerprint, slots, context, draining, queued_tokens)
  call('SET', P .. 'epoch', stamp, 'NX')
  call('HSET', P .. 'members', id, record)
  call('ZADD', P .. 'alive', now + tonumber(lifetime), id)
  if draining == '1' then
    retire(id)
  else
    if call('HSETNX', P .. 'ready', id, table.concat({fleet, fingerprint, slots, context}, ' ')) == 1 then
      add_load(id, 0)
      announce()
    end
    if match(fleet, '^prefill:') then call('ZADD', P .. 'backlog:' .. fleet, queued_tokens, id) end
  end
  expire()
  return {call('GET', P .. 'epoch'), call('GET', P .. 'version') or ''}
end

function operations.leave(id)
  remove(id)
end

function operations.members()
  expire()
  return call('HVALS', P .. 'members')
end

function operations.lost()
  return call('ZRANGE', P .. 'lost', 0, -1)
end

-- Takes other releases' prefixes. Every protocol must keep `alive`, and begin an id with its role.
function operations.alive_under(...)
  local ids = {}
  for _, prefix in ipairs({...}) do
    for _, id in ipairs(call('ZRANGEBYSCORE', prefix .. 'alive', now, '+inf')) do ids[#ids + 1] = id end
  end
  return ids
end

local changes, newcomers = {}, {}

function changes.serve(fleet, caller, tokens)
  local account = accounts_of(fleet)[caller]
  if account then account.served = account.served + tonumber(tokens) end
end

function changes.keep(ticket, slots)
  keep(ticket, tonumber(slots))
end

function changes.hold(ticket, fleet, caller, priority, slots, worker, postprocessor)
  hold(request_of(ticket, fleet, caller, priority), ticket, tonumber(slots), worker, postprocessor)
end

-- A request is "new" until it has had a slot. It "waits" if it was new and has been let into the queue before.
function changes.ask(ticket, fleet, caller, priority, state, ...)
  local account = account_of(fleet, caller)
  if state ~= 'begun' then
    if account.waiting == 0 then level(fleet, account) end
    local group, entry = group_of(fleet), caller .. ' ' .. ticket
    call('ZADD', P .. 'queue:' .. group, 0, entry)
    add('queued:' .. group, caller, 1)
    if state == 'new' then table.insert(newcomers, 1, {group = group, entry = entry}) end
  end
  write_ticket(ticket, 'waiting', ...)
  change(request_of(ticket, fleet, caller, priority), 0, ticket)
  call('SADD', P .. 'contended', fleet)
end

-- Takes a gateway's changes, a line each, hands out what slots it can, and gives the gateway's events. Its calls are
-- numbered: after one that was lost or repeated it is told "lost", and sends its whole account with `whole` set.
function operations.exchange(gateway, turn, whole, max_queued, avoid, lines)
  if not call('ZSCORE', P .. 'alive', gateway) then return {'unknown'} end
  if whole == '1' then
    drop_all(gateway)
  elseif count('turns', gateway) + 1 ~= tonumber(turn) then
    return {'lost'}
  end
  calling = gateway
  call('HSET', P .. 'turns', gateway, turn)
  call('HSET', P .. 'avoid', gateway, avoid)
  for line in string.gmatch(lines, '[^\n]+') do
    local words = split(line)
    changes[words[1]](unpack(words, 2))
  end
  local overfull = false
  for _, newcomer in ipairs(newcomers) do
    overfull = overfull or call('ZCARD', P .. 'queue:' .. newcomer.group) > tonumber(max_queued)
  end
  dispatch(overfull)
  for _, newcomer in ipairs(newcomers) do trim_queue(newcomer.group, newcomer.entry, tonumber(max_queued)) end
  local events = call('LRANGE', P .. 'inbox:' .. gateway, 0, -1)
  call('DEL', P .. 'inbox:' .. gateway)
  return {'done', events}
end

local result = operations[ARGV[1]](unpack(ARGV, 2))
close_accounts()
return result
