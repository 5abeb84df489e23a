-- The log of invalidated tags, which is there only while loads run. A name's score is the number
-- of its last invalidation. `latest` has the last number. The log is whole after the number that
-- `floor` has, negated so that it comes first.
-- Arguments: the log's life, and each key's verb, number and name.
local MOST_NAMES = 30000
local verbs = {}

local function score_of(key, name)
  return tonumber(redis.call('ZSCORE', key, name))
end

-- A new log starts at a random number, so that marks from a lost one are outside it.
function verbs.mark(key, start)
  if redis.call('PEXPIRE', key, ARGV[1]) == 0 then
    redis.call('ZADD', key, whole(-start), 'floor', whole(start), 'latest')
    redis.call('PEXPIRE', key, ARGV[1])
  end
  return score_of(key, 'latest')
end

function verbs.record(key, _, name)
  local latest = score_of(key, 'latest')
  if not latest then return 1 end
  -- This lets a full server write.
  redis.call('PEXPIRE', key, math.max(redis.call('PTTL', key), 1))
  redis.call('ZADD', key, whole(latest + 1), 'latest', whole(latest + 1), name)
  if redis.call('ZCOUNT', key, 0, '+inf') > MOST_NAMES + 1 then
    local oldest = redis.call('ZRANGE', key, 1, 1, 'WITHSCORES')
    redis.call('ZREM', key, oldest[1])
    redis.call('ZADD', key, whole(-oldest[2]), 'floor')
  end
  return 1
end

-- Gives 1 if the name has surely not been logged since the mark.
function verbs.check(key, mark, name)
  local floor, latest = score_of(key, 'floor'), score_of(key, 'latest')
  local is_whole = floor and latest and -floor <= mark and mark <= latest
  return is_whole and (score_of(key, name) or 0) <= mark and 1 or 0
end

local replies = {}
for i, key in ipairs(KEYS) do
  replies[i] = verbs[ARGV[3 * i - 1]](key, tonumber(ARGV[3 * i]), ARGV[3 * i + 1])
end
return replies
