-- Format 1 has no packed tokens and no sizes. A request is brought to this format as it is resumed, a page of
-- its log at a time. `migrated` counts the events that are done, so that any broker can go on from there.

local EVENTS_PER_MIGRATION = 256
local CHOICE_FINISHED = -1

-- Migrates one more page if there is one. Returns whether the request is now in this format.
local function migrate_page(id)
  local format, event_count, migrated, bytes = get(id, 'format', 'events', 'migrated', 'bytes')
  if format ~= '1' then return true end
  if not migrated then
    migrated, bytes = 0, REQUEST_BYTES
    for _, field in ipairs({'request', 'job', 'note'}) do
      bytes = bytes + value_bytes(call('HSTRLEN', record_key(id), field))
    end
  end
  local events = read_log(id, migrated + 1, EVENTS_PER_MIGRATION)
  local tokens = {}
  for _, data in ipairs(events) do
    local event = cjson.decode(data)
    if event.type == 'token' then
      tokens[#tokens + 1] = struct.pack('<i4i4', event.choice, event.finish_reason and CHOICE_FINISHED or event.token_id)
    elseif event.type == 'beams' then
      for _, beam in ipairs(event.beams) do tokens[#tokens + 1] = struct.pack('<i4i4', -1 - beam.parent, beam.token_id) end
    end
    bytes = bytes + event_bytes(data)
  end
  local packed = table.concat(tokens)
  if #packed > 0 then call('APPEND', tokens_key(id), packed) end
  set_size(id, bytes + packed_token_bytes(packed))
  migrated = migrated + #events
  if #events > 0 and migrated < tonumber(event_count) then
    set(id, 'migrated', migrated)
    return false
  end
  set(id, 'format', FORMAT)
  call('HDEL', record_key(id), 'migrated')
  return true
end
