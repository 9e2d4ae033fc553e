-- Which workers hold which prefixes. It is only a hint. kv/index.py says which blocks are listed, and spells the probes.
--   index:GROUP    a block's key -> the workers that last listed it, newest first
--   indexed:ID     the keys that a worker has listed
--   indexer:ID     its "turn group fingerprint address"
--   indexers       their ids
--   placed         id -> the prompt tokens that a worker has been given

local KEY_BYTES, DEPTH_DIGITS = 12, 6
local MAX_HOLDERS = 8  -- of one key
local MAX_ANSWERS = 3
local SWEEP = 512  -- keys that one call forgets

local function slice(text, size)
  local pieces = {}
  for i = 1, math.floor(#text / size) do pieces[i] = sub(text, (i - 1) * size + 1, i * size) end
  return pieces
end

-- Takes a worker out of the keys' holders, and if it has `listed` them puts it first.
local function relist(id, group, keys, listed)
  if #keys == 0 then return end
  local index, kept, emptied = P .. 'index:' .. group, {}, {}
  for i, old in ipairs(call('HMGET', index, unpack(keys))) do
    local holders = listed and {id} or {}
    for _, other in ipairs(split(old or '')) do
      if other ~= id and #holders < MAX_HOLDERS then holders[#holders + 1] = other end
    end
    if #holders == 0 then
      emptied[#emptied + 1] = keys[i]
    else
      kept[#kept + 1] = keys[i]
      kept[#kept + 1] = table.concat(holders, ' ')
    end
  end
  if #kept > 0 then call('HSET', index, unpack(kept)) end
  if #emptied > 0 then call('HDEL', index, unpack(emptied)) end
  call(listed and 'SADD' or 'SREM', P .. 'indexed:' .. id, unpack(keys))
end

local function indexer(id)
  local words = split(call('GET', P .. 'indexer:' .. id) or '')
  return words[1] and {turn = tonumber(words[1]), group = words[2], fingerprint = words[3], address = words[4]}
end

-- Forgets some of a worker's keys, and with the last of them the worker. Meanwhile it takes no update.
local function sweep(id)
  local entry = indexer(id)
  if entry then relist(id, entry.group, call('SRANDMEMBER', P .. 'indexed:' .. id, SWEEP), false) end
  if entry and call('EXISTS', P .. 'indexed:' .. id) == 1 then
    call('SET', P .. 'indexer:' .. id, '-1 ' .. entry.group)
  else
    call('DEL', P .. 'indexer:' .. id)
    call('SREM', P .. 'indexers', id)
    call('HDEL', P .. 'placed', id)
  end
end

local function alive(id)
  return tonumber(call('ZSCORE', P .. 'alive', id) or 0) > now
end

-- The listed blocks among the probes, deepest first, each with its `depth` and its `holders` as text.
local function look_up(group, probes)
  local found, keys, size = {}, {}, DEPTH_DIGITS + KEY_BYTES
  for i = 1, math.floor(#probes / size) do keys[i] = sub(probes, i * size - KEY_BYTES + 1, i * size) end
  if #keys == 0 then return found end
  for i, holders in ipairs(call('HMGET', P .. 'index:' .. group, unpack(keys))) do
    if holders and (#found == 0 or holders ~= found[#found].holders) then
      found[#found + 1] = {depth = tonumber(sub(probes, (i - 1) * size + 1, i * size - KEY_BYTES)), holders = holders}
    end
  end
  return found
end

-- A worker's updates are numbered. After one that was lost it is told 0, and starts again at 1. Each also looks at one
-- other worker, so that the living sweep up after the dead.
local function update_index(id, turn, fleet, fingerprint, address, added, removed)
  local other = call('SRANDMEMBER', P .. 'indexers')
  if other and not alive(other) then sweep(other) end
  local entry, group = indexer(id), group_of(fleet)
  if not alive(id) or (entry and entry.turn or 0) + 1 ~= tonumber(turn) then
    sweep(id)
    return 0
  end
  call('SET', P .. 'indexer:' .. id, table.concat({turn, group, fingerprint, address}, ' '))
  call('SADD', P .. 'indexers', id)
  relist(id, group, slice(removed, KEY_BYTES), false)
  relist(id, group, slice(added, KEY_BYTES), true)
  return 1
end

-- The id, address and depth of the other workers with this fingerprint that have most. Draining ones count too.
local function find_holders(id, fleet, fingerprint, probes)
  local answers, seen = {}, {[id] = true}
  for _, block in ipairs(look_up(group_of(fleet), probes)) do
    for _, holder in ipairs(split(block.holders)) do
      local entry = not seen[holder] and alive(holder) and indexer(holder)
      seen[holder] = true
      if entry and entry.fingerprint == fingerprint then
        answers[#answers + 1] = {holder, entry.address, block.depth}
        if #answers == MAX_ANSWERS then return answers end
      end
    end
  end
  return answers
end
