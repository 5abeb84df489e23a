local channel = ARGV[1]

-- Gives 1 if it was done, 0 if not, or the server's refusal.
local function change(key, verb, token, span, idle, bytes, notice)
  local r = verb ~= 'set' and open(key) or blank()
  if verb == 'fill' then return r.lease == token and store(key, bytes, token, span, idle) or 0 end
  if verb == 'hold' then return r.lease == token and lease(key, r, token, span) and 1 or 0 end
  local is_live = r.stamp ~= NONE
  -- A cluster client may send a command twice, so our own value counts as a win.
  if verb == 'add' and is_live then return r.stamp == token and 1 or 0 end

  -- Scripts do not roll back, so the step that a missing right would stop comes first.
  if notice ~= '' then redis.call('PUBLISH', channel, notice) end
  if verb == 'set' or verb == 'add' then return store(key, bytes, token, span, idle) end
  if verb == 'expire' and is_live then
    set_limits(r, span, idle)
    -- A full server lets a script go on writing once it has begun, and PEXPIRE may always begin.
    redis.call('PEXPIRE', key, 60000)
    redis.call('SETRANGE', key, 0, header(r))
    arm(key, r)
  elseif not is_live or span == '' or now - r.written >= tonumber(span) then
    redis.call('DEL', key)
  end
  return is_live and 1 or 0
end
