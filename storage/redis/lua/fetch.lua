-- Reads keys, and reports the commit at which it read them. Follows log.lua.
-- cache/readers.py decodes the result of each reader.
--
-- ARGV[2]  JSON: [[reader, [key or index read, ...]], ...]
--          An index read is [reader, [key, ...], [argument, ...], limit].
-- ARGV[3]  the maximum length of a list that is returned in full
-- ARGV[4]  the byte budget. The script reads no further item once it has used this many bytes.
-- ARGV[5]  if present, also read up to this many of the keys that `commits` wrote
--
-- Returns  {status, head, commits, a JSON array for each reader..., a JSON object for ARGV[5]}
--          The arrays omit the items beyond the byte budget, which the caller requests again.

local reply = {status, head, commits}
if status == 'behind' or not ARGV[2] then return reply end

local null = cjson.null
local max_list_length = tonumber(ARGV[3])
local max_bytes = tonumber(ARGV[4])
local remaining_bytes = max_bytes

-- cjson cannot distinguish an empty array from an empty object, so both are sent as null.
local function null_if_empty(items)
  return next(items) and items or null
end

-- The readers that accept one key.
local key_readers = {}

function key_readers.hash(key)
  return null_if_empty(call('HGETALL', prefix .. key).map)
end

-- Returns the members of a short list, or the length of a long one.
function key_readers.list(key)
  local length = call('ZCARD', prefix .. key)
  if length == 0 then return null end
  if length > max_list_length then return length end
  return call('ZRANGE', prefix .. key, '0', '-1')
end

function key_readers.any(key)
  local key_type = call('TYPE', prefix .. key).ok
  if key_type == 'hash' then return key_readers.hash(key) end
  if key_type == 'zset' then return key_readers.list(key) end
  -- A history is append-only, so its length identifies its state.
  if key_type == 'list' then return call('LLEN', prefix .. key) end
  return null
end

-- The readers that accept an index read's keys, its arguments, and its limit on members.
local index_readers = {}

-- Returns a range of a sorted set. Arguments: start, stop, and optionally "REV" to reverse it.
function index_readers.entries(keys, arguments, limit)
  return null_if_empty(call('ZRANGE', prefix .. keys[1], arguments[1], arguments[2], 'BYLEX',
    'LIMIT', '0', limit, unpack(arguments, 3)))
end

-- Returns the number of members in a range of a sorted set. Arguments: start, stop.
function index_readers.count(keys, arguments)
  return call('ZLEXCOUNT', prefix .. keys[1], arguments[1], arguments[2])
end

function index_readers.size(keys)
  return call('SCARD', prefix .. keys[1])
end

-- Returns the next cursor and one page of a set's members. Argument: the SSCAN cursor.
function index_readers.members(keys, arguments, limit)
  local page = call('SSCAN', prefix .. keys[1], arguments[1], 'COUNT', limit)
  return {page[1], null_if_empty(page[2])}
end

-- Returns one field of a hash, or the attribute at a path that starts in it. If the path reaches an
-- array, the result is "*", the number of segments consumed, a space and the array.
local function read_cell(key, field)
  if type(field) == 'string' then return call('HGET', key, field) or null end
  for depth = 1, #field - 1 do
    local value = call('HGET', key, field[depth]) or ''
    local marker = string.sub(value, 1, 1)
    if marker == '[' then return '*' .. depth .. ' ' .. value end
    if marker ~= '@' then return null end
    key = prefix .. string.sub(value, 2)
  end
  return call('HGET', key, field[#field]) or null
end

-- Reads some fields of the same hash in many records, and returns an array for each field.
-- Arguments: the key suffix after an id, the number of fields, the fields, and the ids.
function index_readers.cells(_, arguments)
  local suffix, field_count = arguments[1], arguments[2]
  local fields = {unpack(arguments, 3, 2 + field_count)}
  local columns = {}
  for i = 1, field_count do columns[i] = {} end
  for row = 1, #arguments - 2 - field_count do
    local key = prefix .. arguments[2 + field_count + row] .. suffix
    if field_count == 1 or type(fields[1]) == 'table' then
      for i = 1, field_count do columns[i][row] = read_cell(key, fields[i]) end
    else
      local values = call('HMGET', key, unpack(fields))
      for i = 1, field_count do columns[i][row] = values[i] or null end
    end
  end
  return columns
end

-- Reads the timestamped entries of sync sets. Arguments: for each set, the commit timestamp to
-- start after. Returns three items per entry: the index of its set, its id and its timestamp.
function index_readers.stamped(keys, arguments, limit)
  local rows = {}
  local remaining = limit
  -- In RESP2 a score is a string, which preserves all of its digits.
  redis.setresp(2)
  for i, key in ipairs(keys) do
    if remaining == 0 then break end
    local entries = call('ZRANGE', prefix .. key, '(' .. arguments[i], '+inf', 'BYSCORE',
      'LIMIT', '0', remaining, 'WITHSCORES')
    if #entries > 0 then
      local key_index = tostring(i - 1)
      for j = 1, #entries, 2 do
        local last = #rows
        rows[last + 1] = key_index
        rows[last + 2] = entries[j]
        rows[last + 3] = entries[j + 1]
      end
      remaining = remaining - #entries / 2
    end
  end
  redis.setresp(3)
  return null_if_empty(rows)
end

-- Returns the score of each argument in the first key, or 0.
function index_readers.scores(keys, arguments)
  local scores = {}
  redis.setresp(2)
  for i, member in ipairs(arguments) do
    scores[i] = call('ZSCORE', prefix .. keys[1], member) or '0'
  end
  redis.setresp(3)
  return scores
end

-- Returns the records that `stamped` lists, each with its creation sequence number, partition,
-- share and requested fields.
-- Arguments: those of `stamped`, and then for each field, a key suffix and the field's name.
function index_readers.changed(keys, arguments, limit)
  local sync_entries = index_readers.stamped(keys, arguments, limit)
  if sync_entries == null then return null end
  local rows = {}
  for i = 1, #sync_entries, 3 do
    local key = prefix .. sync_entries[i + 1]
    local metadata = call('HMGET', key, 'seq', 'holder', '_share')
    local values = {}
    for j = #keys + 1, #arguments, 2 do
      values[#values + 1] = read_cell(key .. arguments[j], arguments[j + 1])
    end
    -- cjson cannot encode an empty array.
    values[#values + 1] = null
    rows[#rows + 1] = {
      sync_entries[i], sync_entries[i + 2], sync_entries[i + 1],
      metadata[1] or null, metadata[2] or null, metadata[3] or null, values
    }
  end
  return rows
end

-- Returns whether a position is in the retained history. Arguments: the position, its timestamp.
function index_readers.happened(_, arguments)
  -- Each entry of the history stream identifies the preceding commit.
  local next_entries = call('XRANGE', prefix .. 'history', '(' .. arguments[2] .. '-0', '+',
    'COUNT', 1)
  if #next_entries == 0 then return arguments[1] == head end
  return abbreviate_position(arguments[1]) == next_entries[1][2][2]
end

-- Returns the number of entries in a record's history up to `logical_timestamp`, inclusive.
local function count_entries_until(key, length, logical_timestamp)
  local low, high = 0, length
  while low < high do
    local middle = math.floor((low + high) / 2)
    if tonumber(string.match(call('LINDEX', key, middle), '%d+')) <= logical_timestamp then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

-- Redis cannot report the size of a list element without returning it, so a range is read in steps.
local ENTRIES_PER_STEP = 8

-- Returns the entries from index `first` to `stop`, exclusive, and their size. They are in reverse
-- order if `is_reversed`. It stops early at half the byte budget, whatever else the call has read,
-- so that equal reads have equal results.
local function read_entries(key, first, stop, is_reversed)
  local entries, entry_count, byte_count = {}, 0, 0
  while first < stop do
    local step_size = math.min(ENTRIES_PER_STEP, stop - first)
    local start = first
    if is_reversed then
      stop = stop - step_size
      start = stop
    else
      first = first + step_size
    end
    local step_entries = call('LRANGE', key, start, start + step_size - 1)
    for i = 1, step_size do
      local entry = step_entries[is_reversed and step_size + 1 - i or i]
      entries[entry_count + i] = entry
      byte_count = byte_count + #entry
    end
    entry_count = entry_count + step_size
    if byte_count >= max_bytes / 2 then break end
  end
  return entries, byte_count
end

-- Returns the length of a record's history, a range of its entries, and whether the byte budget
-- truncated that range. Arguments: two exclusive bounds on the logical timestamp, and 1 to select
-- the newest entries, newest first, or 0 for the oldest.
function index_readers.history(keys, arguments, limit)
  local key = prefix .. keys[1]
  local length = call('LLEN', key)
  local first, stop = 0, length
  if arguments[1] > 0 then first = count_entries_until(key, length, arguments[1]) end
  if arguments[2] < 2 ^ 53 then stop = count_entries_until(key, length, arguments[2] - 1) end
  if arguments[3] == 1 then
    first = math.max(first, stop - limit)
  else
    stop = math.min(stop, first + limit)
  end
  local entries = read_entries(key, first, stop, arguments[3] == 1)
  return {length, null_if_empty(entries), #entries < stop - first}
end

-- Returns the history entries that are needed to undo all changes after a timestamp. An entry is
-- omitted if it only changes a path that an earlier one changed. They are preceded by the logical
-- timestamp to resume after, or 0 at the end.
-- Arguments: the logical timestamp to start after, and the target timestamp, which is no later.
function index_readers.undo_entries(keys, arguments, limit)
  local key = prefix .. keys[1]
  local length = call('LLEN', key)
  local first = count_entries_until(key, length, arguments[1])
  local entries, byte_count = read_entries(key, first, math.min(length, first + limit), false)
  -- The omitted entries take time too.
  remaining_bytes = remaining_bytes - byte_count
  local required_entries, seen_paths = {}, {}
  local is_after_target = false
  local find, match = string.find, string.match
  for i = 1, #entries do
    local entry = entries[i]
    if not is_after_target then
      local logical_timestamp, clock_offset = match(entry, '(%d+),(%-?%d+)')
      is_after_target = logical_timestamp - clock_offset > arguments[2]
    end
    -- An entry with a single change has this form:
    -- [logical_timestamp,clock_offset,"UPDATED","rep:1","api",version,[["path",from,to]],[]]
    local path = nil
    local change_offset = find(entry, '[', 2, true) + 2
    if is_after_target and find(entry, '[', change_offset, true) == #entry - 2 then
      path = match(entry, '^"([^"\\]*)"', change_offset)
    end
    if not (path and seen_paths[path]) then required_entries[#required_entries + 1] = entry end
    if path then seen_paths[path] = true end
  end
  local has_more = first + #entries < length
  local resume_after = has_more and string.match(entries[#entries], '%d+') or '0'
  return {resume_after, null_if_empty(required_entries)}
end

-- Returns a row for each record, until `limit` entries or half the byte budget have been read. It
-- is null if the record is not stored. Otherwise it has the creation time, channel and creator, the
-- index to resume at or 0 at the end, and a JSON array of the history's first entry and those that
-- may change `stage`.
-- Arguments: for each record, its id, creation sequence number, history key and first index.
function index_readers.stage_entries(_, arguments, limit)
  local rows, entry_count, byte_count = {}, 0, 0
  local find = string.find
  local function has_budget()
    return entry_count < limit and byte_count < max_bytes / 2
  end
  for i = 1, #arguments, 4 do
    if not has_budget() then break end
    local metadata = call('HMGET', prefix .. arguments[i], 'seq', 'createdAt', '_via', '_by')
    local row = null
    if metadata[1] == arguments[i + 1] then
      local key, start = prefix .. arguments[i + 2], arguments[i + 3]
      local selected_entries = {}
      repeat
        local entries = call('LRANGE', key, start, start + ENTRIES_PER_STEP - 1)
        for j = 1, #entries do
          local entry = entries[j]
          byte_count = byte_count + #entry
          if start + j == 1 or find(entry, '["stage",', 1, true) then
            selected_entries[#selected_entries + 1] = entry
          end
        end
        entry_count = entry_count + #entries
        start = #entries == ENTRIES_PER_STEP and start + ENTRIES_PER_STEP or 0
      until start == 0 or not has_budget()
      local encoded_entries = '[' .. table.concat(selected_entries, ',') .. ']'
      row = {metadata[2], metadata[3] or null, metadata[4] or null, start, encoded_entries}
    end
    rows[#rows + 1] = row
  end
  return rows
end

-- Most tails have one or two entries, and one more entry shows where a tail starts.
local TAIL_ENTRIES_PER_STEP = 4

-- Returns the logical timestamp of the last entry up to `after`, or 0, and the later entries, newest
-- first, as a JSON array. Returns nil if they exceed `max_entry_count` or half the byte budget.
-- The third result is the number of bytes read.
local function read_tail(key, after, max_entry_count)
  local tail, byte_count, previous_timestamp = {}, 0, nil
  while not previous_timestamp do
    if #tail >= max_entry_count or byte_count >= max_bytes / 2 then return nil, nil, byte_count end
    local entries = call('LRANGE', key, -#tail - TAIL_ENTRIES_PER_STEP, -#tail - 1)
    if #entries < TAIL_ENTRIES_PER_STEP then previous_timestamp = '0' end
    for i = #entries, 1, -1 do
      local entry = entries[i]
      local logical_timestamp = string.match(entry, '%d+')
      byte_count = byte_count + #entry
      if tonumber(logical_timestamp) <= after then
        previous_timestamp = logical_timestamp
        break
      end
      tail[#tail + 1] = entry
    end
  end
  return previous_timestamp, '[' .. table.concat(tail, ',') .. ']', byte_count
end

-- Returns the result of `read_tail`, or null, for as many histories as fit half the byte budget.
-- Arguments: `after`, `max_entry_count`, and the key of each history.
function index_readers.history_tails(_, arguments)
  local rows, total_bytes = {}, 0
  for i = 3, #arguments do
    local previous_timestamp, tail, byte_count =
      read_tail(prefix .. arguments[i], arguments[1], arguments[2])
    rows[i - 2] = tail and {previous_timestamp, tail} or null
    total_bytes = total_bytes + byte_count
    if total_bytes >= max_bytes / 2 then break end
  end
  return rows
end

-- Returns the first commits in a range: for each, its timestamp, that of the preceding commit, and
-- its event references. Arguments: the first and the last commit timestamp.
function index_readers.commits(_, arguments, limit)
  local rows = {}
  local byte_count = 0
  local start_id = arguments[1]
  while #rows < limit and byte_count < 50000 do
    local entries = call('XRANGE', prefix .. 'history', start_id, arguments[2], 'COUNT', 20)
    if #entries == 0 then break end
    for _, entry in ipairs(entries) do
      local fields = entry[2]
      local previous_timestamp = string.match(fields[2], '(%d+) %S+$') or '0'
      rows[#rows + 1] = {string.match(entry[1], '%d+'), previous_timestamp, fields[4] or null}
      byte_count = byte_count + #(fields[4] or '')
    end
    start_id = '(' .. entries[#entries][1]
  end
  return null_if_empty(rows)
end

-- The last three readers are for `salesgraph check`, so they tolerate keys of the wrong type.
function index_readers.type(keys)
  return call('TYPE', prefix .. keys[1]).ok
end

-- Returns the number of members. Argument: "Z" for a sorted set, or "S" for a set.
function index_readers.length(keys, arguments)
  return tonumber(redis.pcall(arguments[1] .. 'CARD', prefix .. keys[1])) or 0
end

local function has_member(structure, key, member)
  if structure == 'S' then return redis.pcall('SISMEMBER', key, member) == 1 end
  local score = redis.pcall('ZSCORE', key, member)
  if type(score) ~= 'table' or not score.double then return false end
  -- Only an index member contains a space. It is sorted lexicographically, so its score must be 0.
  return score.double == 0 or not string.find(member, ' ', 1, true)
end

-- Returns the indexes of the missing members. Arguments: for each, "Z" or "S", a key and a member.
function index_readers.missing(_, arguments)
  local indexes = {}
  for i = 1, #arguments, 3 do
    if not has_member(arguments[i], prefix .. arguments[i + 1], arguments[i + 2]) then
      indexes[#indexes + 1] = (i - 1) / 3
    end
  end
  return null_if_empty(indexes)
end

-- In RESP3 a hash is returned as a table of its fields, which cjson encodes as an object.
redis.setresp(3)
local encode = cjson.encode
for _, request in ipairs(cjson.decode(ARGV[2])) do
  local reader, items = request[1], request[2]
  local read_key, read_index = key_readers[reader], index_readers[reader]
  -- Each item is replaced by its JSON value.
  local item_count = 0
  for i = 1, #items do
    if remaining_bytes <= 0 then break end
    local item = items[i]
    local value = encode(read_key and read_key(item) or read_index(item[2], item[3], item[4]))
    remaining_bytes = remaining_bytes - #value
    items[i] = value
    item_count = i
  end
  reply[#reply + 1] = '[' .. table.concat(items, ',', 1, item_count) .. ']'
end

if ARGV[5] then
  local members, seen_keys = {}, {}
  local max_key_count = tonumber(ARGV[5])
  -- These keys have their own budget, because a large read depends on them to become consistent.
  remaining_bytes = max_bytes
  for i = 2, #commits, 2 do
    for key in string.gmatch(commits[i], '[^\n]+') do
      if #members == max_key_count or remaining_bytes <= 0 then break end
      if not seen_keys[key] then
        seen_keys[key] = true
        local value = encode(key_readers.any(key))
        remaining_bytes = remaining_bytes - #value
        members[#members + 1] = encode(key) .. ':' .. value
      end
    end
  end
  reply[#reply + 1] = '{' .. table.concat(members, ',') .. '}'
end
return reply
