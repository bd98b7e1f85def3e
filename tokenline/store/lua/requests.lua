-- A request's life: how it is stored, renewed, paused and ended, and the indexes that follow its state.

-- Sorted sets of request ids, scored by the time at which something happens to them.
local READERS = 'tokenline:readers' -- It pauses, unless a reader renews it first.
local PAUSED = 'tokenline:paused' -- It is cancelled.
local DEADLINES = 'tokenline:deadlines' -- It fails.
local QUEUE_CLASSES = {'interactive', 'background', 'inbox'}

local function active_key(queue_class) return 'tokenline:active:' .. queue_class end
local function tenant_key(tenant) return 'tokenline:tenant:' .. tenant end
-- Of the active requests that are not the default model's: all of them, or those of one queue.
local function others_key(queue_class) return 'tokenline:others:' .. queue_class end
local function queue_key(queue_class, queue) return 'tokenline:queue:' .. queue_class .. ':' .. queue end
-- Paused requests whose reader is back, and that wait for room under a tenant's limit, or a queue's.
local function returning_key(scope) return 'tokenline:returning:' .. scope end
local function queue_scope(queue) return queue == '' and '' or 'queue:' .. queue end

local function belongs_to_other_tenant(id, tenant) return tenant and tenant ~= (get(id, 'tenant') or '') end

-- Like the active sets, a tenant's set has the requests that are queued or running.
local function update_tenant_index(command, id)
  local tenant = get(id, 'tenant')
  if tenant then call(command, tenant_key(tenant), id) end
end

local function update_queue_index(command, id)
  local queue_class, queue = get(id, 'lane', 'queue')
  if not (queue_class and queue) then return end
  call(command, others_key(queue_class), id)
  call(command, queue_key(queue_class, queue), id)
end

local function queue_length(queue_class, queue)
  if queue ~= '' then return call('SCARD', queue_key(queue_class, queue)) end
  return call('ZCARD', active_key(queue_class)) - call('SCARD', others_key(queue_class))
end

local function stop_returning(id)
  call('ZREM', returning_key(queue_scope(queue_of(id))), id)
  call('ZREM', returning_key(get(id, 'tenant') or ''), id)
end

local function remove_from_indexes(id)
  update_tenant_index('SREM', id)
  update_queue_index('SREM', id)
  for _, queue_class in ipairs(QUEUE_CLASSES) do call('ZREM', active_key(queue_class), id) end
  for _, timers in ipairs({READERS, PAUSED, DEADLINES}) do call('ZREM', timers, id) end
end

-- For a request whose record is gone, though it never ended.
local function forget_lost(id)
  remove_from_indexes(id)
  for _, queue_class in ipairs(QUEUE_CLASSES) do call('SREM', others_key(queue_class), id) end
  call('UNLINK', log_key(id), tokens_key(id))
  release_charge(id)
end

local function done_event(state, prompt_tokens, completion_tokens, cached_tokens)
  return string.format(
    '{"type":"done","state":"%s","usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
      .. '"prompt_tokens_details":{"cached_tokens":%d}}}',
    state, prompt_tokens, completion_tokens, prompt_tokens + completion_tokens, cached_tokens or 0)
end

-- Drops all that only an unfinished request needs, and gives back its room.
local function shrink_to_result(id, last_event)
  local bytes = tonumber((get(id, 'bytes'))) or REQUEST_BYTES
  bytes = bytes + event_bytes(last_event) - 2 * call('STRLEN', tokens_key(id))
  for _, field in ipairs({'request', 'job'}) do
    bytes = bytes - value_bytes(call('HSTRLEN', record_key(id), field))
  end
  call('HDEL', record_key(id), 'request', 'job', 'followers', 'bytes', 'charged', 'first_run', 'cached_tokens')
  call('UNLINK', tokens_key(id))
  set_charge(id, account_of(get(id, 'tenant', 'lane')), math.max(bytes, REQUEST_BYTES))
end

-- The only way that a request ends. Returns the state that it has ended in, now or earlier.
local function finish(id, state, last_event)
  local old_state, event_count, prompt_tokens, completion_tokens, retention, idempotency_key, followers =
    get(id, 'state', 'events', 'prompt_tokens', 'completion_tokens', 'retention', 'alias', 'followers')
  if not old_state then
    forget_lost(id)
    return false
  end
  remove_from_indexes(id)
  if ENDED[old_state] then return old_state end
  if old_state == 'paused' then stop_returning(id) end
  local error_code = last_event and (string.match(last_event, '"code":"([%w_]+)"') or 'internal_error')
  last_event = last_event or done_event(state, prompt_tokens, completion_tokens, get(id, 'cached_tokens'))
  append(id, followers, event_count + 1, {last_event}, 'state', state, 'attempt', '', 'used_at', now)
  increment('ended:' .. state, 1, queue_of(id))
  if error_code then increment('error:' .. error_code, 1, queue_of(id)) end
  shrink_to_result(id, last_event)
  call('XADD', FINISHED, 'MAXLEN', '~', max_finished_entries(), '*', 'id', id, 'state', state)
  -- The broker's sweep deletes it too, and gives back its room. These hold when there is no broker.
  call('ZADD', EXPIRIES, now + retention, id)
  call('PEXPIRE', record_key(id), retention)
  call('PEXPIRE', log_key(id), retention)
  if idempotency_key then call('PEXPIRE', idempotency_key, retention) end
  return state
end

-- Causes of errors that ended one request, for the caller to log.
local failures = {}

-- An error ends this request alone, so that one damaged record cannot fail a batch or every sweep.
local function isolating_errors(id, work, ...)
  local succeeded, result = pcall(work, ...)
  if succeeded then return result end
  local cause = type(result) == 'table' and result.err or tostring(result)
  -- Redis's refusals are not the request's fault.
  if string.find(cause, 'NOPERM') or string.find(cause, 'ACL') or string.find(cause, "can't") then error(result) end
  failures[#failures + 1] = {id, cause}
  local event = error_event('internal_error', 'The request could not be stored; the log has the cause.', false)
  call('UNLINK', tokens_key(id))
  if not pcall(finish, id, 'failed', event) then
    call('UNLINK', log_key(id))
    if not pcall(finish, id, 'failed', event) then
      call('UNLINK', record_key(id))
      forget_lost(id)
    end
  end
  return false
end

local function summary(id)
  local state, attempt, queue_class, priority, created, crashes, crashed_role, fingerprint,
    tenant, num_seqs, prompt_tokens, completion_tokens, bytes, numerics, model, queue =
    get(id, 'state', 'attempt', 'lane', 'priority', 'created', 'crashes', 'suspect', 'fingerprint',
      'tenant', 'sequences', 'prompt_tokens', 'completion_tokens', 'bytes', 'numerics', 'model', 'queue')
  if state ~= 'queued' and state ~= 'running' then return false end
  local tokenized = fingerprint ~= ''
  -- Adding to a number raises an error where a field is damaged.
  return {id, attempt, queue_class, priority + 0, created + 0, crashes + 0, crashed_role, tokenized,
    tenant or '', (num_seqs or 1) + 0, prompt_tokens + completion_tokens, (bytes or 0) + 0, numerics or '',
    fingerprint, model or '', queue or ''}
end

-- Which limit one more request would pass, if any. A new request leaves room for those that are returning.
local function queue_refusal(queue_class, queue, tenant, limits, is_new)
  local function num_returning(scope) return is_new and call('ZCOUNT', returning_key(scope), now, '+inf') or 0 end
  -- A request whose record was evicted could otherwise count for ever.
  local function check_a_member(key)
    local sample = call('SRANDMEMBER', key)
    if sample and not isolating_errors(sample, summary, sample) then call('SREM', key, sample) end
  end

  if queue ~= '' then check_a_member(queue_key(queue_class, queue)) end
  local num_queued = queue_length(queue_class, queue)
  if queue_class == 'interactive' then num_queued = num_queued + num_returning(queue_scope(queue)) end
  local queue_is_full = num_queued >= limits.max_queue
  if queue_is_full and is_new then return 'queue_class' end
  if tenant ~= '' then
    check_a_member(tenant_key(tenant))
    if call('SCARD', tenant_key(tenant)) + num_returning(tenant) >= limits.max_tenant_requests then return 'tenant' end
  end
  return queue_is_full and 'queue_class'
end

local function queue_again(id)
  local queue_class, created = get(id, 'lane', 'created')
  -- `token_at` moves too, so that the pause is not measured as a gap between tokens.
  set(id, 'state', 'queued', 'token_at', now)
  call('ZREM', PAUSED, id)
  update_tenant_index('SADD', id)
  update_queue_index('SADD', id)
  call('ZADD', active_key(queue_class), created, id)
end

-- Queues a paused request again, or keeps the next place for it. Returns whether it was queued.
local function resume(id, limits)
  local queue_class, tenant, pause_after, retention, max_queue =
    get(id, 'lane', 'tenant', 'pause_after', 'retention', 'max_queue')
  local queue = queue_of(id)
  limits = {max_queue = tonumber(max_queue) or limits.max_queue, max_tenant_requests = limits.max_tenant_requests}
  stop_returning(id)
  local refusal = queue_refusal(queue_class, queue, tenant or '', limits, false)
  if refusal then
    local returning = returning_key(refusal == 'tenant' and tenant or queue_scope(queue))
    call('ZADD', returning, now + pause_after, id)
    call('PEXPIRE', returning, pause_after)
    call('ZADD', PAUSED, now + retention, id)
    return false
  end
  queue_again(id)
  return true
end

-- Returns the state, the number of events, and whether this brought it back from a pause.
local function renew(id, args)
  local state, event_count, queue_class, pause_after, followers =
    get(id, 'state', 'events', 'lane', 'pause_after', 'followers')
  if not state then return false end
  if ENDED[state] then
    set(id, 'used_at', now)
    return {state, tonumber(event_count), false}
  end
  if args.follower then set_following(id, followers, args.follower, true) end
  if queue_class == 'interactive' then call('ZADD', READERS, now + pause_after, id) end
  local resumed = state == 'paused' and resume(id, args)
  return {resumed and 'queued' or state, tonumber(event_count), resumed}
end

local function pause(id)
  set(id, 'state', 'paused', 'attempt', '')
  call('ZREM', active_key('interactive'), id)
  update_tenant_index('SREM', id)
  update_queue_index('SREM', id)
  increment('pauses')
  call('ZADD', PAUSED, now + get(id, 'retention'), id)
end

local function insert(id, args, created)
  -- An inbox id can come again, after its first request has expired or been lost.
  call('UNLINK', log_key(id), tokens_key(id))
  release_charge(id)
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
  if args.model ~= '' then set(id, 'model', args.model) end
  if args.queue ~= '' then set(id, 'queue', args.queue) end
  if args.has_own_max_queue then set(id, 'max_queue', args.max_queue) end
  update_queue_index('SADD', id)
  set_size(id, new_request_bytes(args))
  call('ZADD', active_key(args.queue_class), created, id)
  if args.timeout then call('ZADD', DEADLINES, now + args.timeout, id) end
  renew(id, args)
end
