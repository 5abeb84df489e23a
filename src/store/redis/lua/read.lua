-- Arguments: a lease's span, and each key's mode, token, unwanted stamp and room.
-- Each key's reply: what was found, the record, its PTTL or its size, and the time.
local span, replies = ARGV[1], {}
if #KEYS > 1 then check_room() end
for i, key in ipairs(KEYS) do
  local mode, token, unwanted, room = unpack(ARGV, 4 * i - 2, 4 * i + 1)
  local r, is_foreign = open(key)
  local found, record, number = 'missing', is_foreign and '?' or '', 0
  -- A cluster client may send a command twice, so our own lease is no obstacle.
  local is_taken = r.lease ~= token and now < r.leased_until and r.leased_until <= now + span
  local waits = mode == 'lock' and is_taken and is_locked(r)
  if mode == 'lock' and not waits then lease(key, r, token, span) end
  if waits then
    found = 'busy'
  elseif r.stamp ~= NONE and r.stamp ~= unwanted then
    record = redis.call('GET', key)
    if #record > SIZE + room then
      found, record, number = 'larger', '', #record - SIZE
    else
      if r.idle > 0 and mode ~= 'peek' and mode ~= 'lock' then arm(key, r) end
      found, number = 'value', redis.call('PTTL', key)
    end
  elseif mode == 'lease' then
    if is_taken then
      found = 'busy'
    elseif lease(key, r, token, span) then
      found = 'leased'
    end
  end
  replies[i] = {found, record, number, now}
end
return replies
