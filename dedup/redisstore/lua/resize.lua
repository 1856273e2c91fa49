#!lua flags=allow-oom
-- Charges the group for a queue's size. If the queue is empty and nobody has
-- filed its key since the token was read, the key leaves the index.
-- KEYS: the index's (see indexKeys).
-- ARGV: the key's digest, the token, the size (-1 if empty), the topic.
local members, details, usage = unpack(KEYS)
local id, token, size, topic = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local charged = redis.call('HGET', details, 'b' .. id)
if not charged then return 0 end
if size >= 0 then
  redis.call('HSET', details, 'b' .. id, size)
elseif redis.call('HGET', details, 't' .. id) == token then
  redis.call('ZREM', members, id)
  redis.call('HDEL', details, 'k' .. id, 's' .. id, 'b' .. id, 't' .. id, 'p' .. id, 'n' .. id)
else
  return 0
end
if redis.call('HINCRBY', usage, topic, math.max(size, 0) - charged) <= 0 then redis.call('HDEL', usage, topic) end
return 0
