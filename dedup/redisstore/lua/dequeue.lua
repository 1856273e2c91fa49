#!lua flags=allow-oom
-- Removes messages from a queue. An empty queue loses its permit.
-- KEYS: the queue's (see queueKeys). ARGV: the digests of the ids.
-- Returns the queue's size in bytes, or -1 if it is empty.
local permit, order, data, size, held = unpack(KEYS)
for _, id in ipairs(ARGV) do
  local entry = redis.call('HGET', data, 'e' .. id)
  if entry then
    redis.call('HDEL', data, 'e' .. id, 'p' .. id)
    redis.call('ZREM', order, entry)
    redis.call('DECRBY', size, tonumber(string.sub(entry, 37, -33)))
    local marker = string.sub(entry, -16)
    if redis.call('HINCRBY', held, marker, -1) <= 0 then redis.call('HDEL', held, marker) end
  end
end
if redis.call('EXISTS', order) == 1 then return tonumber(redis.call('GET', size)) end
redis.call('DEL', permit, data, size)
return -1
