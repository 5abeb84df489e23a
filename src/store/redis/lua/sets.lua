-- The sorted sets that index entries. A member's score is the time until which it is needed, or
-- for a report, the time when it is due. A score that is not whole marks a value that has ended.
-- A tag's member is *confirmed* once its value has been seen stored. Its score is then a whole
-- second. The empty member stands while a scan goes on.
-- Arguments: how long a write or a step of a scan may take, and each key's verb, member, span,
-- linger and detail. A span of -1 is for ever. A member stays for its linger after its score.
local longest_step = tonumber(ARGV[1])
-- A member outlives its value by 1 to 3 s, so that most reads write nothing.
local SLACK, TOLERANCE = 2000, 1000
local FOR_EVER = 1e15
local verbs = {}

local function confirmed_score(span)
  return span < 0 and FOR_EVER or math.ceil((now + span + SLACK) / 1000) * 1000
end

local function is_confirmed(score)
  return score % 1000 == 0
end

-- The least score under which a write can still take its other steps.
local function unconfirmed_score()
  return confirmed_score(math.max(longest_step - SLACK, 0)) + 1
end

local function score_of(key, member)
  return tonumber(redis.call('ZSCORE', key, member))
end

local function last_score(key)
  return tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2])
end

local function is_scanned(key)
  return (score_of(key, '') or 0) > now
end

local function add(key, score, member)
  redis.call('ZADD', key, string.format('%.1f', score), member)
end

-- A full server takes this too. `tidy` must follow.
local function force(key, score, member)
  redis.call('PEXPIRE', key, 60000)
  add(key, score, member)
end

-- Removes some lapsed members, and makes the set expire with its last.
local function tidy(key, linger)
  local last = last_score(key)
  if last + linger <= now then return remove(key) end
  local lapsed = math.min(redis.call('ZCOUNT', key, '-inf', whole(now - linger)), 64)
  if lapsed > 0 and not is_scanned(key) then redis.call('ZREMRANGEBYRANK', key, 0, lapsed - 1) end
  if last >= FOR_EVER then
    redis.call('PERSIST', key)
  else
    redis.call('PEXPIREAT', key, whole(last + linger))
  end
end

local function unlist(key, member, linger)
  local count = redis.call('ZCOUNT', key, '-inf', '+inf')
  if count > redis.call('ZREM', key, member) then tidy(key, linger) end
end

-- Gives 1, or 3 if the server has no room.
function verbs.enlist(key, member, span, linger)
  local score = math.max(unconfirmed_score(), confirmed_score(span) + 1)
  if not attempt('OOM', 'ZADD', key, whole(score), member) then return 3 end
  tidy(key, linger)
  return 1
end

-- Gives 0 if the member is gone, and 2 if it was moved sooner, as `detail` may allow.
function verbs.keep(key, member, span, linger, detail)
  local score, wanted = score_of(key, member), confirmed_score(span)
  if not score then return 0 end
  if score ~= math.floor(score) then return 1 end
  local is_lowered = detail == 'or-sooner' and score > wanted + TOLERANCE
  if is_lowered or score < wanted - TOLERANCE then
    force(key, wanted, member)
    tidy(key, linger)
  elseif not is_confirmed(score) then
    attempt('OOM', 'ZADD', key, whole(math.floor(math.min(score, FOR_EVER) / 1000) * 1000), member)
  end
  return is_lowered and 2 or 1
end

-- A span of -1 removes the member. With a score as its `detail`, it acts only if that still stands.
function verbs.file(key, member, span, linger, detail)
  if detail ~= '' and score_of(key, member) ~= tonumber(detail) then return 1 end
  if span < 0 then
    unlist(key, member, linger)
  else
    force(key, now + span, member)
    tidy(key, linger)
  end
  return 1
end

-- `detail` is the span that the report had. If it is due sooner, a later change has made it so.
function verbs.move(key, member, span, linger, detail)
  local score = score_of(key, member) or math.huge
  if score < now + math.min(span, detail - TOLERANCE) then return 1 end
  return verbs.file(key, member, span, linger, '')
end

function verbs.withdraw(key, member, _, linger)
  return verbs.file(key, member, -1, linger, '')
end

-- For a caller that does not know a segment's linger, which its life shows.
function verbs.remove(key, member, _, _, detail)
  local last = last_score(key)
  if not last then return 1 end
  return verbs.file(key, member, -1, now + redis.call('PTTL', key) - last, detail)
end

-- A scan must still find the key of a value that was replaced.
function verbs.retire(key, member, span, linger)
  if not score_of(key, member) then return 1 end
  return verbs.file(key, member, span == 0 and not is_scanned(key) and -1 or span + 0.5, linger, '')
end

-- For a tag's member that had the score `detail`, and whose value was not there after that. Unless
-- it was confirmed, that value may be on its way. It is then only moved sooner, and this gives 2.
function verbs.prune(key, member, _, linger, detail)
  local score = score_of(key, member)
  if score ~= tonumber(detail) or is_scanned(key) then return 1 end
  if is_confirmed(score) then return verbs.withdraw(key, member, -1, linger) end
  if score <= unconfirmed_score() then return 1 end
  force(key, unconfirmed_score(), member)
  tidy(key, linger)
  return 2
end

-- Gives the next cursor, and about `count` members.
function verbs.scan(key, cursor, count, linger)
  local page, members = redis.call('ZSCAN', key, cursor, 'COUNT', count), {}
  for i = 1, #page[2], 2 do members[#members + 1] = page[2][i] end
  if page[1] ~= '0' then verbs.file(key, '', longest_step, linger, '') end
  return {page[1], members}
end

-- Gives the score that it moved them to, and up to `detail` members that were due.
function verbs.take(key, _, span, linger, detail)
  local due = redis.call('ZRANGE', key, '-inf', whole(now), 'BYSCORE', 'LIMIT', 0, detail)
  for _, member in ipairs(due) do force(key, now + span, member) end
  if #due > 0 then tidy(key, linger) end
  return {whole(now + span), due}
end

local replies = {}
for i, key in ipairs(KEYS) do
  local verb, member, span, linger, detail = unpack(ARGV, 5 * i - 3, 5 * i + 1)
  replies[i] = verbs[verb](key, member, tonumber(span), tonumber(linger), detail)
end
return replies
