#!lua flags=allow-oom
-- Deletes the markers that are more than ARGV[1] ms old, unless they are partial
-- or their message is parked.
-- KEYS: pairs of a marker and its slot's set of held markers.
-- Returns the indexes, from 0, of those to look at again later.
local now = redis.call('TIME')
local cutoff = now[1] * 1000 + math.floor(now[2] / 1000) - ARGV[1]
local later = {}
for i = 1, #KEYS, 2 do
  local written = string.match(redis.call('GET', KEYS[i]) or '', '^D?(%d%d%d%d%d%d%d%d%d%d%d%d%d)')
  if written then
    if tonumber(written) < cutoff and redis.call('HEXISTS', KEYS[i + 1], string.sub(KEYS[i], -16)) == 0 then
      redis.call('DEL', KEYS[i])
    else
      later[#later + 1] = (i - 1) / 2
    end
  end
end
return later
