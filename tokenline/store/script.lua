-- Every change to request state, each one atomic. operations.py has the matching Python types.
-- ARGV: the operation's name, its fields in msgpack, the channel to announce events on, and the
-- time in milliseconds (empty for Redis's own clock, which all hosts then share).

local FORMAT = '1'
local FINISHED_KEPT = 1000000
local INBOX, FINISHED, LEASE = 'tokenline:requests', 'tokenline:finished', 'tokenline:broker'
-- Sorted sets of request ids, scored by the time at which something happens to them.
local READERS, PAUSED, DEADLINES = 'tokenline:readers', 'tokenline:paused', 'tokenline:deadlines'
local METRICS = 'tokenline:metrics'
local BOUNDS = {5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000}
local LANES = {'interactive', 'background', 'inbox'}
local ENDED = {completed = true, failed = true, cancelled = true}

local call = redis.call
local announcements, counted = {}, {}
local now = tonumber(ARGV[4])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local function record(id) return 'tokenline:request:' .. id end
local function log(id) return 'tokenline:events:' .. id end
local function active(lane) return 'tokenline:active:' .. lane end
local function owned(tenant) return 'tokenline:tenant:' .. tenant end
local function get(id, ...) return unpack(call('HMGET', record(id), ...)) end
local function set(id, ...) call('HSET', record(id), ...) end
local function count(name, amount) counted[name] = (counted[name] or 0) + (amount or 1) end

local function count_time(name, since)
  local elapsed, bucket = math.max(0, now - since), 'more'
  for _, bound in ipairs(BOUNDS) do
    if elapsed <= bound then bucket = bound break end
  end
  count(name .. ':' .. bucket)
  count(name .. ':sum', elapsed)
end

local function is_hidden(id, tenant) return tenant and tenant ~= (get(id, 'tenant') or '') end

-- A tenant's set follows the lanes: it has what is queued or running.
local function list_for_tenant(command, id)
  local tenant = get(id, 'tenant')
  if tenant then call(command, owned(tenant), id) end
end

-- Event n has the stream id n-0. Any further arguments are fields to set with the count.
local function append(id, first, events, ...)
  for offset, data in ipairs(events) do
    call('XADD', log(id), (first + offset - 1) .. '-0', 'data', data)
  end
  set(id, 'events', first + #events - 1, ...)
  announcements[#announcements + 1] = {id, first, events}
end

local function read_log(id, first, most)
  local events = {}
  for index, entry in ipairs(call('XRANGE', log(id), first .. '-0', '+', 'COUNT', most)) do
    events[index] = entry[2][2]
  end
  return events
end

local function unlist(id)
  list_for_tenant('SREM', id)
  for _, lane in ipairs(LANES) do call('ZREM', active(lane), id) end
  for _, timers in ipairs({READERS, PAUSED, DEADLINES}) do call('ZREM', timers, id) end
end

-- The only way that a request ends. With no `event`, the last event is a `done`.
local function finish(id, state, event)
  local before, events, prompt, completion, retention, alias =
    get(id, 'state', 'events', 'prompt_tokens', 'completion_tokens', 'retention', 'alias')
  unlist(id)
  if not before or ENDED[before] then return before end
  append(id, events + 1, {event or string.format(
    '{"type":"done","state":"%s","usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}',
    state, prompt, completion, prompt + completion)})
  set(id, 'state', state, 'attempt', '')
  count('ended:' .. state)
  if event then count('error:' .. (string.match(event, '"code":"([%w_]+)"') or 'internal_error')) end
  call('HDEL', record(id), 'request', 'job')
  call('XADD', FINISHED, 'MAXLEN', '~', FINISHED_KEPT, '*', 'id', id, 'state', state)
  for _, key in ipairs({record(id), log(id), alias or nil}) do call('PEXPIRE', key, retention) end
  return state
end

local function summary(id)
  local state, attempt, lane, priority, created, crashes, suspect, fingerprint =
    get(id, 'state', 'attempt', 'lane', 'priority', 'created', 'crashes', 'suspect', 'fingerprint')
  if state ~= 'queued' and state ~= 'running' then return false end
  return {id, attempt, lane, tonumber(priority), tonumber(created), tonumber(crashes), suspect, fingerprint ~= ''}
end

-- Returns the state, the number of events, and whether this brought it back from a pause.
local function renew(id)
  local state, events, lane, created, pause_after = get(id, 'state', 'events', 'lane', 'created', 'pause_after')
  if not state then return false end
  if lane == 'interactive' and not ENDED[state] then call('ZADD', READERS, now + pause_after, id) end
  if state ~= 'paused' then return {state, tonumber(events), false} end
  -- The pause is no gap between tokens.
  set(id, 'state', 'queued', 'token_at', now)
  call('ZREM', PAUSED, id)
  list_for_tenant('SADD', id)
  call('ZADD', active(lane), created, id)
  return {'queued', tonumber(events), true}
end

local function insert(id, given, created)
  if call('XLEN', log(id)) > 0 then call('DEL', log(id)) end
  set(id, 'format', FORMAT, 'state', 'queued', 'attempt', '', 'events', 0, 'lane', given.queue_class,
    'request', given.request or '', 'digest', given.digest or '', 'fingerprint', '', 'created', created,
    'priority', given.priority, 'crashes', 0, 'suspect', '', 'prompt_tokens', 0, 'completion_tokens', 0,
    'pause_after', given.pause_after or 0, 'retention', given.retention, 'note', given.dialect_state or '')
  call('ZADD', active(given.queue_class), created, id)
  if given.timeout then call('ZADD', DEADLINES, now + given.timeout, id) end
  renew(id)
end

local function due(timers) return call('ZRANGEBYSCORE', timers, '-inf', now, 'LIMIT', 0, 5000) end

local function take_lease(broker, duration)
  local holder = call('GET', LEASE)
  if holder and holder ~= broker then return false end
  call('SET', LEASE, broker, 'PX', duration)
  return true
end

local operations = {}

function operations.Create(given)
  local alias = given.idempotency_key and 'tokenline:idempotency:' .. given.idempotency_key
  local first = alias and call('GET', alias)
  if first and get(first, 'state') then return {first, get(first, 'digest') == given.digest} end
  if call('ZCARD', active(given.queue_class)) >= given.max_queue then return 'queue_class' end
  if given.tenant ~= '' then
    -- A request whose record was evicted could otherwise count for ever.
    local sample = call('SRANDMEMBER', owned(given.tenant))
    if sample and not summary(sample) then call('SREM', owned(given.tenant), sample) end
    if call('SCARD', owned(given.tenant)) >= given.max_tenant_requests then return 'tenant' end
    set(given.id, 'tenant', given.tenant)
    list_for_tenant('SADD', given.id)
  end
  insert(given.id, given, now)
  if alias then
    call('SET', alias, given.id)
    set(given.id, 'alias', alias)
  end
  return {given.id, true}
end

function operations.ReadInbox(given)
  return call('XRANGE', INBOX, '-', '+', 'COUNT', given.count)
end

function operations.Ingest(given)
  if call('XDEL', INBOX, given.entry) == 0 then return false end
  local id, error = given.id, given.error
  if get(id, 'state') then
    id, error = given.entry, given.taken_error
    while get(id, 'state') do id = id .. '_' end
  end
  insert(id, given, given.created)
  if error then finish(id, 'failed', error) end
  return summary(id)
end

function operations.Describe(given)
  return summary(given.id)
end

function operations.Begin(given)
  local id, holder = given.id, call('GET', LEASE)
  if (holder and holder ~= given.broker) or not summary(id) then return false end
  local format, request, job, fingerprint, events = get(id, 'format', 'request', 'job', 'fingerprint', 'events')
  set(id, 'attempt', given.attempt, 'state', job and 'running' or 'queued')
  local logged = read_log(id, 1, events + 1)
  return {format, job and '' or request, job, fingerprint, tonumber(events), logged}
end

function operations.Accept(given)
  local id = given.id
  local attempt, events = get(id, 'attempt', 'events')
  if attempt == given.attempt and events == '0' then
    set(id, 'job', given.job, 'fingerprint', given.fingerprint, 'prompt_tokens', given.prompt_tokens,
      'attempt', '', 'crashes', 0)
    append(id, 1, {given.event})
    count('prompt_tokens', given.prompt_tokens)
  end
  return summary(id)
end

function operations.Requeue(given)
  local id = given.id
  local attempt, crashes, suspect = get(id, 'attempt', 'crashes', 'suspect')
  if attempt == given.attempt then
    set(id, 'attempt', '', 'state', 'queued')
    if attempt ~= '' then count('recoveries') end
    if given.crashed then
      -- The last strike counts only against the role in which the request ran alone.
      local excused = tonumber(crashes) >= given.alone_after and suspect ~= given.crashed
      set(id, 'crashes', excused and crashes or crashes + 1, 'suspect', given.crashed)
    end
  end
  return summary(id)
end

function operations.Append(given)
  local results = {}
  for index, entry in ipairs(given.entries) do
    local id = entry.id
    local attempt, events, completion, last = get(id, 'attempt', 'events', 'completion_tokens', 'token_at')
    results[index] = attempt == entry.attempt and events + 1 == entry.first
    if results[index] then
      if #entry.events > 0 then
        if entry.completion_tokens > 0 then
          if completion == '0' then count_time('first_token', get(id, 'created'))
          elseif last then count_time('token_gap', last) end
          count('generated_tokens', entry.completion_tokens)
          last = now
        end
        append(id, entry.first, entry.events, 'completion_tokens', completion + entry.completion_tokens,
          'crashes', 0, 'token_at', last or now)
      end
      if entry.state then finish(id, entry.state, entry.error) end
    end
  end
  return results
end

function operations.End(given)
  if is_hidden(given.id, given.tenant) then return false end
  if given.attempt and get(given.id, 'attempt') ~= given.attempt then return false end
  return finish(given.id, given.error and 'failed' or 'cancelled', given.error)
end

function operations.Erase(given)
  if is_hidden(given.id, given.tenant) or not finish(given.id, 'cancelled') then return false end
  call('DEL', record(given.id), log(given.id), get(given.id, 'alias') or log(given.id))
  return true
end

function operations.Renew(given)
  local results = {}
  for index, id in ipairs(given.ids) do results[index] = not is_hidden(id, given.tenant) and renew(id) end
  return results
end

function operations.Read(given)
  if is_hidden(given.id, given.tenant) then return false end
  local state, digest, events, note = get(given.id, 'state', 'digest', 'events', 'note')
  return state and {state, digest, tonumber(events), read_log(given.id, given.first, given.count),
    given.first == 1 and note or ''}
end

function operations.Count(given)
  for name, amount in pairs(given.added) do call('HINCRBY', METRICS, name, amount) end
  local backlog = call('XLEN', INBOX)
  for _, lane in ipairs(LANES) do backlog = backlog + call('ZCARD', active(lane)) end
  return {call('HGETALL', METRICS), backlog, BOUNDS}
end

function operations.Lease(given)
  return take_lease(given.broker, given.duration)
end

function operations.Sweep(given)
  for _, id in ipairs(due(DEADLINES)) do finish(id, 'failed', given.deadline_error) end
  for _, id in ipairs(due(PAUSED)) do finish(id, 'cancelled') end
  for _, id in ipairs(due(READERS)) do
    call('ZREM', READERS, id)
    if summary(id) then
      set(id, 'state', 'paused', 'attempt', '')
      call('ZREM', active('interactive'), id)
      list_for_tenant('SREM', id)
      count('pauses')
      call('ZADD', PAUSED, now + get(id, 'retention'), id)
    end
  end
  local summaries = {}
  for _, lane in ipairs(LANES) do
    for _, id in ipairs(call('ZRANGE', active(lane), 0, -1)) do
      local found = summary(id)
      if found then summaries[#summaries + 1] = found else unlist(id) end
    end
  end
  return summaries
end

local result = operations[ARGV[1]](cmsgpack.unpack(ARGV[2]))
for name, amount in pairs(counted) do call('HINCRBY', METRICS, name, amount) end
if #announcements > 0 then call('PUBLISH', ARGV[3], cmsgpack.pack(announcements)) end
return cmsgpack.pack(result or false)
