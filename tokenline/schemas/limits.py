"""How large a request may be, in every dialect and in the inbox.

Each limit is above what clients really send. Together they bound the time and the memory that reading
one request can take.
"""

# The request line and the headers.
MAX_HEAD_BYTES = 64 << 10

# The body. These are checked before it is parsed.
MAX_BODY_BYTES = 8 << 20
# A compressed body is within `MAX_BODY_BYTES` both as it is sent and decoded.
MAX_GZIP_MEMBERS = 1024
# Strings (keys too), arrays and objects. A message with a tool call has about 20.
MAX_JSON_NODES = 1 << 18
# Of any type, numbers included: `MAX_PROMPT_TOKENS`, and room for the rest.
MAX_JSON_VALUES = (1 << 21) + MAX_JSON_NODES
# Where pydantic's parser stops.
MAX_BODY_DEPTH = 200

# Of one object that the API defines, such as the body or a message.
MAX_FIELDS = 256
# Different names, in a whole request.
MAX_IGNORED_FIELDS = 64
# Of an ignored field's path. A longer one is cut where it is reported.
MAX_FIELD_NAME_CHARACTERS = 64

# JSON whose form is the client's own: schemas, tools' parameters and template options.
MAX_FREE_FORM_DEPTH = 64
# In all such fields of a request together.
MAX_FREE_FORM_VALUES = 100_000
# Of a schema, a regex, all choices or all tools, written as JSON.
MAX_GRAMMAR_CHARACTERS = 200_000
MAX_GUIDED_CHOICES = 40_000

# In all of a request's prompts together, and in one call to /tokenize or /detokenize.
MAX_PROMPT_TOKENS = 1 << 21
# Prompts, and also prompts times `n`.
MAX_CHOICES = 1024
MAX_N = 128
MAX_BEAMS = 16
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256

MAX_MESSAGES = 10_000
# In all messages together. A call and its result are two messages.
MAX_TOOL_CALLS = MAX_MESSAGES // 2
MAX_TOOLS = 512
MAX_DOCUMENTS = 10_000

# The Responses API. Messages, tool calls and reasoning are each an item.
MAX_INPUT_ITEMS = 30_000
MAX_METADATA_ENTRIES = 1024
# With all that `previous_response_id` brings.
MAX_CONVERSATION_CHARACTERS = MAX_BODY_BYTES

# Triton. A batch is one request: `MAX_PROMPT_TOKENS` is for all of `input_ids`, with its padding.
MAX_BATCH_SIZE = 256
# Inputs, and also requested outputs.
MAX_TENSORS = 256
MAX_TENSOR_DIMS = 8
# In all inputs but `input_ids` together.
MAX_OPTION_VALUES = 1 << 16
# In one row of `stop_words_list` or `bad_words_list`.
MAX_WORD_LIST_TOKENS = 4096
# In the guides of all rows together. One that is broadcast counts for each row.
MAX_BATCH_GUIDE_CHARACTERS = 1 << 20
# Of a tensor's name, and of a request's id, which every response repeats.
MAX_NAME_CHARACTERS = 1024
# At every level of a gRPC message together. Each string of a tensor's `contents` is one.
MAX_PROTOBUF_FIELDS = MAX_OPTION_VALUES + 16 * MAX_TENSORS
# In progress at once. A stream is read no further until one of them ends.
MAX_REQUESTS_PER_GRPC_STREAM = 1024

# Of the admin routes: a new model's name, and one of its settings as text.
MAX_MODEL_NAME_CHARACTERS = 256
MAX_OPTION_CHARACTERS = 16 << 10
