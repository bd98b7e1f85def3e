-- The memory budget. Each stored request is charged what it takes in Redis, to an account: its tenant's,
-- the inbox's, or none. The limits are relative to what is still free, so that whoever holds the most is
-- stopped first, while the small can go on.

-- `used`, `used:<account>`, and what the broker last set: `budget`, `full_budget`, `overdraft` and `evict_finished`.
local MEMORY = 'tokenline:memory'
-- By request id: '<bytes> <account>'. Apart from the record, which can expire or be evicted unseen.
local CHARGES = 'tokenline:charges'
-- Ended requests, scored by when they expire.
local EXPIRIES = 'tokenline:expiries'

-- A record, its index entries, and the node that Redis allocates ahead for a stream.
local REQUEST_BYTES = 7168
local LAST_EVENT_BYTES = 5120
local FINISHED_ENTRY_BYTES = 64
-- A log is charged this far ahead, so that most appends need not look at the budget.
local CHARGE_AHEAD_BYTES = 2048
local MIN_FINISHED = 1024
local MAX_FINISHED = 1000000
-- New work is refused while this much of the budget is still free, for accepted work to grow into.
local HEADROOM = 0.1
-- An account may hold this many times what is free.
local ACCOUNT_RATIO = 7
-- More than this much of the budget is never free for one request.
local MAX_REQUEST_SHARE = 0.4
local FALLBACK_BUDGET = 2 ^ 30
local MIN_USEFUL_BUDGET = 128 * 1024
-- The inbox's backlog shrinks only as it is served, so it cannot take this last part of the budget. That part
-- is an overdraft: it may take Redis past `maxmemory`, where producers' entries are refused.
local OVERDRAFT_SHARE = 0.125
local MAX_EVICTIONS = 2048
-- A result that ended or was read this recently is not evicted.
local MIN_IDLE_MILLISECONDS = 5000

local at_maxmemory = false

-- Must be a script's first write. It raises when Redis takes no writes, except at `maxmemory`: requests must
-- still end there, and Redis lets a script go on whose first write is one that cannot grow anything.
local function begin_writing()
  local reply = redis.pcall('HSETNX', MEMORY, 'used', 0)
  if type(reply) ~= 'table' then return end
  if not string.find(reply.err, 'OOM') then error(reply) end
  at_maxmemory = call('HGET', MEMORY, 'overdraft') ~= '1'
  call('DEL', 'tokenline:nothing')
end

-- The allocator rounds a size up by as much as a quarter.
local function value_bytes(length) return math.ceil(1.25 * length) end

-- Small events share a node of 4 KB, and waste little of it.
local function event_bytes(data)
  if #data < 256 then return math.ceil(1.05 * #data) + 20 end
  return math.ceil(1.3 * #data) + 96
end

local function memory_used()
  return tonumber(call('HGET', MEMORY, 'used') or 0) + FINISHED_ENTRY_BYTES * call('XLEN', FINISHED)
end

-- `setting` is --redis-memory, if it is set. Whatever else fills Redis comes out of the budget.
local function update_budget(setting)
  -- Some managed services do not allow INFO.
  local info = redis.pcall('INFO', 'memory')
  if type(info) ~= 'string' then info = '' end
  local function figure(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end

  local maxmemory = figure('maxmemory')
  local full_budget = setting or math.huge
  if maxmemory > 0 then
    full_budget = math.min(full_budget, 0.75 * maxmemory)
  elseif not setting then
    full_budget = figure('total_system_memory') > 0 and figure('total_system_memory') / 8 or FALLBACK_BUDGET
  end
  local budget, has_overdraft = full_budget, false
  if maxmemory > 0 and string.find(info, 'maxmemory_policy:noeviction', 1, true) then
    local others = figure('used_memory') - figure('mem_not_counted_for_evict') - memory_used()
    local left = 0.75 * math.max(0, maxmemory - others)
    local inbox_bytes = tonumber(redis.pcall('MEMORY', 'USAGE', INBOX)) or 0
    local overdraft = OVERDRAFT_SHARE * 0.75 * math.min(inbox_bytes, maxmemory - others + inbox_bytes)
    has_overdraft = overdraft > left
    budget = math.min(budget, math.max(left, overdraft))
  end
  budget, full_budget = math.floor(budget), math.floor(full_budget)
  call('HSET', MEMORY, 'budget', budget, 'full_budget', full_budget, 'overdraft', has_overdraft and 1 or 0)
end

local function budget_figure(name) return tonumber(call('HGET', MEMORY, name)) or FALLBACK_BUDGET end

-- Also when other data leaves so little of `maxmemory` that no room would return as results expire.
local function redis_is_full() return at_maxmemory or budget_figure('budget') < MIN_USEFUL_BUDGET end

local function max_finished_entries()
  local affordable = math.floor(budget_figure('full_budget') / 16 / FINISHED_ENTRY_BYTES)
  return math.max(MIN_FINISHED, math.min(MAX_FINISHED, affordable))
end

local function charge_of(id)
  local bytes, account = string.match(call('HGET', CHARGES, id) or '', '^(%d+) (.*)$')
  return tonumber(bytes) or 0, account
end

local function set_charge(id, account, bytes)
  local change = bytes - charge_of(id)
  if change == 0 then return end
  if bytes > 0 then
    call('HSET', CHARGES, id, string.format('%d %s', bytes, account))
  else
    call('HDEL', CHARGES, id)
  end
  call('HINCRBY', MEMORY, 'used', change)
  if account ~= '' and call('HINCRBY', MEMORY, 'used:' .. account, change) <= 0 then
    call('HDEL', MEMORY, 'used:' .. account)
  end
end

local function release_charge(id)
  local _, account = charge_of(id)
  if account then set_charge(id, account, 0) end
  call('ZREM', EXPIRIES, id)
end

-- A gateway of stored format 1 ends a request without releasing its charge.
local function release_orphaned_charges()
  -- Redis before 6.2 lacks the command, and its error then lists nothing.
  for _, id in ipairs(redis.pcall('HRANDFIELD', CHARGES, 4)) do
    if call('EXISTS', record_key(id)) == 0 then
      call('UNLINK', tokens_key(id))
      release_charge(id)
    end
  end
end

-- UNLINK, since a long log takes a while to free.
local function delete_request(id)
  local idempotency_key = get(id, 'alias')
  if idempotency_key and call('GET', idempotency_key) == id then call('DEL', idempotency_key) end
  call('UNLINK', record_key(id), log_key(id), tokens_key(id))
  release_charge(id)
end

-- How many more bytes the account may take, if `headroom` of the budget is to stay free.
local function room_for(account, headroom)
  local free = (1 - headroom) * budget_figure('budget') - memory_used()
  if account == '' then return free end
  local held = tonumber(call('HGET', MEMORY, 'used:' .. account) or 0)
  return math.min(free, (ACCOUNT_RATIO * free - held) / (ACCOUNT_RATIO + 1))
end

-- For the whole of this call of the script.
local evictions_left = MAX_EVICTIONS

-- Whether there is room, after evicting the oldest results if the operator has asked for that.
local function make_room(account, bytes, headroom)
  if bytes <= room_for(account, headroom) then return not at_maxmemory end
  if call('HGET', MEMORY, 'evict_finished') ~= '1' then return false end
  local num_in_use = 0
  while evictions_left > 0 do
    evictions_left = evictions_left - 1
    local id = call('ZRANGE', EXPIRIES, num_in_use, num_in_use)[1]
    if not id then return false end
    if now - (get(id, 'used_at') or 0) < MIN_IDLE_MILLISECONDS then
      num_in_use = num_in_use + 1
    else
      delete_request(id)
      increment('evictions')
      if bytes <= room_for(account, headroom) then return not at_maxmemory end
    end
  end
  return false
end

local function account_of(tenant, queue_class)
  if queue_class == 'inbox' then return 'inbox' end
  return tenant or ''
end

local function new_request_bytes(args)
  return REQUEST_BYTES + value_bytes(#(args.request or '') + #(args.dialect_state or ''))
end

local function can_never_fit(bytes)
  return not redis_is_full() and bytes > MAX_REQUEST_SHARE * budget_figure('full_budget')
end

-- Why a new request cannot be stored, if it cannot.
local function memory_refusal(args)
  local bytes = new_request_bytes(args) + LAST_EVENT_BYTES + CHARGE_AHEAD_BYTES
  if can_never_fit(bytes) then return 'too_large' end
  if make_room(account_of(args.tenant, args.queue_class), bytes, HEADROOM) then return nil end
  return redis_is_full() and 'maxmemory' or 'memory'
end

-- Records that a request takes `bytes`, whether or not there is room.
local function set_size(id, bytes)
  local charged = bytes + CHARGE_AHEAD_BYTES
  set(id, 'bytes', bytes, 'charged', charged)
  set_charge(id, account_of(get(id, 'tenant', 'lane')), charged + LAST_EVENT_BYTES)
end

-- A request may grow for as long as it is smaller than what is free.
local function may_grow_to(id, bytes)
  return make_room(account_of(get(id, 'tenant', 'lane')), bytes, 0)
end

-- For a request that has no room once it is tokenized, and so was never accepted.
local function refusal_event(bytes)
  if can_never_fit(bytes) then
    return error_event('request_too_large', 'The tokenized request is too large for --redis-memory.', false)
  end
  return error_event('overloaded', 'Redis has no room for the tokenized request (--redis-memory).', true)
end

local function out_of_memory_event()
  local message = 'The request outgrew the room that is left in Redis (--redis-memory).'
  if redis_is_full() then message = 'Redis has reached its own `maxmemory`, whatever --redis-memory allows.' end
  return error_event('storage_exhausted', message, false)
end
