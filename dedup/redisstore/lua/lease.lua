#!lua
-- Gives the lease KEYS[1] to the token ARGV[1] for ARGV[2] ms, or releases it.
-- Returns 0 if another token has it.
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
end
return 1
