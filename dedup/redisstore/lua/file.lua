#!lua
-- Enters a key in the index under a new token. Returns 0 if the group is full.
-- KEYS: the index's (see indexKeys).
-- ARGV: the key's digest, the token, the key, its partition, the group's limit.
local members, details, usage = unpack(KEYS)
local id, token, key, partition, limit = unpack(ARGV)
local used = 0
for _, bytes in ipairs(redis.call('HVALS', usage)) do used = used + bytes end
if used >= tonumber(limit) then return 0 end
if redis.call('ZADD', members, 0, id) == 1 then
  local now = redis.call('TIME')
  redis.call('HSET', details, 'k' .. id, key, 's' .. id, now[1] .. string.format('%06d', now[2]), 'b' .. id, 0)
end
redis.call('HSET', details, 't' .. id, token, 'p' .. id, partition)
return 1
