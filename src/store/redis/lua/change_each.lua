-- Arguments: the channel, and for each key a verb and its five arguments.
-- Each key's reply is that of its verb.
local replies = {}
if #KEYS > 1 then check_room() end
for i, key in ipairs(KEYS) do
  local verb = ARGV[6 * i - 4]
  replies[i] = verbs[verb](key, verb ~= 'set' and open(key), unpack(ARGV, 6 * i - 3, 6 * i + 1))
end
return replies
