-- Every change to request state, each one atomic. operations.py has the matching Python types.
-- ARGV: the operation's name, its fields in msgpack, the channel to publish events on, and the
-- time in milliseconds (empty for Redis's clock, which all hosts then share).
--
-- Some fields of a request's record are stored under other names than the code uses:
-- `lane` is queue_class, `note` is dialect_state, `suspect` is crashed_role, `alias` is idempotency_key,
-- and `events` is event_count.

local FORMAT = '1'
local MAX_FINISHED = 1000000
local MAX_DUE_PER_SWEEP = 5000
local INBOX = 'tokenline:requests'
local FINISHED = 'tokenline:finished'
local LEASE = 'tokenline:broker'
local METRICS = 'tokenline:metrics'
-- Sorted sets of request ids, scored by the time at which something happens to them.
local READERS = 'tokenline:readers' -- It pauses, unless a reader renews it first.
local PAUSED = 'tokenline:paused' -- It is cancelled.
local DEADLINES = 'tokenline:deadlines' -- It fails.
-- Of the latency histograms, in milliseconds.
local BUCKET_BOUNDS = {5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000}
local QUEUE_CLASSES = {'interactive', 'background', 'inbox'}
local ENDED = {completed = true, failed = true, cancelled = true}

local call = redis.call
-- Both are sent once, when the operation has run.
local published_events = {}
local metric_increments = {}
local now = tonumber(ARGV[4])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local function record_key(id) return 'tokenline:request:' .. id end
local function log_key(id) return 'tokenline:events:' .. id end
local function active_key(queue_class) return 'tokenline:active:' .. queue_class end
local function tenant_key(tenant) return 'tokenline:tenant:' .. tenant end
local function get(id, ...) return unpack(call('HMGET', record_key(id), ...)) end
local function set(id, ...) call('HSET', record_key(id), ...) end

local function increment(name, amount)
  metric_increments[name] = (metric_increments[name] or 0) + (amount or 1)
end

local function observe_latency(name, since)
  local elapsed = math.max(0, now - since)
  local bucket = 'more'
  for _, bound in ipairs(BUCKET_BOUNDS) do
    if elapsed <= bound then
      bucket = bound
      break
    end
  end
  increment(name .. ':' .. bucket)
  increment(name .. ':sum', elapsed)
end

local function belongs_to_other_tenant(id, tenant) return tenant and tenant ~= (get(id, 'tenant') or '') end

-- Like the active sets, a tenant's set has the requests that are queued or running.
local function update_tenant_index(command, id)
  local tenant = get(id, 'tenant')
  if tenant then call(command, tenant_key(tenant), id) end
end

-- Event n has the stream id n-0. Any further arguments are fields to set with the count.
local function append(id, first, events, ...)
  for offset, data in ipairs(events) do
    call('XADD', log_key(id), (first + offset - 1) .. '-0', 'data', data)
  end
  set(id, 'events', first + #events - 1, ...)
  published_events[#published_events + 1] = {id, first, events}
end

local function read_log(id, first, limit)
  local events = {}
  for index, entry in ipairs(call('XRANGE', log_key(id), first .. '-0', '+', 'COUNT', limit)) do
    events[index] = entry[2][2]
  end
  return events
end

local function remove_from_indexes(id)
  update_tenant_index('SREM', id)
  for _, queue_class in ipairs(QUEUE_CLASSES) do call('ZREM', active_key(queue_class), id) end
  for _, timers in ipairs({READERS, PAUSED, DEADLINES}) do call('ZREM', timers, id) end
end

local function done_event(state, prompt_tokens, completion_tokens)
  return string.format(
    '{"type":"done","state":"%s","usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}',
    state, prompt_tokens, completion_tokens, prompt_tokens + completion_tokens)
end

-- The only way that a request ends. Returns the state that it has ended in, now or earlier.
local function finish(id, state, error_event)
  local old_state, event_count, prompt_tokens, completion_tokens, retention, idempotency_key =
    get(id, 'state', 'events', 'prompt_tokens', 'completion_tokens', 'retention', 'alias')
  remove_from_indexes(id)
  if not old_state or ENDED[old_state] then return old_state end
  append(id, event_count + 1, {error_event or done_event(state, prompt_tokens, completion_tokens)})
  set(id, 'state', state, 'attempt', '')
  increment('ended:' .. state)
  if error_event then
    local code = string.match(error_event, '"code":"([%w_]+)"') or 'internal_error'
    increment('error:' .. code)
  end
  call('HDEL', record_key(id), 'request', 'job')
  call('XADD', FINISHED, 'MAXLEN', '~', MAX_FINISHED, '*', 'id', id, 'state', state)
  call('PEXPIRE', record_key(id), retention)
  call('PEXPIRE', log_key(id), retention)
  if idempotency_key then call('PEXPIRE', idempotency_key, retention) end
  return state
end

local function summary(id)
  local state, attempt, queue_class, priority, created, crashes, crashed_role, fingerprint =
    get(id, 'state', 'attempt', 'lane', 'priority', 'created', 'crashes', 'suspect', 'fingerprint')
  if state ~= 'queued' and state ~= 'running' then return false end
  local tokenized = fingerprint ~= ''
  return {id, attempt, queue_class, tonumber(priority), tonumber(created), tonumber(crashes),
    crashed_role, tokenized}
end

-- Returns the state, the number of events, and whether this brought it back from a pause.
local function renew(id)
  local state, event_count, queue_class, created, pause_after =
    get(id, 'state', 'events', 'lane', 'created', 'pause_after')
  if not state then return false end
  if queue_class == 'interactive' and not ENDED[state] then call('ZADD', READERS, now + pause_after, id) end
  if state ~= 'paused' then return {state, tonumber(event_count), false} end
  -- `token_at` moves too, so that the pause is not measured as a gap between tokens.
  set(id, 'state', 'queued', 'token_at', now)
  call('ZREM', PAUSED, id)
  update_tenant_index('SADD', id)
  call('ZADD', active_key(queue_class), created, id)
  return {'queued', tonumber(event_count), true}
end

local function insert(id, args, created)
  if call('XLEN', log_key(id)) > 0 then call('DEL', log_key(id)) end
  set(id,
    'format', FORMAT,
    'state', 'queued',
    'attempt', '',
    'events', 0,
    'lane', args.queue_class,
    'request', args.request or '',
    'digest', args.digest or '',
    'fingerprint', '',
    'created', created,
    'priority', args.priority,
    'crashes', 0,
    'suspect', '',
    'prompt_tokens', 0,
    'completion_tokens', 0,
    'pause_after', args.pause_after or 0,
    'retention', args.retention,
    'note', args.dialect_state or '')
  call('ZADD', active_key(args.queue_class), created, id)
  if args.timeout then call('ZADD', DEADLINES, now + args.timeout, id) end
  renew(id)
end

local function due_ids(timers)
  return call('ZRANGEBYSCORE', timers, '-inf', now, 'LIMIT', 0, MAX_DUE_PER_SWEEP)
end

-- Writes nothing, and returns false, unless the entry is the current attempt's and comes next in the log.
local function append_entry(entry)
  local id = entry.id
  local attempt, event_count, completion_tokens, last_token_at =
    get(id, 'attempt', 'events', 'completion_tokens', 'token_at')
  if attempt ~= entry.attempt or event_count + 1 ~= entry.first then return false end
  if #entry.events > 0 then
    if entry.completion_tokens > 0 then
      if completion_tokens == '0' then
        observe_latency('first_token', get(id, 'created'))
      elseif last_token_at then
        observe_latency('token_gap', last_token_at)
      end
      increment('generated_tokens', entry.completion_tokens)
      last_token_at = now
    end
    append(id, entry.first, entry.events,
      'completion_tokens', completion_tokens + entry.completion_tokens,
      'crashes', 0,
      'token_at', last_token_at or now)
  end
  if entry.state then finish(id, entry.state, entry.error) end
  return true
end

local function pause(id)
  set(id, 'state', 'paused', 'attempt', '')
  call('ZREM', active_key('interactive'), id)
  update_tenant_index('SREM', id)
  increment('pauses')
  call('ZADD', PAUSED, now + get(id, 'retention'), id)
end

local operations = {}

function operations.Create(args)
  local idempotency_key = args.idempotency_key and 'tokenline:idempotency:' .. args.idempotency_key
  local earlier_id = idempotency_key and call('GET', idempotency_key)
  if earlier_id and get(earlier_id, 'state') then
    local same_body = get(earlier_id, 'digest') == args.digest
    return {earlier_id, same_body}
  end
  if call('ZCARD', active_key(args.queue_class)) >= args.max_queue then return 'queue_class' end
  if args.tenant ~= '' then
    -- A request whose record was evicted could otherwise count for ever.
    local sample = call('SRANDMEMBER', tenant_key(args.tenant))
    if sample and not summary(sample) then call('SREM', tenant_key(args.tenant), sample) end
    if call('SCARD', tenant_key(args.tenant)) >= args.max_tenant_requests then return 'tenant' end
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
  return call('XRANGE', INBOX, '-', '+', 'COUNT', args.count)
end

function operations.Ingest(args)
  if call('XDEL', INBOX, args.entry) == 0 then return false end
  local id = args.id
  local error_event = args.error
  if get(id, 'state') then
    id = args.entry
    error_event = args.duplicate_id_error
    while get(id, 'state') do id = id .. '_' end
  end
  insert(id, args, args.created)
  if error_event then finish(id, 'failed', error_event) end
  return summary(id)
end

function operations.Describe(args)
  return summary(args.id)
end

function operations.Begin(args)
  local id = args.id
  local holder = call('GET', LEASE)
  if (holder and holder ~= args.broker) or not summary(id) then return false end
  local format, request, job, fingerprint, event_count =
    get(id, 'format', 'request', 'job', 'fingerprint', 'events')
  set(id, 'attempt', args.attempt, 'state', job and 'running' or 'queued')
  local logged = read_log(id, 1, event_count + 1)
  return {format, job and '' or request, job, fingerprint, tonumber(event_count), logged}
end

function operations.Accept(args)
  local id = args.id
  local attempt, event_count = get(id, 'attempt', 'events')
  if attempt == args.attempt and event_count == '0' then
    set(id, 'job', args.job, 'fingerprint', args.fingerprint, 'prompt_tokens', args.prompt_tokens,
      'attempt', '', 'crashes', 0)
    append(id, 1, {args.event})
    increment('prompt_tokens', args.prompt_tokens)
  end
  return summary(id)
end

function operations.Requeue(args)
  local id = args.id
  local attempt, crashes, crashed_role = get(id, 'attempt', 'crashes', 'suspect')
  if attempt == args.attempt then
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

function operations.Append(args)
  local written = {}
  for index, entry in ipairs(args.entries) do written[index] = append_entry(entry) end
  return written
end

function operations.End(args)
  if belongs_to_other_tenant(args.id, args.tenant) then return false end
  if args.attempt and get(args.id, 'attempt') ~= args.attempt then return false end
  return finish(args.id, args.error and 'failed' or 'cancelled', args.error)
end

function operations.Erase(args)
  if belongs_to_other_tenant(args.id, args.tenant) or not finish(args.id, 'cancelled') then return false end
  local idempotency_key = get(args.id, 'alias')
  if idempotency_key then call('DEL', idempotency_key) end
  call('DEL', record_key(args.id), log_key(args.id))
  return true
end

function operations.Renew(args)
  local results = {}
  for index, id in ipairs(args.ids) do
    results[index] = not belongs_to_other_tenant(id, args.tenant) and renew(id)
  end
  return results
end

function operations.Read(args)
  if belongs_to_other_tenant(args.id, args.tenant) then return false end
  local state, digest, event_count, dialect_state = get(args.id, 'state', 'digest', 'events', 'note')
  if not state then return false end
  local events = read_log(args.id, args.first, args.count)
  return {state, digest, tonumber(event_count), events, args.first == 1 and dialect_state or ''}
end

function operations.Count(args)
  for name, amount in pairs(args.added) do call('HINCRBY', METRICS, name, amount) end
  local backlog = call('XLEN', INBOX)
  for _, queue_class in ipairs(QUEUE_CLASSES) do
    backlog = backlog + call('ZCARD', active_key(queue_class))
  end
  return {call('HGETALL', METRICS), backlog, BUCKET_BOUNDS}
end

function operations.Lease(args)
  local holder = call('GET', LEASE)
  if holder and holder ~= args.broker then return false end
  call('SET', LEASE, args.broker, 'PX', args.duration)
  return true
end

function operations.Sweep(args)
  for _, id in ipairs(due_ids(DEADLINES)) do finish(id, 'failed', args.deadline_error) end
  for _, id in ipairs(due_ids(PAUSED)) do finish(id, 'cancelled') end
  for _, id in ipairs(due_ids(READERS)) do
    call('ZREM', READERS, id)
    if summary(id) then pause(id) end
  end
  local summaries = {}
  for _, queue_class in ipairs(QUEUE_CLASSES) do
    for _, id in ipairs(call('ZRANGE', active_key(queue_class), 0, -1)) do
      local found = summary(id)
      if found then summaries[#summaries + 1] = found else remove_from_indexes(id) end
    end
  end
  return summaries
end

local result = operations[ARGV[1]](cmsgpack.unpack(ARGV[2]))
for name, amount in pairs(metric_increments) do call('HINCRBY', METRICS, name, amount) end
if #published_events > 0 then call('PUBLISH', ARGV[3], cmsgpack.pack(published_events)) end
return cmsgpack.pack(result or false)
