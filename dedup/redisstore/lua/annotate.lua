#!lua
-- Sets the note of the key whose digest is ARGV[1] to ARGV[2], if it is indexed.
-- KEYS: the index's (see indexKeys).
if redis.call('ZSCORE', KEYS[1], ARGV[1]) then redis.call('HSET', KEYS[2], 'n' .. ARGV[1], ARGV[2]) end
return 0
