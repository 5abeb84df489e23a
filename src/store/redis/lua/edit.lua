-- Changes that depend on the value, or that indexes must follow.
-- Keys: each entry's own, its hash of reports and its receipt. Its own stands in for one not used.
-- Arguments: the channel, and for each entry a verb and its five arguments, the stamp that it
-- expects, the amount that it adds, how long to keep its report and how long to keep its receipt.
-- Each reply: that of the verb, the value before and the one after, the life that this has left,
-- the life that its report had been filed for, a counter's record, and the time.
local ENVELOPE = '\235\3'

local function digests_of(key, r)
  local head = r.stamp ~= NONE and redis.call('GETRANGE', key, SIZE, SIZE + 2 + 64 * 16) or ''
  if #head < 3 or head:sub(1, 2) ~= ENVELOPE then return '' end
  return head:sub(4, 3 + 16 * (head:byte(3) % 128))
end

local function loses(r, stamp, over)
  return r.stamp ~= over or is_locked(r) and r.lease ~= stamp
end

function verbs.swap(key, r, stamp, ttl, idle, bytes, notice, over)
  if loses(r, stamp, over) then return 0 end
  return verbs.set(key, r, stamp, ttl, idle, bytes, notice)
end

-- A swap that keeps the old value's age and limits.
function verbs.update(key, r, stamp, _, _, bytes, notice, over)
  if loses(r, stamp, over) then return 0 end
  publish(notice)
  r.stamp, r.lease, r.leased_until = stamp, NONE, 0
  refusal = refusal or redis.pcall('SET', key, header(r) .. bytes).err
  if refusal then return refusal end
  arm(key, r)
  return 1
end

-- Gives nil unless the count is an integer that Lua can add to exactly.
local function count_of(key, r)
  if r.stamp == NONE then return 0 end
  local bytes = redis.call('GETRANGE', key, SIZE, SIZE + 13)
  if bytes:sub(1, 2) == ENVELOPE and (bytes:byte(3) or 1) % 128 == 0 then bytes = bytes:sub(4) end
  local mark, format, marker = bytes:byte(1, 3)
  if mark ~= 0xEB or format ~= 1 and format ~= 2 or not marker then return end
  -- These are MessagePack's markers for all that is no integer.
  if marker >= 0x80 and marker < 0xCC or marker > 0xD3 and marker < 0xE0 then return end
  local is_read, count = pcall(cmsgpack.unpack, bytes:sub(3))
  if is_read and math.abs(count) < 2 ^ 52 then return count end
end

-- It gives the new record too.
function verbs.increment(key, r, stamp, ttl, idle, value_header, notice, _, by)
  local count = count_of(key, r)
  if not count then return 0 end
  local verb = r.stamp == NONE and verbs.swap or verbs.update
  local sum = value_header .. cmsgpack.pack(count + by)
  local done = verb(key, r, stamp, ttl, idle, sum, notice, r.stamp)
  return done, done == 1 and redis.call('GET', key)
end

function verbs.purge(key, r, stamp, least_age, _, digest)
  if is_reached(r, least_age) and digests_of(key, r):find(digest, 1, true) then
    return remove(key)
  end
  -- The listed value has yet to be stored, by the load that has this lease.
  if r.lease == stamp and r.stamp ~= stamp then
    if r.stamp == NONE then remove(key) elseif end_lease(r) then rewrite_header(key, r) end
  end
  return 0
end

function verbs.unstore(key, r, stamp)
  return r.stamp == stamp and remove(key) or 0
end

function verbs.look()
  return 1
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
  if was_forgotten ~= forgotten then set_times(reports, stamp, forgotten, 0) end
  if not was_forgotten then
    redis.call('HSET', reports, stamp, redis.call('GETRANGE', key, SIZE, -1))
    forget_some(reports)
  end
  return was_forgotten or forgotten
end

local function edit(key, reports, receipt, verb, token, span, idle, bytes, notice, over, by, keep_for, receipt_life)
  removed[key] = nil
  local r = open(key)
  local old = {r.stamp, digests_of(key, r), 0}
  local done, record = 1, receipt ~= key and redis.call('GET', receipt)
  if not record then
    done, record = verbs[verb](key, r, token, span, idle, bytes, notice, over, by)
    if done == 1 and receipt ~= key then
      redis.call('SET', receipt, record or '', 'PX', receipt_life)
    end
  end
  r = removed[key] and blank() or open(key)
  local new, life = {r.stamp, digests_of(key, r), 0}, r.stamp ~= NONE and life_of(key, r) or -1
  local old_life = life
  if keep_for ~= '' and life >= 0 and done == 1 then
    old_life = report(key, reports, r.stamp, now + life + keep_for) - keep_for - now
    new[3] = 1
  end
  -- This comes last, since it may remove the hash.
  if reports ~= key and old[1] ~= NONE and (old[1] ~= r.stamp or life < 0) then
    old[3] = unreport(reports, old[1]) and 1 or 0
  end
  return {done, old, new, life, old_life, record or '', now}
end

local replies = {}
if #KEYS > 3 then check_room() end
for i = 1, #KEYS / 3 do
  replies[i] = edit(KEYS[3 * i - 2], KEYS[3 * i - 1], KEYS[3 * i], unpack(ARGV, 10 * i - 8, 10 * i + 1))
end
return replies
