-- Changes that depend on the value, or that indexes must follow.
-- Keys: each entry's own, its hash of reports and its receipt. Its own stands in for one not used.
-- Arguments: the channel, and for each entry those of `change`, the stamp that it expects, how
-- long to keep its report and how long to keep its receipt.
-- Each reply: that of `change`, the value before and the one after, the life that this has left,
-- the life that its report had been filed for, a counter's record, and the time.
local PACKED, TAGGED = '\235\1', '\235\3'

-- The digests of a value's tags, and whether it can be loaded again.
local function digests_of(key, r)
  local head = r.stamp ~= NONE and redis.call('GETRANGE', key, SIZE, SIZE + 2 + 64 * 16) or ''
  if #head < 3 or head:sub(1, 2) ~= TAGGED then return '' end
  return head:sub(4, 3 + 16 * (head:byte(3) % 128)), head:byte(3) >= 128
end

local function swap(key, r, over, keeps_limits, token, span, idle, bytes, notice)
  if r.stamp ~= over or is_turn(r) and r.lease ~= token then return 0 end
  if not keeps_limits then return change(key, 'set', token, span, idle, bytes, notice) end
  redis.call('PUBLISH', channel, notice)
  r.stamp, r.lease, r.leased_until = token, NONE, 0
  refusal = refusal or redis.pcall('SET', key, header(r) .. bytes).err
  if refusal then return refusal end
  arm(key, r)
  return 1
end

-- Gives nil unless the count is an integer that Lua can add to exactly.
local function count_of(key, r)
  if r.stamp == NONE then return 0 end
  local bytes = redis.call('GETRANGE', key, SIZE, SIZE + 10)
  local marker = bytes:sub(1, 2) == PACKED and bytes:byte(3) or 0x80
  if marker >= 0x80 and marker < 0xCC or marker > 0xD3 and marker < 0xE0 then return end
  local is_read, count = pcall(cmsgpack.unpack, bytes:sub(3))
  if is_read and math.abs(count) < 2 ^ 52 then return count end
end

local function purge(key, r, stamp, least_age, digest)
  local digests, is_reloadable = digests_of(key, r)
  local is_reached = least_age == '' or is_reloadable or now - r.written >= tonumber(least_age)
  if is_reached and digests:find(digest, 1, true) then return redis.call('DEL', key) end
  if r.lease == stamp then lease(key, r, stamp, '0') end
  return 0
end

local function act(key, r, verb, token, span, idle, bytes, notice, over)
  if verb == 'look' then return 1 end
  if verb == 'unstore' then return r.stamp == token and redis.call('DEL', key) or 0 end
  if verb == 'purge' then return purge(key, r, token, span, bytes) end
  if verb == 'swap' or verb == 'update' then
    return swap(key, r, over, verb == 'update', token, span, idle, bytes, notice)
  end
  if verb ~= 'increment' then return change(key, verb, token, span, idle, bytes, notice) end
  local count = count_of(key, r)
  if not count then return 0 end
  local sum = PACKED .. cmsgpack.pack(count + bytes)
  local done = swap(key, r, r.stamp, r.stamp ~= NONE, token, span, idle, sum, notice)
  return done, done == 1 and redis.call('GET', key)
end

-- A key that keeps expiring while nobody listens would gather reports for ever.
local function forget_some(reports)
  for _, field in ipairs(redis.call('HRANDFIELD', reports, 4)) do
    local stamp = field:sub(1, 8)
    if (times_of(reports, stamp) or 0) <= now then unreport(reports, stamp) end
  end
end

-- Gives the time at which it was to be forgotten.
local function report(key, reports, stamp, forgotten)
  local was_forgotten = times_of(reports, stamp)
  if not was_forgotten then forget_some(reports) end
  if was_forgotten ~= forgotten then set_times(reports, stamp, forgotten, 0) end
  if not was_forgotten then
    redis.call('HSET', reports, stamp, redis.call('GETRANGE', key, SIZE, -1))
  end
  return was_forgotten or forgotten
end

local function edit(key, reports, receipt, verb, token, span, idle, bytes, notice, over, keep_for, receipt_life)
  local r = open(key)
  local old = {r.stamp, (digests_of(key, r)), 0}
  local done, record = 1, receipt ~= key and redis.call('GET', receipt)
  if not record then
    done, record = act(key, r, verb, token, span, idle, bytes, notice, over)
    if done == 1 and receipt ~= key then
      redis.call('SET', receipt, record or '', 'PX', receipt_life)
    end
  end
  r = open(key)
  local new, life = {r.stamp, (digests_of(key, r)), 0}, r.stamp ~= NONE and life_of(key, r) or -1
  if reports ~= key and old[1] ~= NONE and (old[1] ~= r.stamp or life < 0) then
    old[3] = unreport(reports, old[1]) and 1 or 0
  end
  local old_life = life
  if keep_for ~= '' and life >= 0 and done == 1 then
    old_life = report(key, reports, r.stamp, now + life + keep_for) - keep_for - now
    new[3] = 1
  end
  return {done, old, new, life, old_life, record or '', now}
end

local replies = {}
for i = 1, #KEYS / 3 do
  replies[i] = edit(KEYS[3 * i - 2], KEYS[3 * i - 1], KEYS[3 * i], unpack(ARGV, 9 * i - 7, 9 * i + 1))
end
return replies
