-- Stages a column snapshot, and publishes it atomically. Follows log.lua.
-- The staging key is also the builder's lease. An erase deletes it, so that a builder that read the
-- erased values cannot publish them.
--
-- ARGV[2]  the key of the snapshot
-- ARGV[3]  the staging key
-- ARGV[4]  the builder's id
-- ARGV[5]  "begin", "write", "publish" or "abort"
-- ARGV[6]  for "write", a field name and its value follow
--
-- Returns  1, or 0 if the builder does not hold the lease

local LEASE_MILLISECONDS = 30000
local snapshot_key, staging_key = prefix .. ARGV[2], prefix .. ARGV[3]
local builder_id, action = ARGV[4], ARGV[5]

-- Without a head, the org is being deleted.
if head == '' then return 0 end
if action == 'begin' and call('EXISTS', staging_key) == 0 then
  call('HSET', staging_key, 'builder', builder_id)
end
if call('HGET', staging_key, 'builder') ~= builder_id then return 0 end

if action == 'publish' then
  call('RENAME', staging_key, snapshot_key)
  call('PERSIST', snapshot_key)
elseif action == 'abort' then
  call('UNLINK', staging_key)
else
  if ARGV[6] then call('HSET', staging_key, ARGV[6], ARGV[7]) end
  call('PEXPIRE', staging_key, LEASE_MILLISECONDS)
end
return 1
