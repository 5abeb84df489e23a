-- What every script starts with. docs/contributing/stored-format.md describes the header.
local LAYOUT, SIZE, MAGIC, NONE = '>c2c8I8I8I8c8I8', 50, 'e1', string.rep('\0', 8)
-- The offset of the third byte of the value. It is text, since Redis is slow to spell a number.
local END_OF_HEAD = '52'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- The last argument is the deadline, in microseconds. Past it, the node has given the call up.
if time[1] * 1000000 + time[2] >= tonumber(ARGV[#ARGV]) then
  return redis.error_reply('LATE ' .. time[1] .. ' ' .. time[2])
end

-- Lua would write a large number with an exponent.
local function whole(number)
  return string.format('%d', number)
end

local function blank()
  return {stamp = NONE, written = 0, ends = 0, idle = 0, lease = NONE, leased_until = 0}
end

local function header(r)
  return struct.pack(LAYOUT, MAGIC, r.stamp, r.written, r.ends, r.idle, r.lease, r.leased_until)
end

-- Runs a command, and gives nil if it fails with the expected error. Any other error is raised.
local function attempt(expected, ...)
  local reply = redis.pcall(...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if not reply.err:find(expected) then return redis.call(...) end
end

-- From a record's header and the next three bytes.
local function is_reloadable(head)
  local mark, format, flags = head:byte(SIZE + 1, SIZE + 3)
  return mark == 0xEB and format == 3 and (flags or 0) >= 128
end

-- The key's header, which is blank if the key is missing or not ours, and whether it is not ours.
local function open(key)
  local bytes = attempt('WRONGTYPE', 'GETRANGE', key, '0', END_OF_HEAD)
  if not bytes then return blank(), true end
  if #bytes < SIZE or bytes:sub(1, 2) ~= MAGIC then return blank(), #bytes > 0 end
  local _, stamp, written, ends, idle, lease, leased_until = struct.unpack(LAYOUT, bytes)
  -- A lease may keep the key past its value's deadline.
  if ends > 0 and ends <= now then stamp = NONE end
  return {stamp = stamp, written = written, ends = ends, idle = idle, lease = lease,
          leased_until = leased_until, is_reloadable = is_reloadable(bytes)}, false
end

local function is_locked(r)
  return r.lease ~= NONE and r.lease:byte(8) % 2 == 0 and now < r.leased_until
end

-- Says whether there was one. A lease that equals the stamp is none: it marks a value whose write
-- can be undone.
local function end_lease(r)
  if r.lease == NONE or r.lease == r.stamp then return false end
  r.lease, r.leased_until = NONE, 0
  return true
end

-- Redis deletes a key at once if its clock passes the new deadline within the command. So a key
-- stays for a second, even past its value's fixed deadline, which readers check themselves.
local function life_until(deadline)
  return math.max(deadline - now, 1000)
end

-- While a slot migrates, a script fails if it touches a key that is not there, and it does not roll
-- back. So nothing may follow on a key that has been removed, or whose last part has.
local removed = {}

local function remove(key)
  removed[key] = true
  return redis.call('DEL', key)
end

-- Starts the key's life anew, as at a read. An idle limit of 1 ms gets 2, for the same reason.
local function arm(key, r)
  local life = r.ends > 0 and life_until(r.ends) or math.huge
  if r.idle > 0 then life = math.min(life, math.max(r.idle, 2)) end
  if life == math.huge then return redis.call('PERSIST', key) end
  redis.call('PEXPIRE', key, whole(life))
end

-- A full server lets a script go on writing once it has begun, so its first refusal stands for all.
local refusal

-- For a script with several steps, of which one may delete before another stores. It changes
-- nothing.
local function check_room()
  local reply = redis.pcall('SETRANGE', KEYS[1], 0, '')
  if type(reply) == 'table' and reply.err:find('OOM') then refusal = reply.err end
end

-- Gives 1, or the refusal if the server has no room. The old value goes in either case.
-- Limits arrive as milliseconds, or as empty strings for none.
local function store(key, bytes, stamp, ttl, idle, undo)
  local is_over = ttl == '0' or idle == '0'
  if not refusal and not is_over then
    local ends, idle_ms = ttl == '' and 0 or now + ttl, tonumber(idle) or 0
    local record = struct.pack(LAYOUT, MAGIC, stamp, now, ends, idle_ms, undo, 0) .. bytes
    local life = (ttl == '' or idle ~= '' and idle_ms < tonumber(ttl)) and idle or ttl
    if life == '' then
      refusal = redis.pcall('SET', key, record).err
    else
      refusal = redis.pcall('SET', key, record, 'PX', life).err
    end
  end
  if refusal or is_over then remove(key) end
  return not is_over and refusal or 1
end

-- False if the server has no room. A value beside the lease keeps its deadline.
local function lease(key, r, token, span)
  r.lease, r.leased_until = span == '0' and NONE or token, now + span
  if r.stamp == NONE and span == '0' then return remove(key) end
  if r.stamp == NONE then return not refusal and attempt('OOM', 'SET', key, header(r), 'PX', span) end
  if not attempt('OOM', 'SETRANGE', key, 0, header(r)) then return false end
  if r.ends > 0 and r.idle == 0 then
    redis.call('PEXPIRE', key, whole(life_until(math.max(r.ends, r.leased_until))))
  end
  return true
end

