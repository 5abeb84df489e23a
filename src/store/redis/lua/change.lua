-- Each verb takes the key, its header, and the arguments that `verbs.rs` sends. It gives 1 if it
-- did its work, 0 if not, or the server's refusal.
local channel, verbs = ARGV[1], {}

-- Scripts do not roll back, so this step, which a missing right would stop, comes first.
local function publish(notice)
  if notice ~= '' then redis.call('PUBLISH', channel, notice) end
end

-- Whether an invalidation removes the live value.
local function is_reached(r, least_age)
  return least_age == '' or r.is_reloadable or now - r.written >= tonumber(least_age)
end

-- A full server lets a script go on writing once it has begun, and these may always begin.
local function rewrite_header(key, r)
  local life = redis.call('PTTL', key)
  if life < 0 then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, math.max(life, 2)) end
  redis.call('SETRANGE', key, 0, header(r))
end

function verbs.fill(key, r, stamp, ttl, idle, bytes)
  return r.lease == stamp and store(key, bytes, stamp, ttl, idle, NONE) or 0
end

function verbs.hold(key, r, token, span)
  return r.lease == token and lease(key, r, token, span) and 1 or 0
end

-- `set_each.lua` does the same for a table with no index.
function verbs.set(key, r, stamp, ttl, idle, bytes, notice)
  publish(notice)
  -- It would replace no written value but its own, which a cluster client may send twice.
  local can_undo = r.stamp == NONE or r.is_reloadable or r.lease == stamp
  -- Any repeat removes a value that can be loaded again, so that needs no mark.
  local is_marked = can_undo and bytes ~= '' and bytes:byte(3) < 128
  return store(key, bytes, stamp, ttl, idle, is_marked and stamp or NONE)
end

function verbs.add(key, r, stamp, ...)
  if r.stamp == NONE then return verbs.set(key, r, stamp, ...) end
  -- Our own value counts as a win, for the same reason.
  return r.stamp == stamp and 1 or 0
end

function verbs.delete(key, r, undo, least_age, _, _, notice)
  publish(notice)
  if r.stamp == NONE or is_reached(r, least_age) or r.stamp == undo and r.lease == undo then
    remove(key)
  elseif end_lease(r) then
    rewrite_header(key, r)
  end
  return r.stamp ~= NONE and 1 or 0
end

function verbs.expire(key, r, _, ttl, idle, _, notice)
  publish(notice)
  if r.stamp == NONE then
    remove(key)
    return 0
  end
  r.ends, r.idle = ttl == '' and 0 or now + ttl, tonumber(idle) or 0
  end_lease(r)
  -- This lets a full server write.
  redis.call('PEXPIRE', key, 60000)
  redis.call('SETRANGE', key, 0, header(r))
  arm(key, r)
  return 1
end
