#!lua
-- Raises the counter KEYS[1] to ARGV[1]. Counters are padded with zeros and
-- compared as text, because Lua's numbers hold only 53 bits.
if string.sub(redis.call('GET', KEYS[1]) or '', 1, #ARGV[1]) < ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[1])
end
return 0
