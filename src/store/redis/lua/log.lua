-- The log of invalidated tags, which is there only while loads or invalidations run. A name's score
-- is the number of its last invalidation. `latest` has the last number. The log is whole after the
-- number that `floor` has, negated so that it comes first.
-- While a name is under way, its score is UNDER_WAY plus the time when that lapses, and the name
-- after an `@` has UNDER_WAY plus its owner.
-- Arguments: how long a step may take, and each key's verb, number, name, channel and notice.
local MOST_NAMES, UNDER_WAY = 30000, 2 ^ 52
local longest_step = tonumber(ARGV[1])
-- Each new lease and each renewal starts the log's life again.
local LIFE = math.max(10000, longest_step)
local verbs = {}

local function score_of(key, name)
  return tonumber(redis.call('ZSCORE', key, name))
end

-- A new log starts at a random number, so that marks from a lost one are outside it. The first
-- command also lets a full server write.
local function keep_alive(key, start)
  if redis.call('PEXPIRE', key, LIFE) == 0 then
    redis.call('ZADD', key, whole(-start), 'floor', whole(start), 'latest')
    redis.call('PEXPIRE', key, LIFE)
  end
end

local function record(key, name)
  local latest = score_of(key, 'latest')
  redis.call('ZADD', key, whole(latest + 1), 'latest', whole(latest + 1), name)
  if redis.call('ZCOUNT', key, 0, whole(UNDER_WAY)) > MOST_NAMES + 1 then
    local oldest = redis.call('ZRANGE', key, 1, 1, 'WITHSCORES')
    redis.call('ZREM', key, oldest[1])
    redis.call('ZADD', key, whole(-oldest[2]), 'floor')
  end
end

local function finish(key, name)
  redis.call('ZREM', key, '@' .. name)
  record(key, name)
end

function verbs.mark(key, start)
  keep_alive(key, start)
  return score_of(key, 'latest')
end

function verbs.begin(key, owner, name)
  keep_alive(key, owner)
  redis.call('ZADD', key, whole(UNDER_WAY + now + longest_step), name,
    whole(UNDER_WAY + owner), '@' .. name)
  return 1
end

function verbs.go_on(key, owner, name)
  if score_of(key, '@' .. name) then
    keep_alive(key, owner)
    redis.call('ZADD', key, whole(UNDER_WAY + now + longest_step), name)
  end
  return 1
end

-- Gives 0 if the log has been lost since the purge began.
function verbs.conclude(key, owner, name, channel, notice)
  redis.call('PUBLISH', channel, notice)
  local was_kept = score_of(key, name) ~= nil
  keep_alive(key, owner)
  local last_owner = score_of(key, '@' .. name)
  if not last_owner or last_owner == UNDER_WAY + owner then finish(key, name) end
  return was_kept and 1 or 0
end

-- Gives 1 if the name is surely not under way, and has not been logged since the mark.
function verbs.check(key, mark, name)
  local floor, latest, score = score_of(key, 'floor'), score_of(key, 'latest'), score_of(key, name) or 0
  if score > UNDER_WAY and score <= UNDER_WAY + now then finish(key, name) end
  local is_whole = floor and latest and -floor <= mark and mark <= latest
  return is_whole and score <= mark and 1 or 0
end

local replies = {}
for i, key in ipairs(KEYS) do
  local verb, number, name, channel, notice = unpack(ARGV, 5 * i - 3, 5 * i + 1)
  replies[i] = verbs[verb](key, tonumber(number), name, channel, notice)
end
return replies
