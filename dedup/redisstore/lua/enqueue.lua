#!lua
-- Appends messages to a queue, if the permit is still there.
-- KEYS: the queue's (see queueKeys), then each message's marker.
-- ARGV: the permit, then each message's number, the end of its entry, and its payload.
-- Returns the queue's size in bytes, -1 if it is empty, or -2 without the permit.
local permit, order, data, size, held, counter = unpack(KEYS, 1, 6)
if redis.call('GET', permit) ~= ARGV[1] then return -2 end
local settled = string.sub(redis.call('GET', counter) or '', 1, 20)
for i = 1, #KEYS - 6 do
  local seq, tail, payload = unpack(ARGV, 3 * i - 1, 3 * i + 1)
  local id, marker = string.sub(tail, -32, -17), redis.call('GET', KEYS[6 + i])
  local duplicate
  if marker then
    duplicate = string.match(marker, '^%d')
  else
    duplicate = tonumber(seq) > 0 and seq <= settled
  end
  if not duplicate and redis.call('HSETNX', data, 'p' .. id, payload) == 1 then
    local entry = seq .. string.format('%016d', redis.call('HINCRBY', data, 'arrivals', 1)) .. tail
    redis.call('HSET', data, 'e' .. id, entry)
    redis.call('ZADD', order, 0, entry)
    redis.call('HINCRBY', held, string.sub(tail, -16), 1)
    redis.call('INCRBY', size, tonumber(string.sub(tail, 1, -33)))
  end
end
return tonumber(redis.call('GET', size)) or -1
