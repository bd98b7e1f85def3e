-- The broker's periodic work, a page at a time: timers that are due, and the list of what is unfinished.

local MAX_DUE_PER_PAGE = 128
local SUMMARIES_PER_PAGE = 512

local function pause_if_active(id)
  call('ZREM', READERS, id)
  if summary(id) then pause(id) end
end

local function expire(id)
  if ENDED[get(id, 'state')] then delete_request(id) else release_charge(id) end
end

-- Returns whether more may be due.
local function apply_timers(deadline_error)
  local more_are_due = false
  local function for_each_due(timers, action, ...)
    local due = call('ZRANGEBYSCORE', timers, '-inf', now, 'LIMIT', 0, MAX_DUE_PER_PAGE)
    for _, id in ipairs(due) do isolating_errors(id, action, id, ...) end
    more_are_due = more_are_due or #due == MAX_DUE_PER_PAGE
  end

  for_each_due(DEADLINES, finish, 'failed', deadline_error)
  for_each_due(PAUSED, finish, 'cancelled')
  for_each_due(READERS, pause_if_active)
  for_each_due(EXPIRIES, expire)
  return more_are_due
end

local function summary_or_clean_up(id)
  local found = summary(id)
  if found then return found end
  if get(id, 'state') then remove_from_indexes(id) else forget_lost(id) end
  return false
end

-- A cursor is '<index of a queue class> <its ZSCAN cursor>'. Returns summaries, and the next cursor if any.
local function list_active(cursor)
  local index, position = string.match(cursor or '1 0', '(%d+) (%d+)')
  index = tonumber(index)
  local summaries = {}
  local num_scanned = 0
  while QUEUE_CLASSES[index] and num_scanned < SUMMARIES_PER_PAGE do
    local page = call('ZSCAN', active_key(QUEUE_CLASSES[index]), position, 'COUNT', SUMMARIES_PER_PAGE)
    local ids_and_scores = page[2]
    for place = 1, #ids_and_scores, 2 do
      local id = ids_and_scores[place]
      summaries[#summaries + 1] = isolating_errors(id, summary_or_clean_up, id) or nil
    end
    position = page[1]
    if position == '0' then
      index = index + 1
      num_scanned = num_scanned + #ids_and_scores / 2
    else
      num_scanned = SUMMARIES_PER_PAGE
    end
  end
  return summaries, QUEUE_CLASSES[index] and index .. ' ' .. position or false
end
