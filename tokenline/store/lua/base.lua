-- The files of this folder are joined into one script, which makes every change to request state atomically.
-- ARGV: the operation's name, its fields in msgpack, the prefix of the gateways' channels, and the
-- time in milliseconds (empty for Redis's clock, which all hosts then share).
--
-- Redis serves nobody else while this runs, so no loop here may grow with a request or with the queue.
--
-- Some fields of a request's record are stored under other names than the code uses:
-- `lane` is queue_class, `note` is dialect_state, `suspect` is crashed_role, `alias` is idempotency_key,
-- and `events` is event_count.

local FORMAT = '2'
local INBOX = 'tokenline:requests'
local FINISHED = 'tokenline:finished'
local METRICS = 'tokenline:metrics'
local ENDED = {completed = true, failed = true, cancelled = true}
-- Of the latency histograms, in milliseconds.
local BUCKET_BOUNDS = {5, 10, 20, 35, 50, 75, 100, 150, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000}

local call = redis.call
local now = tonumber(ARGV[4])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

local function record_key(id) return 'tokenline:request:' .. id end
local function log_key(id) return 'tokenline:events:' .. id end
local function tokens_key(id) return 'tokenline:tokens:' .. id end
local function get(id, ...) return unpack(call('HMGET', record_key(id), ...)) end
local function set(id, ...) call('HSET', record_key(id), ...) end

-- A model's queue has the key of the model: '' for the default one. Its adapters share it.
local function queue_of(id) return get(id, 'queue') or '' end
local function model_metrics_key(queue) return METRICS .. ':model:' .. queue end
-- Of all models but the default one, whose own are the rest of the totals.
local OTHERS_METRICS = METRICS .. ':others'

-- By hash and name. Sent once, when the operation has run.
local metric_increments = {}

local function add_to_metric(key, name, amount)
  metric_increments[key] = metric_increments[key] or {}
  metric_increments[key][name] = (metric_increments[key][name] or 0) + (amount or 1)
end

-- Given a queue, it counts for that model too.
local function increment(name, amount, queue)
  add_to_metric(METRICS, name, amount)
  if not queue or queue == '' then return end
  add_to_metric(model_metrics_key(queue), name, amount)
  add_to_metric(OTHERS_METRICS, name, amount)
end

local function flush_metrics()
  for key, amounts in pairs(metric_increments) do
    for name, amount in pairs(amounts) do call('HINCRBY', key, name, amount) end
  end
  metric_increments = {}
end

local function observe_latency(name, since, queue)
  local elapsed = math.max(0, now - since)
  local bucket = 'more'
  for _, bound in ipairs(BUCKET_BOUNDS) do
    if elapsed <= bound then
      bucket = bound
      break
    end
  end
  increment(name .. ':' .. bucket, 1, queue)
  increment(name .. ':sum', elapsed, queue)
end

local function error_event(code, message, retryable)
  return string.format(
    '{"type":"error","error":{"code":"%s","message":"%s","param":null,"retryable":%s}}',
    code, message, tostring(retryable))
end
