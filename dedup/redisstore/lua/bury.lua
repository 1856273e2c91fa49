#!lua
-- Settles a message without an effect, unless its marker or counter has changed.
-- KEYS: the marker, the counter, the queue's size.
-- ARGV: the old marker, what goes before and after the time in the new one
--       (nothing after: no marker), the counter's old and new values.
-- Returns a verdict (see apply.go).
local marker, counter, size = unpack(KEYS)
local oldMarker, before, after, old, new = unpack(ARGV)
if (redis.call('GET', marker) or '') ~= oldMarker then return 0 end
if new ~= '' then
  if (redis.call('GET', counter) or '') ~= old then return 0 end
  redis.call('SET', counter, new)
end
if after == '' then
  redis.call('DEL', marker)
else
  local now = redis.call('TIME')
  redis.call('SET', marker, before .. now[1] .. string.sub('00000' .. now[2], -6, -4) .. after)
end
return 1 + redis.call('EXISTS', size)
