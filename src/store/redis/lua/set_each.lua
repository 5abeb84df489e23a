-- `verbs.set` with all that it calls cut down, since sets are most of what a server does.
-- Arguments: the channel, and each key's stamp, TTL, idle limit, value and notice.
-- Each key's reply: 1, or the server's refusal.
local KEYS, ARGV, call, pcall, unpack, byte = KEYS, ARGV, redis.call, redis.pcall, struct.unpack, string.byte
local channel, replies = ARGV[1], {}
if #KEYS > 1 then check_room() end
for i = 1, #KEYS do
  local key, stamp, bytes, undo = KEYS[i], ARGV[5 * i - 3], ARGV[5 * i], NONE
  call('PUBLISH', channel, ARGV[5 * i + 1])
  if byte(bytes, 3) < 128 then
    local head = pcall('GETRANGE', key, '0', END_OF_HEAD)
    undo = stamp
    -- An error is a table, with no length.
    if #head >= SIZE + 3 then
      local magic, old_stamp, ends, lease, format, flags = unpack('>c2c8xxxxxxxxI8xxxxxxxxc8xxxxxxxxHB', head)
      local is_live = magic == MAGIC and old_stamp ~= NONE and (ends == 0 or ends > now)
      if is_live and lease ~= stamp and (format ~= 0xEB03 or flags < 128) then undo = NONE end
    end
  end
  replies[i] = store(key, bytes, stamp, ARGV[5 * i - 2], ARGV[5 * i - 1], undo)
end
return replies
