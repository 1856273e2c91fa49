#!lua
-- Settles messages and runs their commands, unless a rival got there first.
-- KEYS: n markers; if sequenced, the counter and the queue's size; effect keys.
-- ARGV: n, a token, the counter's old and new values (empty unless sequenced),
--       then each command as its length and its words.
-- Returns a verdict (see apply.go), or the error of a command that changed nothing.
local n, token, old, new = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local counter = new ~= '' and KEYS[n + 1]

local function stamp()
  local now = redis.call('TIME')
  return now[1] .. string.sub('00000' .. now[2], -6, -4) .. token
end

local function unmark(count)
  for i = 1, count do redis.call('DEL', KEYS[i]) end
end

-- Redis cannot roll back, so the record comes before the effect.
if counter then
  if (redis.call('GET', counter) or '') ~= old then return 0 end
  for i = 1, n do
    if redis.call('EXISTS', KEYS[i]) == 1 then return 0 end
  end
  redis.call('SET', counter, new)
else
  local marker = stamp()
  for i = 1, n do
    if redis.call('SETNX', KEYS[i], marker) == 0 then
      unmark(i - 1)
      return 0
    end
  end
end

local at, done = 5, 0
while ARGV[at] do
  local last = at + ARGV[at]
  local reply = redis.pcall(unpack(ARGV, at + 1, last))
  if type(reply) == 'table' and reply.err then
    local why = 'queued command ' .. (done + 1) .. ' (' .. ARGV[at + 1] .. '): ' .. reply.err
    if counter and old == '' then
      redis.call('DEL', counter)
    elseif counter then
      redis.call('SET', counter, old)
    end
    if done == 0 then
      unmark(n)
      return why
    end
    local marker = 'P' .. stamp() .. why
    for i = 1, n do redis.call('SET', KEYS[i], marker) end
    return 0
  end
  at, done = last + 1, done + 1
end
return counter and 1 + redis.call('EXISTS', KEYS[n + 2]) or 1
