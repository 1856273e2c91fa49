#!lua flags=allow-oom
-- Replaces entries of the journal KEYS[1], whose ids are ARGV[2...], with one
-- that has the records ARGV[1], if any. It frees memory, so a full server runs it.
if ARGV[1] ~= '' then redis.call('XADD', KEYS[1], '*', 'm', ARGV[1]) end
for i = 2, #ARGV do redis.call('XDEL', KEYS[1], ARGV[i]) end
return 0
