-- Who holds which slots, and who waits. The files in this folder are one script, in the order that store.py gives.
--
-- A request is named ARRIVAL@GATEWAY, and its tickets REQUEST/NUMBER. A fleet is ROLE:GROUP: the members of one role
-- that have one deployment, model revision and secret. KEYS[1] prefixes all keys:
--   epoch                 new whenever Redis has lost its state
--   version               new whenever a member joins, drains or leaves
--   members               id -> Member, as last reported
--   alive                 id, scored by when its heartbeat runs out
--   lost                  id, scored by when its heartbeat ran out, for a minute
--   ready                 id -> "fleet fingerprint slots context", for members that take new work
--   open:FLEET            ready ids with a free slot, scored by load
--   backlog:FLEET         ready prefill workers, scored by the prompt tokens that they have queued
--   load                  id -> the slots held on it
--   turns, avoid          gateway -> the number of its last call; the members that it suspects
--   inbox:GATEWAY         the events that it has not read
--   tickets:GATEWAY       ticket -> "held slots worker postprocessor", or "waiting" and its need
--   requests              request -> "fleet caller priority slots waiting-ticket"
--   held:REQUEST          its tickets that hold slots, oldest first
--   callers:FLEET         caller -> "served slots waiting"
--   running:FLEET:CALLER  its requests that hold slots, by priority, then slots, then arrival
--   waiting:FLEET:CALLER  its requests that wait, in the same order
--   contended             the fleets that have had a waiting request since they were last looked at
--   queue:GROUP           "caller ticket" for requests that have not begun
--   queued:GROUP          caller -> how many of those
-- index.lua has some more.

local P = KEYS[1]
local call, match, sub, format = redis.call, string.match, string.sub, string.format
local NOBODY = '-'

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
  local total = call('HINCRBY', P .. key, field, format('%d', amount))
  if total <= 0 then call('HDEL', P .. key, field) end
  return math.max(total, 0)
end

-- Yields the entries of a sorted set, in pages that grow, as most walks end at the first.
local function walk(command, key)
  local page, index, first, size = {}, 0, 0, 1
  return function()
    if index == #page then
      page, index = call(command, P .. key, first, first + size - 1), 0
      first, size = first + size, size * 4
    end
    index = index + 1
    return page[index]
  end
end

local function group_of(fleet)
  return match(fleet, ':(.*)')
end

-- Members

local known = {}
local function ready(id)
  if not known[id] then
    local words = split(call('HGET', P .. 'ready', id))
    known[id] = words[1] and {
      fleet = words[1], fingerprint = words[2], slots = tonumber(words[3]), context = tonumber(words[4]),
    }
  end
  return known[id]
end

-- A member without slots, a postprocessor, is never full.
local function add_load(id, slots)
  if id == NOBODY then return end
  local load, member = add('load', id, slots), ready(id)
  if not member then return end
  if member.slots == 0 or load < member.slots then
    call('ZADD', P .. 'open:' .. member.fleet, load, id)
  else
    call('ZREM', P .. 'open:' .. member.fleet, id)
  end
end

-- Callers. Their accounts are read once, and written back by `close_accounts`.

local accounts = {}
local function accounts_of(fleet)
  if not accounts[fleet] then
    local fields = call('HGETALL', P .. 'callers:' .. fleet)
    accounts[fleet] = {}
    for i = 1, #fields, 2 do
      local words = split(fields[i + 1])
      accounts[fleet][fields[i]] = {
        caller = fields[i], written = fields[i + 1],
        served = tonumber(words[1]), slots = tonumber(words[2]), waiting = tonumber(words[3]),
      }
    end
  end
  return accounts[fleet]
end

-- Nobody saves up: what a caller left unused while it did not wait is gone. It starts level with the least served of
-- those who wait or, if nobody does, with the most served.
local function level(fleet, account)
  local least, most = nil, 0
  for _, other in pairs(accounts_of(fleet)) do
    if other.waiting > 0 then least = math.min(least or other.served, other.served) end
    most = math.max(most, other.served)
  end
  account.served = math.max(account.served, least or most)
end

local function account_of(fleet, caller)
  local all = accounts_of(fleet)
  if not all[caller] then
    all[caller] = {caller = caller, served = 0, slots = 0, waiting = 0}
    level(fleet, all[caller])
  end
  return all[caller]
end

local function close_accounts()
  for fleet, all in pairs(accounts) do
    for caller, account in pairs(all) do
      local text = format('%.0f %d %d', account.served, account.slots, account.waiting)
      if account.slots == 0 and account.waiting == 0 then
        call('HDEL', P .. 'callers:' .. fleet, caller)
      elseif text ~= account.written then
        call('HSET', P .. 'callers:' .. fleet, caller, text)
      end
    end
  end
end

-- Requests

local SLOT_DIGITS = 6

local function read_request(name)
  local words = split(call('HGET', P .. 'requests', name))
  return words[1] and {
    name = name, fleet = words[1], caller = words[2], priority = tonumber(words[3]), slots = tonumber(words[4]),
    waiting = words[5],
  }
end

local function request_of(ticket, fleet, caller, priority)
  local name = match(ticket, '[^/]+')
  return read_request(name)
    or {name = name, fleet = fleet, caller = caller, priority = tonumber(priority), slots = 0, waiting = NOBODY}
end

-- Yields the requests of a caller's `running` or `waiting`.
local function requests_in(command, list, fleet, caller)
  local entries = walk(command, list .. ':' .. fleet .. ':' .. caller)
  return function()
    local entry = entries()
    return entry and read_request(sub(entry, SLOT_DIGITS + 1))
  end
end

-- The one place where a request changes: it gains `slots`, and `waiting` becomes the ticket that it waits with.
local function change(request, slots, waiting)
  local account, owner = account_of(request.fleet, request.caller), request.fleet .. ':' .. request.caller
  local function enter(sign)
    local entry = format('%0' .. SLOT_DIGITS .. 'd', request.slots) .. request.name
    for list, listed in pairs({running = request.slots > 0, waiting = request.waiting ~= NOBODY}) do
      if listed and sign > 0 then call('ZADD', P .. list .. ':' .. owner, request.priority, entry) end
      if listed and sign < 0 then call('ZREM', P .. list .. ':' .. owner, entry) end
    end
    account.slots = account.slots + sign * request.slots
    account.waiting = account.waiting + (request.waiting ~= NOBODY and sign or 0)
  end
  enter(-1)
  request.slots, request.waiting = request.slots + slots, waiting
  enter(1)
  if request.slots == 0 and waiting == NOBODY then
    call('HDEL', P .. 'requests', request.name)
  else
    local text = format('%s %s %d %d %s', request.fleet, request.caller, request.priority, request.slots, waiting)
    call('HSET', P .. 'requests', request.name, text)
  end
end

-- Tickets

local function gateway_of(ticket)
  return match(ticket, '@([^/]+)')
end

local function read_ticket(ticket)
  local words = split(call('HGET', P .. 'tickets:' .. gateway_of(ticket), ticket))
  if words[1] == 'held' then
    return {name = ticket, slots = tonumber(words[2]), worker = words[3], postprocessor = words[4]}
  end
  return words[1] and {
    name = ticket, wanted = tonumber(words[2]), more = words[3] == '1', workers = words[4], fingerprint = words[5],
    tokens = tonumber(words[6]), length = tonumber(words[7]), seek = words[8],
  }
end

local function write_ticket(ticket, ...)
  call('HSET', P .. 'tickets:' .. gateway_of(ticket), ticket, table.concat({...}, ' '))
end

local function hold(request, ticket, slots, worker, postprocessor)
  write_ticket(ticket, 'held', format('%d', slots), worker, postprocessor)
  call('ZADD', P .. 'held:' .. request.name, 0, ticket)
  add_load(worker, slots)
  add_load(postprocessor, slots)
  change(request, slots, request.waiting)
end

-- Lowers a ticket to at most `slots`. One that waits is withdrawn.
local function keep(name, slots)
  local ticket = read_ticket(name)
  if not ticket or (ticket.slots and ticket.slots <= slots) then return end
  local request = request_of(name)
  if ticket.slots then
    add_load(ticket.worker, slots - ticket.slots)
    add_load(ticket.postprocessor, slots - ticket.slots)
    change(request, slots - ticket.slots, request.waiting)
  else
    change(request, 0, NOBODY)
    local group = group_of(request.fleet)
    if call('ZREM', P .. 'queue:' .. group, request.caller .. ' ' .. name) == 1 then
      add('queued:' .. group, request.caller, -1)
    end
  end
  if slots > 0 then
    write_ticket(name, 'held', format('%d', slots), ticket.worker, ticket.postprocessor)
  else
    call('HDEL', P .. 'tickets:' .. gateway_of(name), name)
    call('ZREM', P .. 'held:' .. request.name, name)
  end
end

local function drop_all(gateway)
  for _, ticket in ipairs(call('HKEYS', P .. 'tickets:' .. gateway)) do keep(ticket, 0) end
  call('DEL', P .. 'inbox:' .. gateway)
end

local calling  -- the gateway that will read its inbox as this script ends

-- An event is six values: its kind, a ticket, its slots, and the records of a postprocessor, a decode and a prefill.
local function tell(kind, ticket, slots, records)
  local gateway = gateway_of(ticket)
  call('RPUSH', P .. 'inbox:' .. gateway, kind, ticket, format('%d', slots), unpack(records or {'', '', ''}))
  if gateway ~= calling then call('PUBLISH', P .. 'news:' .. gateway, 'inbox') end
end
