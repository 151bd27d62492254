-- Applies commits in order, each unless a key in its read set has been written. Follows log.lua.
-- Redis does not roll back a script, so every check of a commit precedes its first write.
--
-- Each commit has four arguments, the first from ARGV[2] on:
-- 1        the commit's id
-- 2        the plan, a JSON object:
--            format              the storage format
--            record_count        the number of changed records, at least 1
--            last_seq            the highest creation sequence number used
--            retention_us        how long tombstones and event references are retained
--            event_references    the encoded references for the event stream
--            scrubs_log          if present, remove all key names from the log
--            incomplete_marker   if present, replaces the head's; see incomplete_orgs.py
--            commands            [[name, key, argument, ...], ...]
--            sync_changes        [[sync key, [changed id, ...], [removed id, ...]], ...]
--            revoked_partitions  if any, {partition: true} for each to which a rep loses access
-- 3        the keys of the read set, one per line
-- 4        the keys that the commit writes, one per line
--
-- Returns  {status, head, commits, {id, reason}...}. A commit is applied if `commits` has its id.
--          A reason is an error, or "leased" if an older lease covers a key that the commit writes.

-- The log retains the commits of approximately this many record changes.
local LOG_RECORD_COUNT = 50000
-- Replaces the keys of a log entry after an erasure.
local ALL_KEYS = '*'
if status ~= 'current' then return {status, head, commits} end

local gmatch, match, format = string.gmatch, string.match, string.format
local time = call('TIME')
local now = time[1] * 1e6 + time[2]

-- Lua's default conversion preserves only 14 digits.
local function format_integer(number) return format('%d', number) end

-- Every write of a commit is queued here before any is executed.
local writes
local function queue_write(...) writes[#writes + 1] = {...} end

-- The ids and the written keys of the first `indexed_count` elements of `commits`.
local logged_ids, logged_keys, indexed_count = {}, {}, 0

local function has_conflict(commit_id, read_keys)
  if #commits == 0 then return false end
  for i = indexed_count + 1, #commits, 2 do
    logged_ids[string.sub(commits[i], -#commit_id)] = true
    for key in gmatch(commits[i + 1], '[^\n]+') do logged_keys[key] = true end
  end
  indexed_count = #commits
  -- The log already has this commit if it is resent after a lost reply.
  if logged_ids[commit_id] or logged_keys[ALL_KEYS] then return true end
  for key in gmatch(read_keys, '[^\n]+') do
    if logged_keys[key] then return true end
  end
end

-- No commit adds a lease or an expired tombstone, so an empty result is not requested again.
local lease_owner_ids, expired

-- Returns whether an older lease covers one of `written_keys`. Removes the finished leases.
local function is_leased(commit_id, written_keys)
  if not lease_owner_ids or #lease_owner_ids > 0 then
    lease_owner_ids = call('ZRANGE', prefix .. 'leases', '0', '-1')
  end
  for _, owner_id in ipairs(lease_owner_ids) do
    local lease_key = prefix .. 'lease:' .. owner_id
    local is_finished = owner_id == commit_id or call('EXISTS', lease_key) == 0
    if is_finished then
      queue_write('ZREM', prefix .. 'leases', owner_id)
      queue_write('UNLINK', lease_key)
      if owner_id == commit_id then break end
    else
      for key in gmatch(written_keys, '[^\n]+') do
        if call('SISMEMBER', lease_key, key) == 1 then return true end
      end
    end
  end
end

-- Removes more tombstones than a commit can add, and returns whether any had expired.
local function expire_tombstones(cutoff, record_count)
  if not expired or #expired > 0 then
    expired = call('ZRANGE', prefix .. 'tombstones', '-inf', cutoff, 'BYSCORE',
      'LIMIT', '0', format_integer(100 + 2 * record_count), 'WITHSCORES')
  end
  if #expired == 0 then return false end
  for i = 1, #expired, 2 do
    local sync_key, id = match(expired[i], '(%S+) (%S+)')
    -- An id that has changed since is skipped.
    if call('ZSCORE', prefix .. sync_key, id) == expired[i + 1] then
      queue_write('ZREM', prefix .. sync_key, id)
    end
  end
  queue_write('ZREMRANGEBYRANK', prefix .. 'tombstones', 0, #expired / 2 - 1)
  queue_write('HSET', prefix .. 'meta', 'horizon', format_integer(expired[#expired]))
  return true
end

-- Gives each sync change a timestamp after `commit_timestamp`, and returns the highest.
local function queue_sync_changes(plan, commit_timestamp)
  local base_timestamp = commit_timestamp
  local revoked_partitions = plan.revoked_partitions or {}
  for _, change in ipairs(plan.sync_changes) do
    local sync_key = change[1]
    local timestamp, batch = base_timestamp, nil
    -- See sharing/visibility.py. A visibility set has no partition.
    local partition = match(sync_key, '^(.+):sync:')
    local entry_times_key = partition and prefix .. partition .. ':arrivals'
    if entry_times_key and not revoked_partitions[partition]
        and call('EXISTS', entry_times_key) == 0 then
      entry_times_key = nil
    end
    -- Element 2 lists the changed ids, and element 3 the removed ids.
    for element = 2, 3 do
      for _, id in ipairs(change[element]) do
        if not batch or #batch > 1000 then
          batch = {'ZADD', prefix .. sync_key}
          writes[#writes + 1] = batch
        end
        timestamp = timestamp + 1
        batch[#batch + 1] = format_integer(timestamp)
        batch[#batch + 1] = id
        if element == 3 then
          queue_write('ZADD', prefix .. 'tombstones', format_integer(timestamp),
            sync_key .. ' ' .. id)
        end
        if entry_times_key and not call('ZSCORE', prefix .. sync_key, id) then
          queue_write('ZADD', entry_times_key, format_integer(timestamp), id)
        end
      end
    end
    queue_write('ZADD', prefix .. 'changed', format_integer(timestamp), sync_key)
    commit_timestamp = math.max(commit_timestamp, timestamp)
    -- Visibility sets come first, so records entering with a revocation have later timestamps.
    if not partition then base_timestamp = timestamp end
  end
  return commit_timestamp
end

-- Key names can contain erased values, and a stream retains the bytes of trimmed entries. So the
-- log is recreated. Its last positions are preserved for the writes that are in flight.
local function scrub_log()
  local latest_entries = call('XREVRANGE', prefix .. 'log', '+', '-', 'COUNT', 200)
  queue_write('UNLINK', prefix .. 'log')
  for i = #latest_entries, 1, -1 do
    queue_write('XADD', prefix .. 'log', latest_entries[i][1],
      'position', latest_entries[i][2][2], 'keys', ALL_KEYS)
  end
end

-- For each key, the last command that the ACL allowed on it.
local allowed_commands = {}

-- Redis checks the ACL on each call, so a denial could otherwise leave a partial commit.
-- The first five elements of any command include its name, its key and its required arguments.
local function find_denied_command()
  for i = 1, #writes do
    local command = writes[i]
    local name, key = command[1], command[2]
    if allowed_commands[key] ~= name or name == 'RENAME' then
      if not redis.acl_check_cmd(unpack(command, 1, math.min(#command, 5))) then return name end
      allowed_commands[key] = name
    end
  end
end

-- Applies one commit unless it has a conflict. Returns the reason for any other rejection.
local function apply_commit(commit_id, encoded_plan, read_keys, written_keys)
  if has_conflict(commit_id, read_keys) then return end
  writes = {}
  if is_leased(commit_id, written_keys) then return 'leased' end

  local plan = cjson.decode(encoded_plan)
  local cutoff = format_integer(now - plan.retention_us)
  if expire_tombstones(cutoff, plan.record_count) then written_keys = written_keys .. '\nmeta' end
  for _, command in ipairs(plan.commands) do
    command[2] = prefix .. command[2]
    if command[1] == 'RENAME' then command[3] = prefix .. command[3] end
    writes[#writes + 1] = command
  end
  local last_entry_id, last_timestamp = match(head, '^%d+ (%d+) (%d+) ')
  local commit_timestamp = format_integer(
    queue_sync_changes(plan, math.max(now, (last_timestamp or 0) + 1, plan.last_seq)))
  if plan.scrubs_log then
    scrub_log()
    written_keys = ALL_KEYS
  end

  local entry_id = format_integer((last_entry_id or 0) + plan.record_count)
  local min_entry_id = format_integer(math.max(0, (last_entry_id or 0) - LOG_RECORD_COUNT))
  local marker = plan.incomplete_marker or match(head, ' (%a+:)') or ''
  local position =
    format('%d %s %s %s%s', plan.format, entry_id, commit_timestamp, marker, commit_id)
  queue_write('XADD', prefix .. 'log', 'MINID', min_entry_id, entry_id,
    'position', position, 'keys', written_keys)
  -- An entry identifies the preceding commit, so a position is known while its successor is
  -- retained. The stored field "notices" contains the event references.
  queue_write('XADD', prefix .. 'history', 'MINID', '~', cutoff, commit_timestamp,
    'after', abbreviate_position(head), 'notices', plan.event_references)
  queue_write('SET', KEYS[1], position)

  local denied_command = find_denied_command()
  if denied_command then
    return redis.error_reply(
      'NOPERM This Redis user may not run ' .. denied_command .. ' on the keys of an org')
  end
  for i = 1, #writes do call(unpack(writes[i])) end
  head = position
  commits[#commits + 1] = position
  commits[#commits + 1] = written_keys
end

local reply = {status, head, commits}
for i = 2, #ARGV, 4 do
  -- An error in one commit must not hide the outcome of the others.
  local is_ok, reason = pcall(apply_commit, unpack(ARGV, i, i + 3))
  if not is_ok and type(reason) == 'string' then reason = {err = reason} end
  if reason then reply[#reply + 1] = {ARGV[i], reason} end
end
reply[2] = head
return reply
