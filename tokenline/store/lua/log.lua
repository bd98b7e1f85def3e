-- A request's event log, the packed copy of its tokens, and the gateways that follow it.

local MAX_PAGE_BYTES = 512 * 1024
-- An event's size is not known until it has been read.
local EVENTS_PER_READ = 64
local MAX_FOLLOWERS = 32

-- By gateway. Sent once, when the operation has run.
local published_events = {}

local function channel_of(follower) return ARGV[3] .. follower end

local function publish_events()
  for follower, batch in pairs(published_events) do call('PUBLISH', channel_of(follower), cmsgpack.pack(batch)) end
end

-- `followers` is the record's field of that name: gateways' ids, with spaces between.
local function set_following(id, followers, follower, is_following)
  local others = {}
  local was_following = false
  for other in string.gmatch(followers or '', '%S+') do
    if other == follower then was_following = true else others[#others + 1] = other end
  end
  if was_following == is_following then return end
  if is_following then others[#others + 1] = follower end
  -- A gateway that died never leaves the list. A live one that is pushed off comes back when it next renews.
  set(id, 'followers', table.concat(others, ' ', math.max(1, #others - MAX_FOLLOWERS + 1)))
end

-- Event n has the stream id n-0. Any further arguments are fields to set with the count.
local function append(id, followers, first, events, ...)
  for offset, data in ipairs(events) do
    call('XADD', log_key(id), (first + offset - 1) .. '-0', 'data', data)
  end
  set(id, 'events', first + #events - 1, ...)
  for follower in string.gmatch(followers or '', '%S+') do
    published_events[follower] = published_events[follower] or {}
    table.insert(published_events[follower], {id, first, events})
  end
end

-- Up to `count` events, and fewer if they are large.
local function read_log(id, first, count)
  local events = {}
  local bytes = 0
  while #events < count and bytes < MAX_PAGE_BYTES do
    local wanted = math.min(EVENTS_PER_READ, count - #events)
    local entries = call('XRANGE', log_key(id), (first + #events) .. '-0', '+', 'COUNT', wanted)
    for _, entry in ipairs(entries) do
      events[#events + 1] = entry[2][2]
      bytes = bytes + #entry[2][2]
    end
    if #entries < wanted then break end
  end
  return events
end

-- Redis doubles a string's room as it grows.
local function packed_token_bytes(packed) return 2 * #packed end
