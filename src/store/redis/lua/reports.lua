-- A key's reports are in one hash. A stamp's field has the value, and another has its times.
local TIMES = '>I8I8'

local function times_of(reports, stamp)
  local times = redis.call('HGET', reports, stamp .. 't')
  if times then return struct.unpack(TIMES, times) end
end

local function set_times(reports, stamp, forgotten, out_until)
  local function prolong()
    local life = math.max(redis.call('PTTL', reports), forgotten - now, 1)
    redis.call('PEXPIRE', reports, whole(life))
  end
  -- The first lets a full server write, and the second is for a new hash.
  prolong()
  redis.call('HSET', reports, stamp .. 't', struct.pack(TIMES, forgotten, out_until))
  prolong()
end

-- Says whether there was one.
local function unreport(reports, stamp)
  return redis.call('HDEL', reports, stamp, stamp .. 't') > 0
end

-- How long a live value has left, or -1 for ever.
local function life_of(key, r)
  local life = redis.call('PTTL', key)
  if r.ends > 0 and (life < 0 or r.ends - now < life) then return r.ends - now end
  return life
end
