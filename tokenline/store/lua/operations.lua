-- What callers can ask for. operations.py has the matching Python types, and says what each does.

local LEASE = 'tokenline:broker'
local MAX_INBOX_PAGE_BYTES = 256 * 1024

local operations = {}

local function is_leased_to_another(broker)
  local holder = call('GET', LEASE)
  return holder and holder ~= broker
end

function operations.Probe()
  -- An ACL can allow keys and not channels, which would otherwise show only at the first event.
  call('PUBLISH', channel_of('probe'), '')
  return not redis_is_full()
end

function operations.Create(args)
  local idempotency_key = args.idempotency_key and 'tokenline:idempotency:' .. args.idempotency_key
  local earlier_id = idempotency_key and call('GET', idempotency_key)
  if earlier_id and get(earlier_id, 'state') then
    local same_body = get(earlier_id, 'digest') == args.digest
    return {earlier_id, same_body}
  end
  -- The broker keeps the budget, but may not have swept this database yet.
  if call('HEXISTS', MEMORY, 'budget') == 0 then update_budget(args.memory_budget) end
  local refusal = queue_refusal(args.queue_class, args.queue, args.tenant, args, true) or memory_refusal(args)
  if refusal then return refusal end
  if args.tenant ~= '' then
    set(args.id, 'tenant', args.tenant)
    update_tenant_index('SADD', args.id)
  end
  insert(args.id, args, now)
  if idempotency_key then
    call('SET', idempotency_key, args.id)
    set(args.id, 'alias', idempotency_key)
  end
  return {args.id, true}
end

function operations.ReadInbox(args)
  local entries = {}
  local page_bytes = 0
  local last_id = args.after
  -- One at a time, since a producer can make an entry as large as it likes.
  while #entries < args.count and page_bytes < MAX_INBOX_PAGE_BYTES do
    local reply = call('XREAD', 'COUNT', 1, 'STREAMS', INBOX, last_id)
    if not reply then break end
    local entry_id, fields = unpack(reply[1][2][1])
    local kept, bytes = {}, 0
    for place = 1, math.min(#fields, 2 * args.max_fields), 2 do
      local name, value = fields[place], fields[place + 1]
      bytes = bytes + #value
      kept[place] = string.sub(name, 1, 128)
      -- One byte too many is enough to be refused for.
      kept[place + 1] = string.sub(value, 1, name == 'request' and args.max_request_bytes + 1 or 128)
    end
    entries[#entries + 1] = {entry_id, kept}
    page_bytes = page_bytes + bytes
    last_id = entry_id
  end
  return entries
end

function operations.Ingest(args)
  local refusal = memory_refusal(args)
  if refusal == 'too_large' then
    args.request, args.error = nil, args.too_large_error
    refusal = memory_refusal(args)
  end
  if refusal then return 'no_room' end
  if call('XDEL', INBOX, args.entry) == 0 then return false end
  local id = args.id
  local failure = args.error
  if call('EXISTS', record_key(id)) == 1 then
    id = args.entry
    failure = args.duplicate_id_error
    while call('EXISTS', record_key(id)) == 1 do id = id .. '_' end
  end
  insert(id, args, args.created)
  if failure then finish(id, 'failed', failure) end
  return summary(id)
end

-- Operations on one request, which an error ends.
local request_operations = {}

function request_operations.Describe(args)
  return summary(args.id)
end

function request_operations.Begin(args)
  local id = args.id
  if is_leased_to_another(args.broker) or not summary(id) then return false end
  migrate_page(id)
  local format, request, job, fingerprint, event_count, numerics =
    get(id, 'format', 'request', 'job', 'fingerprint', 'events', 'numerics')
  set(id, 'attempt', args.attempt, 'state', job and 'running' or 'queued')
  if job and event_count == '1' then call('HSETNX', record_key(id), 'first_run', args.attempt) end
  return {format, job and '' or request, job, fingerprint, tonumber(event_count), call('XLEN', log_key(id)),
    numerics or ''}
end

function request_operations.ReadTokens(args)
  local id = args.id
  if get(id, 'attempt') ~= args.attempt then return false end
  if not migrate_page(id) then return {'', false} end
  local end_offset = args.offset + args.max_bytes
  local packed = call('GETRANGE', tokens_key(id), args.offset, end_offset - 1)
  return {packed, end_offset >= call('STRLEN', tokens_key(id))}
end

function request_operations.Accept(args)
  local id = args.id
  local attempt, event_count, bytes, followers = get(id, 'attempt', 'events', 'bytes', 'followers')
  if attempt ~= args.attempt or event_count ~= '0' then return summary(id) end
  bytes = bytes - value_bytes(call('HSTRLEN', record_key(id), 'request'))
  bytes = bytes + value_bytes(#args.job) + event_bytes(args.event)
  if can_never_fit(bytes) or not may_grow_to(id, bytes) then
    finish(id, 'failed', refusal_event(bytes))
    return false
  end
  call('HDEL', record_key(id), 'request')
  set_size(id, bytes)
  -- Prompts' ids can take megabytes, and Redis drops a subscriber that falls far behind. Readers find it in the log.
  if #args.event > MAX_PAGE_BYTES then followers = '' end
  append(id, followers, 1, {args.event}, 'job', args.job, 'fingerprint', args.fingerprint, 'numerics', args.numerics,
    'prompt_tokens', args.prompt_tokens, 'sequences', args.num_seqs, 'attempt', '', 'crashes', 0)
  increment('prompt_tokens', args.prompt_tokens, queue_of(id))
  return summary(id)
end

function request_operations.Requeue(args)
  local id = args.id
  local attempt, crashes, crashed_role = get(id, 'attempt', 'crashes', 'suspect')
  if attempt == args.attempt and summary(id) then
    set(id, 'attempt', '', 'state', 'queued')
    if attempt ~= '' then increment('recoveries') end
    if args.crashed_role then
      -- A request is isolated on one role. Once it is, crashes of other roles do not count against it.
      local is_isolated = tonumber(crashes) >= args.isolate_after
      if not is_isolated or crashed_role == args.crashed_role then crashes = crashes + 1 end
      set(id, 'crashes', crashes, 'suspect', args.crashed_role)
    end
  end
  return summary(id)
end

function request_operations.NoteProgress(args)
  local attempt, crashes, reprieves = get(args.id, 'attempt', 'crashes', 'reprieves')
  reprieves = tonumber(reprieves) or 0
  if attempt == args.attempt and crashes ~= '0' and reprieves < args.max_reprieves then
    set(args.id, 'crashes', 0, 'reprieves', reprieves + 1)
  end
  return summary(args.id)
end

-- Requests that were ended for lack of room, for the caller to log.
local exhausted = {}

-- Logs nothing, and returns false, unless the entry is the current attempt's, comes next, and has room.
local function append_entry(entry)
  local id = entry.id
  local attempt, event_count, completion_tokens, last_token_at, bytes, charged, followers, queue =
    get(id, 'attempt', 'events', 'completion_tokens', 'token_at', 'bytes', 'charged', 'followers', 'queue')
  queue = queue or ''
  if attempt ~= entry.attempt or event_count + 1 ~= entry.first then return false end
  bytes = bytes + packed_token_bytes(entry.tokens)
  for _, data in ipairs(entry.events) do bytes = bytes + event_bytes(data) end
  if at_maxmemory or bytes + entry.waiting_bytes > tonumber(charged) then
    if not may_grow_to(id, bytes + entry.waiting_bytes) then
      finish(id, 'failed', out_of_memory_event())
      exhausted[#exhausted + 1] = id
      return false
    end
    set_size(id, bytes)
  end
  -- A later run may find in the cache what an earlier one computed.
  if entry.cached_tokens and get(id, 'first_run') == attempt then set(id, 'cached_tokens', entry.cached_tokens) end
  if #entry.events > 0 then
    if entry.completion_tokens > 0 then
      if completion_tokens == '0' then
        observe_latency('first_token', get(id, 'created'), queue)
      elseif last_token_at then
        observe_latency('token_gap', last_token_at, queue)
      end
      increment('generated_tokens', entry.completion_tokens, queue)
      last_token_at = now
    end
    if entry.origin then set(id, 'fingerprint', entry.origin[1], 'numerics', entry.origin[2]) end
    if #entry.tokens > 0 then call('APPEND', tokens_key(id), entry.tokens) end
    append(id, followers, entry.first, entry.events,
      'completion_tokens', completion_tokens + entry.completion_tokens,
      'crashes', 0,
      'reprieves', 0,
      'bytes', bytes,
      'token_at', last_token_at or now)
  end
  if entry.state then finish(id, entry.state, entry.error) end
  return true
end

function operations.Append(args)
  local written = {}
  for index, entry in ipairs(args.entries) do written[index] = isolating_errors(entry.id, append_entry, entry) end
  return written
end

function request_operations.End(args)
  if belongs_to_other_tenant(args.id, args.tenant) then return false end
  if args.attempt and get(args.id, 'attempt') ~= args.attempt then return false end
  return finish(args.id, args.error and 'failed' or 'cancelled', args.error)
end

function operations.Erase(args)
  if belongs_to_other_tenant(args.id, args.tenant) or not finish(args.id, 'cancelled') then return false end
  delete_request(args.id)
  return true
end

local function renew_if_own(id, args)
  return not belongs_to_other_tenant(id, args.tenant) and renew(id, args)
end

function operations.Renew(args)
  local results = {}
  for index, id in ipairs(args.ids) do results[index] = isolating_errors(id, renew_if_own, id, args) end
  return results
end

local function unfollow(id, follower) set_following(id, get(id, 'followers'), follower, false) end

function operations.Unfollow(args)
  for _, id in ipairs(args.ids) do isolating_errors(id, unfollow, id, args.follower) end
end

function operations.Read(args)
  if belongs_to_other_tenant(args.id, args.tenant) then return false end
  local state, digest, event_count = get(args.id, 'state', 'digest', 'events')
  if not state then return false end
  local dialect_state = args.first == 1 and args.with_dialect_state and get(args.id, 'note') or ''
  return {state, digest, tonumber(event_count), read_log(args.id, args.first, args.count), dialect_state}
end

local function model_metrics(queue)
  if queue ~= '' then return call('HGETALL', model_metrics_key(queue)) end
  local totals = call('HGETALL', METRICS)
  for place = 1, #totals, 2 do
    totals[place + 1] = totals[place + 1] - (call('HGET', OTHERS_METRICS, totals[place]) or 0)
  end
  return totals
end

function operations.Count(args)
  for name, amount in pairs(args.added) do increment(name, amount) end
  if next(metric_increments) then
    begin_writing()
    flush_metrics()
  end
  local backlog = call('XLEN', INBOX)
  for _, queue_class in ipairs(QUEUE_CLASSES) do
    backlog = backlog + call('ZCARD', active_key(queue_class))
  end
  local by_model = {}
  for index, queue in ipairs(args.models) do
    local num_unfinished = 0
    for _, queue_class in ipairs(QUEUE_CLASSES) do num_unfinished = num_unfinished + queue_length(queue_class, queue) end
    by_model[index] = {model_metrics(queue), num_unfinished}
  end
  return {call('HGETALL', METRICS), backlog, BUCKET_BOUNDS, memory_used(), budget_figure('budget'), by_model}
end

function operations.Lease(args)
  if is_leased_to_another(args.broker) then return false end
  call('SET', LEASE, args.broker, 'PX', args.duration)
  return true
end

function operations.Sweep(args)
  if not args.cursor then
    update_budget(args.memory_budget)
    call('HSET', MEMORY, 'evict_finished', args.evict_finished and 1 or 0)
    -- The budget may have been lowered so far that no request gets in to trim it.
    call('XTRIM', FINISHED, 'MAXLEN', '~', max_finished_entries())
    release_orphaned_charges()
  end
  local more_are_due = apply_timers(args.deadline_error)
  local summaries, cursor = list_active(args.cursor)
  return {summaries, cursor, more_are_due, operations.Probe()}
end
