-- Which members a ticket runs on.

local MAX_PREFIXES = 100000
local PROBE_BYTES = 18
-- One more running choice on a worker weighs as much as this many cached blocks.
local BLOCKS_PER_CHOICE = 4

local function slice(text)
  local probes = {}
  for i = 1, math.floor(#text / PROBE_BYTES) do probes[i] = sub(text, (i - 1) * PROBE_BYTES + 1, i * PROBE_BYTES) end
  return probes
end

local function first_of(key, fits)
  for id in walk('ZRANGE', key) do
    if fits(id) then return id end
  end
end

-- What a waiting ticket may run on. `workers` is "decode", "prefill" (pooling) or "both" (images).
local function options_for(fleet, ticket)
  local group, avoided = match(fleet, ':(.*)'), {}
  for _, id in ipairs(split(call('HGET', P .. 'avoid', gateway_of(ticket.name)))) do avoided[id] = true end
  local function able(id, fingerprint, length)
    local member = not avoided[id] and ready(id)
    return member and (fingerprint == NOBODY or member.fingerprint == fingerprint) and member.context >= length
  end

  local options = {choosy = false}  -- whether it has passed over a worker, which another ticket might take
  function options.postprocessor()
    return first_of('open:postprocessor:' .. group, function(id) return able(id, NOBODY, 0) end)
  end
  function options.prefill_for(decode)
    local fingerprint = match(ready(decode).fingerprint, '[^+]+')  -- what follows a + concerns sampling alone
    return first_of('backlog:prefill:' .. group, function(id) return able(id, fingerprint, ticket.tokens) end)
  end
  function options.fits(id)
    local fits = able(id, ticket.fingerprint, ticket.length) and ready(id).fleet == fleet
      and (ticket.workers ~= 'both' or options.prefill_for(id))
    options.choosy = options.choosy or not fits
    return fits
  end
  return options
end

-- The least loaded worker with a free slot, unless another has seen enough of the prompt. A probe is a block's depth
-- in the prompt, as 6 digits, and then its hash. They come deepest first.
local function choose_worker(fleet, ticket, fits)
  local best, probes = first_of('open:' .. fleet, fits), slice(ticket.seek)
  if not best or #probes == 0 then return best end
  local load = count('load', best)
  local best_cost, seen = load * BLOCKS_PER_CHOICE, {}
  for i, holder in ipairs(call('HMGET', P .. 'prefixes', unpack(probes))) do
    if holder and not seen[holder] then
      seen[holder] = true
      local depth = tonumber(sub(probes[i], 1, 6))
      if load * BLOCKS_PER_CHOICE - depth >= best_cost then break end  -- nobody is lighter than `load`
      local held = count('load', holder)
      local cost = held * BLOCKS_PER_CHOICE - depth
      if cost < best_cost and fits(holder) and held < ready(holder).slots then best, best_cost = holder, cost end
    end
  end
  return best
end

local function remember(decode, ticket)
  local probes = slice(ticket.note)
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

-- Turns a waiting ticket into one that holds `slots` on `worker`, and tells its gateway.
local function grant(ticket, slots, worker, postprocessor, options)
  local request, decode, prefill = request_of(ticket.name), NOBODY, worker
  keep(ticket.name, 0)
  request.waiting = NOBODY
  hold(request, ticket.name, slots, worker, postprocessor)
  if ticket.workers ~= 'prefill' then
    decode, prefill = worker, options.prefill_for(worker) or NOBODY
    remember(decode, ticket)
  end
  -- An estimate, which the worker's next heartbeat replaces.
  if prefill ~= NOBODY then call('ZINCRBY', P .. 'backlog:' .. ready(prefill).fleet, ticket.tokens, prefill) end
  local records = call('HMGET', P .. 'members', postprocessor, decode, prefill)
  tell('granted', ticket.name, slots, {records[1] or '', records[2] or '', records[3] or ''})
end
