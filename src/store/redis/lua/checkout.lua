-- Keys: each report's entry and hash.
-- Arguments: a checkout's span, and each report's verb, stamp and span.
-- Each reply: the value if it was checked out, and when to look at the report again, or -1 for
-- never.
local function act(key, reports, verb, stamp, span)
  local r = open(key)
  if r.stamp == stamp then return {false, life_of(key, r)} end
  local forgotten, out_until = times_of(reports, stamp)
  if not forgotten then return {false, -1} end
  if forgotten <= now or verb == 'settle' and span == '' then
    unreport(reports, stamp)
    return {false, -1}
  end
  if verb == 'settle' then
    set_times(reports, stamp, forgotten, now + span)
    return {false, tonumber(span)}
  end
  if now < out_until then return {false, out_until - now} end
  set_times(reports, stamp, forgotten, now + ARGV[1])
  return {redis.call('HGET', reports, stamp), tonumber(ARGV[1])}
end

local replies = {}
for i = 1, #KEYS / 2 do
  replies[i] = act(KEYS[2 * i - 1], KEYS[2 * i], unpack(ARGV, 3 * i - 1, 3 * i + 1))
end
return replies
