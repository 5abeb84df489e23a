-- Keys: each report's entry and hash.
-- Arguments: a claim's span, and each report's verb, stamp and span.
-- Each reply: the value if it was claimed, and when to look at the report again, or -1 for never.
local function claim(key, reports, verb, stamp, span)
  local r = open(key)
  if r.stamp == stamp then return {false, life_of(key, r)} end
  local forgotten, claimed_until = times_of(reports, stamp)
  if not forgotten then return {false, -1} end
  if forgotten <= now or verb == 'settle' and span == '' then
    unreport(reports, stamp)
    return {false, -1}
  end
  if verb == 'settle' then
    set_times(reports, stamp, forgotten, now + span)
    return {false, tonumber(span)}
  end
  if now < claimed_until then return {false, claimed_until - now} end
  set_times(reports, stamp, forgotten, now + ARGV[1])
  return {redis.call('HGET', reports, stamp), tonumber(ARGV[1])}
end

local replies = {}
for i = 1, #KEYS / 2 do
  replies[i] = claim(KEYS[2 * i - 1], KEYS[2 * i], unpack(ARGV, 3 * i - 1, 3 * i + 1))
end
return replies
