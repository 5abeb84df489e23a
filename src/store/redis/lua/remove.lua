-- Deletes each key. A plain command would have no deadline.
local replies = {}
for i, key in ipairs(KEYS) do replies[i] = redis.call('DEL', key) end
return replies
