-- Which members a ticket runs on.

-- A prefix that so many workers of one role hold, such as a system prompt, draws no request: all will soon have it.
local CROWD = 3
-- Nor does one that is less than this share of its prompt.
local LEAST_SHARE = 1 / 16
-- What fetching a token's KV costs a prefill worker, against computing it.
local FETCH_COST = 1 / 4
local TIES = 8  -- equally loaded workers that are compared

local function first_of(key, fits)
  for id in walk('ZRANGE', key) do
    if fits(id) then return id end
  end
end

-- What a waiting ticket may run on. `workers` is "decode", "prefill" (pooling) or "both" (images).
local function options_for(fleet, ticket)
  local group, avoided = group_of(fleet), {}
  for _, id in ipairs(split(call('HGET', P .. 'avoid', gateway_of(ticket.name)))) do avoided[id] = true end
  local function able(id, fingerprint, length)
    local member = not avoided[id] and ready(id)
    return member and (fingerprint == NOBODY or member.fingerprint == fingerprint) and member.context >= length
  end

  local options = {choosy = false}  -- whether it has passed over a worker, which another ticket might take
  function options.postprocessor()
    return first_of('open:postprocessor:' .. group, function(id) return able(id, NOBODY, 0) end)
  end
  function options.prefills_for(decode)
    local fingerprint = match(ready(decode).fingerprint, '[^+]+')  -- what follows a + concerns sampling alone
    return function(id) return able(id, fingerprint, ticket.tokens) end
  end
  function options.fits(id)
    local fits = able(id, ticket.fingerprint, ticket.length) and ready(id).fleet == fleet
      and (ticket.workers ~= 'both' or first_of('backlog:prefill:' .. group, options.prefills_for(id)))
    options.choosy = options.choosy or not fits
    return fits
  end
  return options
end

-- The first of a sorted set, and its score. Among equals it is one that has been given few tokens, so that an idle
-- cluster fills all its caches and not just a few.
local function least_loaded(key, fits)
  local best = first_of(key, fits)
  if not best then return end
  local score, given = call('ZSCORE', P .. key, best), count('placed', best)
  local skipped = tonumber(time[2]) % math.max(1, call('ZCOUNT', P .. key, score, score) - TIES + 1)
  for _, id in ipairs(call('ZRANGEBYSCORE', P .. key, score, score, 'LIMIT', skipped, TIES)) do
    local own = count('placed', id)
    if own < given and fits(id) then best, given = id, own end
  end
  return best, tonumber(score)
end

local function listed_blocks(fleet, ticket)
  ticket.listed = ticket.listed or look_up(group_of(fleet), ticket.seek)
  return ticket.listed
end

-- The share of the prompt that so many blocks are.
local function share(ticket, blocks)
  return blocks / tonumber(sub(ticket.seek, 1, DEPTH_DIGITS))
end

-- The fleet's workers that hold a part of the prompt, each with the blocks that it has beyond the common ones.
local function advantages(fleet, ticket)
  local holders, seen, common = {}, {}, 0
  for _, block in ipairs(listed_blocks(fleet, ticket)) do
    local ids = split(block.holders)
    for _, id in ipairs(ids) do
      if not seen[id] and ready(id) and ready(id).fleet == fleet then
        holders[#holders + 1] = {id = id, depth = block.depth}
      end
      seen[id] = true
    end
    if #holders >= CROWD or #ids == MAX_HOLDERS then
      common = block.depth
      break
    end
  end
  local ahead = {}
  for _, holder in ipairs(holders) do
    holder.blocks = holder.depth - common
    if share(ticket, holder.blocks) >= LEAST_SHARE then ahead[#ahead + 1] = holder end
  end
  return ahead
end

-- The least loaded worker with a free slot, unless another holds enough of the prompt. Any can fetch a prefix, so one
-- is worth only a few running choices: 3 for all of 20 blocks, and 9 for all of 8,000.
local function choose_worker(fleet, ticket, fits)
  local best, least = least_loaded('open:' .. fleet, fits)
  if not best then return end
  for _, holder in ipairs(advantages(fleet, ticket)) do
    local load = count('load', holder.id)
    local cost = load - share(ticket, holder.blocks) * math.log(1 + holder.blocks)
    if cost < least and load < ready(holder.id).slots and fits(holder.id) then best, least = holder.id, cost end
  end
  return best
end

-- The prefill worker with the fewest queued tokens, unless another is spared enough fetching.
local function choose_prefill(group, ticket, fits)
  local fleet = 'prefill:' .. group
  local best, least = least_loaded('backlog:' .. fleet, fits)
  if not best then return NOBODY end
  for _, holder in ipairs(advantages(fleet, ticket)) do
    local backlog = tonumber(call('ZSCORE', P .. 'backlog:' .. fleet, holder.id) or 0)
    local cost = backlog - FETCH_COST * share(ticket, holder.blocks) * ticket.tokens
    if cost < least and fits(holder.id) then best, least = holder.id, cost end
  end
  return best
end

-- Turns a waiting ticket into one that holds `slots` on `worker`, and tells its gateway.
local function grant(ticket, slots, worker, postprocessor, options)
  local request, decode, prefill = request_of(ticket.name), NOBODY, worker
  keep(ticket.name, 0)
  request.waiting = NOBODY
  hold(request, ticket.name, slots, worker, postprocessor)
  local deepest = listed_blocks(request.fleet, ticket)[1]
  local uncached = format('%d', math.ceil(ticket.tokens * (1 - (deepest and share(ticket, deepest.depth) or 0))))
  if ticket.workers ~= 'prefill' then
    decode, prefill = worker, choose_prefill(group_of(request.fleet), ticket, options.prefills_for(worker))
    for _, id in ipairs({decode, prefill}) do
      if id ~= NOBODY then add('placed', id, uncached + 1) end
    end
  end
  -- An estimate, which the worker's next heartbeat replaces.
  if prefill ~= NOBODY then call('ZINCRBY', P .. 'backlog:' .. ready(prefill).fleet, uncached, prefill) end
  local records = call('HMGET', P .. 'members', postprocessor, decode, prefill)
  tell('granted', ticket.name, slots, {records[1] or '', records[2] or '', records[3] or ''})
end
