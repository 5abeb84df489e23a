-- Arguments: the channel, and for each key a verb and its five arguments.
-- Each key's reply is that of its verb.
local replies = {}
if #KEYS > 1 then check_room() end
for i, key in ipairs(KEYS) do
  replies[i] = verbs[ARGV[6 * i - 4]](key, open(key), unpack(ARGV, 6 * i - 3, 6 * i + 1))
end
return replies
