-- Whose turn it is, and who gives way.
--
-- Callers share a fleet's slots by a virtual token counter (Sheng et al., "Fairness in Serving Large Language Models").
-- A caller's requests go by priority, and at equal priority get equal slots, and so equal tokens a step.

-- A caller is ranked by what it will have been served 64 steps from now: a generated token counts 2. By the counter
-- alone, whoever is a token behind would take every slot, and then lose them all.
local SLOT_WORTH = 128

local function outlook(account)
  return account.served + SLOT_WORTH * account.slots
end

-- First those that hold nothing, so that a caller's debt never keeps it from one slot.
local function ranked(fleet)
  local order = {}
  for _, account in pairs(accounts_of(fleet)) do order[#order + 1] = account end
  table.sort(order, function(a, b)
    if (a.slots == 0) ~= (b.slots == 0) then return a.slots == 0 end
    if outlook(a) ~= outlook(b) then return outlook(a) < outlook(b) end
    return a.caller < b.caller
  end)
  return order
end

-- The slots that one caller may take from another: enough to even their outlooks, but the other keeps at least half as
-- many as the taker then has. So it never loses its last.
local function due_between_callers(taker, giver)
  local even = math.floor((outlook(giver) - outlook(taker)) / (2 * SLOT_WORTH))
  return math.min(math.max(even, taker.slots == 0 and 1 or 0), math.floor((2 * giver.slots - taker.slots) / 3))
end

local function due_between_requests(taker, giver)
  if giver.priority ~= taker.priority then return giver.priority > taker.priority and giver.slots or 0 end
  return math.floor((giver.slots - taker.slots) / 2)
end

-- Preempts up to `due(request)` slots of a caller's least deserving request. Its newest ticket has least to replay.
local function preempt(fleet, caller, due, fits)
  for giver in requests_in('ZREVRANGE', 'running', fleet, caller) do
    local most = due(giver)
    if most < 1 then return end
    for name in walk('ZREVRANGE', 'held:' .. giver.name) do
      local ticket = read_ticket(name)
      if fits(ticket.worker) then
        local taken = math.min(most, ticket.slots)
        keep(name, ticket.slots - taken)
        tell('preempted', name, ticket.slots - taken)
        return ticket.worker, taken
      end
    end
  end
end

-- A worker for the ticket and its slots there: free ones, else another caller's, else its own caller's.
local function find_slots(order, account, request, ticket, fits)
  local fleet = request.fleet
  local worker, slots = choose_worker(fleet, ticket, fits)
  if worker then return worker, math.min(ticket.wanted, ready(worker).slots - count('load', worker)) end
  for i = #order, 1, -1 do
    local due = order[i] == account and 0 or math.min(ticket.wanted, due_between_callers(account, order[i]))
    if due > 0 then worker, slots = preempt(fleet, order[i].caller, function() return due end, fits) end
    if worker then return worker, slots end
  end
  local function due(giver) return math.min(ticket.wanted, due_between_requests(request, giver)) end
  return preempt(fleet, account.caller, due, fits)
end

-- Grants the best ticket that can be, and gives it.
local function grant_next(fleet)
  local order = ranked(fleet)
  for _, account in ipairs(order) do
    for request in requests_in('ZRANGE', 'waiting', fleet, account.caller) do
      local ticket = read_ticket(request.waiting)
      local options = options_for(fleet, ticket)
      local postprocessor = ticket.workers == 'prefill' and NOBODY or options.postprocessor()
      if postprocessor then
        local worker, slots = find_slots(order, account, request, ticket, options.fits)
        if worker then
          grant(ticket, slots, worker, postprocessor, options)
          return ticket
        end
        if not options.choosy then break end  -- those behind it would fare no better
      end
    end
  end
end

-- `thorough` leaves no free slot unused, as is right before anyone is refused.
local function dispatch(thorough)
  for _, fleet in ipairs(call('SMEMBERS', P .. 'contended')) do
    -- A request with more prompts asks for its next at once. Slots given away meanwhile might have to be taken back.
    repeat
      local granted = grant_next(fleet)
    until not granted or (granted.more and not thorough)
    local waiting = 0
    for _, account in pairs(accounts_of(fleet)) do waiting = waiting + account.waiting end
    if waiting == 0 then call('SREM', P .. 'contended', fleet) end
  end
end

-- A full queue refuses the newest request of the caller that has most in it, so that no caller can fill it for others.
local function trim_queue(group, newcomer, most)
  local queue, queued = P .. 'queue:' .. group, 'queued:' .. group
  if call('ZCARD', queue) <= most or not call('ZSCORE', queue, newcomer) then return end
  local longest, counts = match(newcomer, '%S+'), call('HGETALL', P .. queued)
  local length, refused = count(queued, longest), newcomer
  for i = 1, #counts, 2 do
    if tonumber(counts[i + 1]) > length then
      longest, length = counts[i], tonumber(counts[i + 1])
      refused = call('ZREVRANGEBYLEX', queue, '(' .. longest .. '!', '-', 'LIMIT', 0, 1)[1]
    end
  end
  local ticket = match(refused, ' (.*)')
  keep(ticket, 0)
  tell('refused', ticket, 0)
end
