#!lua
-- Appends a few messages to a queue, if the permit is still there.
-- KEYS: the queue's (see queueKeys), then each message's marker.
-- ARGV: the permit, then each message's number, the end of its entry, and its payload.
-- Returns the queue's size in bytes, -1 if it is empty, or -2 without the permit.
local permit, order, data, size, held, counter = unpack(KEYS, 1, 6)
if redis.call('GET', permit) ~= ARGV[1] then return -2 end
local settled = string.sub(redis.call('GET', counter) or '', 1, 20)

local names, holds = {}, {}
for i = 1, #KEYS - 6 do
  names[i], holds[i] = 'e' .. string.sub(ARGV[3 * i], -32, -17), string.sub(ARGV[3 * i], -16)
end
local markers = redis.call('MGET', unpack(KEYS, 7))
local queued = redis.call('HMGET', data, unpack(names))
local counts = redis.call('HMGET', held, unpack(holds))
local arrivals = tonumber(redis.call('HGET', data, 'arrivals')) or 0

local fields, members, holders, added, n, bytes = {}, {}, {}, {}, 0, 0
for i, name in ipairs(names) do
  local seq, tail, hold = ARGV[3 * i - 1], ARGV[3 * i], holds[i]
  local duplicate
  if markers[i] then
    duplicate = string.match(markers[i], '^%d')
  else
    duplicate = seq <= settled and tonumber(seq) > 0
  end
  if not (duplicate or queued[i] or added[name]) then
    n = n + 1
    local entry = string.format('%s%016d', seq, arrivals + n) .. tail
    added[name], added[hold] = true, (added[hold] or tonumber(counts[i]) or 0) + 1
    fields[4 * n - 3], fields[4 * n - 2] = 'p' .. string.sub(name, 2), ARGV[3 * i + 1]
    fields[4 * n - 1], fields[4 * n] = name, entry
    members[2 * n - 1], members[2 * n] = '0', entry
    holders[2 * n - 1], holders[2 * n] = hold, added[hold]
    bytes = bytes + tonumber(string.sub(tail, 1, -33))
  end
end
if n > 0 then
  redis.call('HSET', data, 'arrivals', string.format('%d', arrivals + n), unpack(fields))
  redis.call('ZADD', order, unpack(members))
  redis.call('HSET', held, unpack(holders))
  redis.call('INCRBY', size, string.format('%d', bytes))
end
return tonumber(redis.call('GET', size)) or -1
