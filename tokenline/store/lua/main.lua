-- Runs the operation that was asked for.

-- These still work while Redis takes no writes.
local READING_OPERATIONS = {Read = true, ReadInbox = true, Count = true, ReadCatalog = true, ReadChange = true}

local name, args = ARGV[1], cmsgpack.unpack(ARGV[2])
if not READING_OPERATIONS[name] then begin_writing() end
local result
if request_operations[name] then
  result = isolating_errors(args.id, request_operations[name], args)
else
  result = operations[name](args)
end
flush_metrics()
publish_events()
return cmsgpack.pack({result or false, failures, exhausted})
