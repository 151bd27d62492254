-- The prelude of every script. It reads the commits in an org's log after the caller's position.
--
-- KEYS[1]  {slug}:head, the position of the last commit: "format number timestamp id"
-- KEYS[2]  a key that never exists, so that both nodes reject the script while its slot migrates
-- ARGV[1]  the caller's position
--
-- It defines these variables for the rest of the script:
-- status   "current": `commits` covers the log from the position to the head
--          "behind":  `commits` ends before the head; call again from its last position
--          "lost":    the position is not in the log: it was trimmed, or lost in a failover
-- commits  position, written keys (one per line), position, written keys, ...

local call = redis.call
-- KEYS[1] without "head".
local prefix = string.sub(KEYS[1], 1, -5)
local head = call('GET', KEYS[1]) or ''
local status = 'current'
local commits = {}

-- Returns `position` as the history stream stores it: the timestamp and the end of the id.
local function abbreviate_position(position)
  local timestamp, id = string.match(position, '^%d+ %d+ (%d+) (%S+)$')
  return timestamp and timestamp .. ' ' .. string.sub(id, -6) or ''
end

if ARGV[1] ~= head then
  local entry_id = string.match(ARGV[1], '^%d+ (%d+) ')
  -- Each entry is {id, {'position', position, 'keys', keys}}. The first should be the caller's own.
  local entries = {}
  if entry_id then
    -- An entry's id is the cumulative number of changed records, so `end_id` bounds the reply size.
    local end_id = string.format('%d', entry_id + 10000)
    entries = call('XRANGE', prefix .. 'log', entry_id, end_id, 'COUNT', 500)
    if #entries == 1 then entries = call('XRANGE', prefix .. 'log', entry_id, '+', 'COUNT', 2) end
  end
  if head == '' or #entries < 2 or entries[1][2][2] ~= ARGV[1] then
    status = 'lost'
  else
    for i = 2, #entries do
      local fields = entries[i][2]
      commits[#commits + 1] = fields[2]
      commits[#commits + 1] = fields[4]
    end
    if commits[#commits - 1] ~= head then status = 'behind' end
  end
end

