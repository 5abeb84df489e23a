-- Keys: each member's entry and hash of reports. The entry stands in for a hash that is not used.
-- Arguments: one that is not used, and each member's stamp.
-- Each reply: whether that value, or its report, is there.
local replies = {}
for i = 1, #KEYS / 2 do
  local key, reports, stamp = KEYS[2 * i - 1], KEYS[2 * i], ARGV[i + 1]
  local is_held = open(key).stamp == stamp or reports ~= key and times_of(reports, stamp)
  replies[i] = is_held and 1 or 0
end
return replies
