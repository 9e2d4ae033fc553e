-- Every change to the cluster's state in Redis. Each operation is atomic, and may be run twice.
--
-- KEYS[1] prefixes all keys:
--   epoch             new whenever Redis has lost its state
--   version           new whenever a member joins, drains or leaves
--   members           id -> Member, as last reported
--   alive             id, scored by when its heartbeat runs out
--   ready             id -> "role pool fingerprint slots", for members that take new work
--   pool:ROLE:MODEL   ready ids, scored by load
--   slots             role -> the slots of its ready members
--   load              id -> the choices placed on it; "*" -> all admitted choices
--   tickets:GATEWAY   ticket -> "state weight postprocessor decode"
--   queue             waiting tickets, scored by priority; a ticket's name begins with its arrival time
--   prefixes, recent  probe -> the decode worker that last got that block, and the probes by last use

local P = KEYS[1]
local call, match, sub = redis.call, string.match, string.sub
local NOBODY = '-'
local MAX_PREFIXES = 100000
local PROBE_BYTES = 18
-- One more running choice on a worker weighs as much as this many cached blocks.
local BLOCKS_PER_CHOICE = 4

local time = call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
local stamp = time[1] .. '.' .. time[2]

local function split(text)
  local words = {}
  for word in string.gmatch(text or '', '%S+') do words[#words + 1] = word end
  return words
end

local function count(key, field)
  return tonumber(call('HGET', P .. key, field) or 0)
end

local function add(key, field, amount)
  local total = call('HINCRBY', P .. key, field, amount)
  if total <= 0 then call('HDEL', P .. key, field) end
  return math.max(total, 0)
end

local function slice(text)
  local probes = {}
  for i = 1, #text / PROBE_BYTES do probes[i] = sub(text, (i - 1) * PROBE_BYTES + 1, i * PROBE_BYTES) end
  return probes
end

local known = {}
local function ready(id)
  if not known[id] then
    local role, pool, fingerprint, slots = match(call('HGET', P .. 'ready', id) or '', '(%S+) (%S+) (%S+) (%S+)')
    known[id] = role and {role = role, pool = pool, fingerprint = fingerprint, slots = tonumber(slots)}
  end
  return known[id]
end

-- Tickets

local function add_load(id, weight)
  if id == NOBODY then return end
  local load, member = add('load', id, weight), ready(id)
  if member then call('ZADD', P .. member.pool, load, id) end
end

local function tickets_of(ticket)
  return P .. 'tickets:' .. match(ticket, '@(.*)')
end

local function hold(ticket, weight, postprocessor, decode)
  call('HSET', tickets_of(ticket), ticket, table.concat({'admitted', weight, postprocessor, decode}, ' '))
  add('load', '*', weight)
  add_load(postprocessor, weight)
  add_load(decode, weight)
end

local function enqueue(ticket, weight, priority)
  call('HSET', tickets_of(ticket), ticket, 'queued ' .. weight)
  call('ZADD', P .. 'queue', priority, ticket)
end

local function drop(ticket)
  local words = split(call('HGET', tickets_of(ticket), ticket))
  call('HDEL', tickets_of(ticket), ticket)
  call('ZREM', P .. 'queue', ticket)
  if words[1] == 'admitted' and words[2] ~= '0' then
    add('load', '*', '-' .. words[2])
    add_load(words[3], '-' .. words[2])
    add_load(words[4], '-' .. words[2])
  end
  return words[2]
end

local function drop_all(gateway)
  for _, ticket in ipairs(call('HKEYS', P .. 'tickets:' .. gateway)) do drop(ticket) end
end

-- A cluster that only embeds has no decode workers. One with no workers admits a few, to wait for their return.
local function has_room()
  local capacity = count('slots', 'decode')
  if capacity == 0 then capacity = count('slots', 'prefill') end
  if capacity == 0 then capacity = tonumber(ARGV[2]) end
  return count('load', '*') < capacity
end

local function admit_waiting()
  while true do
    local ticket = call('ZRANGE', P .. 'queue', 0, 0)[1]
    if not ticket or not has_room() then return end
    local weight = drop(ticket)
    if weight then
      hold(ticket, weight, NOBODY, NOBODY)
      call('PUBLISH', P .. 'news:' .. match(ticket, '@(.*)'), ticket)
    end
  end
end

-- Members

local function announce()
  call('SET', P .. 'version', stamp)
  call('PUBLISH', P .. 'news', '')
end

local function retire(id)
  local member = ready(id)
  if not member then return end
  call('HDEL', P .. 'ready', id)
  known[id] = nil
  call('ZREM', P .. member.pool, id)
  if member.slots > 0 then add('slots', member.role, string.format('-%d', member.slots)) end
  announce()
end

local function remove(id)
  retire(id)
  drop_all(id)
  call('HDEL', P .. 'members', id)
  call('ZREM', P .. 'alive', id)
  announce()
end

local function expire()
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. 'alive', '-inf', now)) do remove(id) end
end

-- Placement

-- The least loaded member of a pool that `fits`.
local function lightest(role, model, fits)
  local first, size = 0, 1
  while true do
    local page = call('ZRANGE', P .. 'pool:' .. role .. ':' .. model, first, first + size - 1)
    if #page == 0 then return end
    for _, id in ipairs(page) do
      if fits(id) then return id end
    end
    first, size = first + size, size * 4
  end
end

-- A probe is a block's depth in the prompt, as 6 digits, and then its hash. They come deepest first.
local function choose_decode(model, fits, probes)
  local best = lightest('decode', model, fits)
  if not best or #probes == 0 then return best end
  local load = count('load', best)
  local best_cost, seen = load * BLOCKS_PER_CHOICE, {}
  for i, holder in ipairs(call('HMGET', P .. 'prefixes', unpack(probes))) do
    if holder and not seen[holder] then
      seen[holder] = true
      local depth = tonumber(sub(probes[i], 1, 6))
      if load * BLOCKS_PER_CHOICE - depth >= best_cost then break end  -- nobody is lighter than `load`
      local member, held = ready(holder), count('load', holder)
      local cost = held * BLOCKS_PER_CHOICE - depth
      local able = member and member.pool == 'pool:decode:' .. model and held < member.slots
      if able and cost < best_cost and fits(holder) then best, best_cost = holder, cost end
    end
  end
  return best
end

local function remember(decode, probes)
  if #probes == 0 then return end
  local holders, times = {}, {}
  for i, probe in ipairs(probes) do
    holders[2 * i - 1], holders[2 * i] = probe, decode
    times[2 * i - 1], times[2 * i] = time[1], probe
  end
  -- Redis keeps a small hash as a list, which each probe would search from the start, unless one value is long.
  call('HSET', P .. 'prefixes', NOBODY, string.rep(NOBODY, 65), unpack(holders))
  call('ZADD', P .. 'recent', unpack(times))
  local excess = call('ZCARD', P .. 'recent') - MAX_PREFIXES
  if excess > 0 then
    call('HDEL', P .. 'prefixes', unpack(call('ZRANGE', P .. 'recent', 0, excess - 1)))
    call('ZREMRANGEBYRANK', P .. 'recent', 0, excess - 1)
  end
  call('EXPIRE', P .. 'prefixes', 3600)
  call('EXPIRE', P .. 'recent', 3600)
end

-- Operations

local operations = {}

function operations.beat(id, record, lifetime, role, model, fingerprint, slots, draining, queued_tokens)
  call('SET', P .. 'epoch', stamp, 'NX')
  call('HSET', P .. 'members', id, record)
  call('ZADD', P .. 'alive', now + tonumber(lifetime), id)
  local pool = 'pool:' .. role .. ':' .. model
  if draining == '1' then
    retire(id)
  else
    if call('HSETNX', P .. 'ready', id, table.concat({role, pool, fingerprint, slots}, ' ')) == 1 then
      add('slots', role, slots)
      announce()
    end
    call('ZADD', P .. pool, role == 'prefill' and queued_tokens or count('load', id), id)
  end
  expire()
  admit_waiting()
  return {
    call('GET', P .. 'epoch'), call('GET', P .. 'version') or '', call('HLEN', P .. 'tickets:' .. id),
  }
end

function operations.leave(id)
  remove(id)
  admit_waiting()
end

function operations.members()
  expire()
  return call('HVALS', P .. 'members')
end

-- `needs` is "decode", "prefill" (pooling) or "both" (media). A ticket that is placed again keeps its slot.
function operations.place(ticket, weight, priority, max_queued, needs, model, fingerprint, tokens, avoid, seek, note)
  if not call('ZSCORE', P .. 'alive', match(ticket, '@(.*)')) then return {'unknown'} end
  local state = match(call('HGET', tickets_of(ticket), ticket) or '', '%S+')
  if state == 'queued' then return {'queued'} end
  if not state and not has_room() then
    if call('ZCARD', P .. 'queue') >= tonumber(max_queued) then return {'full'} end
    enqueue(ticket, weight, priority)
    return {'queued'}
  end
  if state then drop(ticket) end

  local avoided = {}
  for _, id in ipairs(split(avoid)) do avoided[id] = true end
  local function matching(wanted)
    return function(id) return not avoided[id] and (wanted == NOBODY or ready(id).fingerprint == wanted) end
  end
  local function prefill_for(decode)
    return lightest('prefill', model, matching(ready(decode).fingerprint))
  end

  local postprocessor, decode, prefill
  if needs == 'prefill' then
    prefill = lightest('prefill', model, matching(fingerprint))
  else
    local same = matching(fingerprint)
    postprocessor = lightest('postprocessor', model, matching(NOBODY))
    local function fits(id) return same(id) and (needs == 'decode' or prefill_for(id)) end
    decode = choose_decode(model, fits, slice(seek))
    prefill = decode and prefill_for(decode)
  end
  if not (needs == 'prefill' and prefill or postprocessor and decode) then
    -- What waits for a prefill worker leaves its slots to text, which decode can serve alone.
    hold(ticket, needs == 'decode' and weight or 0, NOBODY, NOBODY)
    admit_waiting()
    return {'nobody'}
  end

  hold(ticket, weight, postprocessor or NOBODY, decode or NOBODY)
  if decode then remember(decode, slice(note)) end
  -- An estimate, which the worker's next heartbeat replaces.
  if prefill then call('ZINCRBY', P .. ready(prefill).pool, tokens, prefill) end
  local records = call('HMGET', P .. 'members', postprocessor or NOBODY, decode or NOBODY, prefill or NOBODY)
  return {'placed', records[1] or '', records[2] or '', records[3] or ''}
end

function operations.release(ticket)
  drop(ticket)
  admit_waiting()
end

-- Replaces a gateway's tickets by its own account: a line each, "ticket weight priority [postprocessor decode]".
function operations.restore(gateway, account)
  drop_all(gateway)
  for line in string.gmatch(account, '[^\n]+') do
    local words = split(line)
    if words[4] then hold(words[1], words[2], words[4], words[5]) else enqueue(words[1], words[2], words[3]) end
  end
  admit_waiting()
end

return operations[ARGV[1]](unpack(ARGV, 3))
