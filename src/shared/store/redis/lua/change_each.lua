-- Arguments: the channel, and each key's verb, token, two spans, value and notice.
-- Each key's reply is that of `change`.
local replies = {}
for i, key in ipairs(KEYS) do replies[i] = change(key, unpack(ARGV, 6 * i - 4, 6 * i + 1)) end
return replies
