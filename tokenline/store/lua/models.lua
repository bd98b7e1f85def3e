-- The catalog of models, which only the broker writes, and the changes that gateways ask for.

-- `revision` and `catalog`.
local MODELS = 'tokenline:models'
-- By id: '<turn> <change>'.
local MODEL_CHANGES = 'tokenline:model_changes'
local CHANGE_RESULT_MILLISECONDS = 600000
local PAUSED_PER_PAGE = 256

local function change_result_key(id) return 'tokenline:model_change:' .. id end

local function pending_changes()
  local changes = {}
  for _, stored in ipairs(call('HVALS', MODEL_CHANGES)) do
    local turn, change = string.match(stored, '^(%d+) (.*)$')
    changes[#changes + 1] = {turn = tonumber(turn), change = change}
  end
  table.sort(changes, function(one, other) return one.turn < other.turn end)
  return changes
end

function operations.AddChange(args)
  local changes = pending_changes()
  if #changes >= args.max_pending then return false end
  local turn = #changes > 0 and changes[#changes].turn + 1 or 1
  call('HSETNX', MODEL_CHANGES, args.id, turn .. ' ' .. args.change)
  return true
end

function operations.ReadChange(args)
  return {call('HEXISTS', MODEL_CHANGES, args.id) == 1, call('GET', change_result_key(args.id))}
end

function operations.ReadCatalog(args)
  local revision = tonumber(call('HGET', MODELS, 'revision')) or 0
  local changes = {}
  for index, pending in ipairs(pending_changes()) do changes[index] = pending.change end
  return {revision, revision > args.known_revision and call('HGET', MODELS, 'catalog'), changes}
end

function operations.SaveCatalog(args)
  if is_leased_to_another(args.broker) then return false end
  call('HSET', MODELS, 'revision', args.revision, 'catalog', args.catalog)
  for id, result in pairs(args.results) do
    call('HDEL', MODEL_CHANGES, id)
    call('SET', change_result_key(id), result, 'PX', CHANGE_RESULT_MILLISECONDS)
  end
  for _, queue in ipairs(args.removed) do call('UNLINK', model_metrics_key(queue)) end
  return true
end

local function finish_unread(id)
  set(id, 'pause_after', (get(id, 'retention')))
  call('ZREM', READERS, id)
  stop_returning(id)
  queue_again(id)
end

function operations.ScanPaused(args)
  local is_to_finish, is_needed, versions = {}, {}, {}
  for _, version in ipairs(args.versions_to_finish) do is_to_finish[version] = true end
  local cursor, ids_and_scores = unpack(call('ZSCAN', PAUSED, args.cursor or '0', 'COUNT', PAUSED_PER_PAGE))
  for place = 1, #ids_and_scores, 2 do
    local id = ids_and_scores[place]
    local state, version = get(id, 'state', 'fingerprint')
    if state == 'paused' and version then
      if not is_needed[version] then versions[#versions + 1] = version end
      is_needed[version] = true
      if is_to_finish[version] then isolating_errors(id, finish_unread, id) end
    end
  end
  return {versions, cursor ~= '0' and cursor}
end
