"""The two kinds of message that a tokenizer answers: how large each is, and what the answer is."""

from dataclasses import replace

from tokenizer_workers.input_processor import InputProcessor
from tokenizer_workers.json_arrays import prompt_with_lists, request_with_lists
from tokenizer_workers.progress import OnStep
from tokenline.errors import TokenlineError, Unavailable
from tokenline.protocol import codec
from tokenline.protocol.messages import (
    BROKER,
    Failed,
    Message,
    Tokenize,
    Tokenized,
    TokenizerCall,
    TokenizerResult,
)
from tokenline.protocol.request import Chat
from tokenline.protocol.token_ids import unpack_token_ids

TaskMessage = Tokenize | TokenizerCall

# What other things cost, as that many bytes of text. A message is dear since some templates are quadratic.
_MESSAGE_SIZE = 256
_ENCODE_CALL_SIZE = 128
_TOKEN_IDS_PER_BYTE = 8
_MAX_PLAIN_OPTION_CHARACTERS = 32


class Task:
    """A message, kept packed: as objects, it can take ten times the memory while it waits."""

    def __init__(self, message: TaskMessage) -> None:
        self.id = task_id(message)
        self.reply_to = reply_address(message)
        self.is_attempt = isinstance(message, Tokenize)
        self.tenant = message.request.tenant if isinstance(message, Tokenize) else message.tenant
        self.payload = codec.encode(message)

    def failure(self, error: TokenlineError) -> Message:
        return _failure(self.id, self.is_attempt, error)


def task_id(message: TaskMessage) -> str:
    return message.attempt if isinstance(message, Tokenize) else message.call_id


def reply_address(message: TaskMessage) -> str:
    return BROKER if isinstance(message, Tokenize) else message.gateway


def estimate_size(message: TaskMessage) -> int:
    """As bytes of plain text. A template or a grammar can cost much more than this."""
    size = _MESSAGE_SIZE * sum(len(chat.messages) for chat in _chats(message))
    if isinstance(message, Tokenize):
        request = message.request
        texts = tuple(prompt for prompt in request.prompts if not isinstance(prompt, tuple))
        num_ids = sum(len(prompt) for prompt in request.prompts if isinstance(prompt, tuple))
        size += num_ids // _TOKEN_IDS_PER_BYTE + _ENCODE_CALL_SIZE * (len(texts) + len(request.bad_words))
        if num_ids:
            message = replace(message, request=replace(request, prompts=texts))
    return size + len(codec.encode(message))


def may_drive_a_loop(message: TaskMessage) -> bool:
    """Whether the chat template gets options other than switches and names, such as a count or a list."""
    return not all(
        isinstance(value, bool | None)
        or (isinstance(value, str) and len(value) <= _MAX_PLAIN_OPTION_CHARACTERS)
        for chat in _chats(message)
        for value in chat.template_options.values()
    )


def answer(processor: InputProcessor | None, message: TaskMessage, on_step: OnStep) -> Message:
    try:
        if processor is None:
            raise Unavailable("The model was replaced or deleted while the request waited for a tokenizer.")
        if isinstance(message, TokenizerCall):
            return _answer_call(processor, message, on_step)
        request = request_with_lists(message.request)
        job = processor.process_request(request, message.max_sequence_tokens, on_step)
        return Tokenized(message.attempt, job)
    except TokenlineError as error:
        return _failure(task_id(message), isinstance(message, Tokenize), error)


def _answer_call(processor: InputProcessor, call: TokenizerCall, on_step: OnStep) -> TokenizerResult:
    if isinstance(call.prompt, bytes):
        text = processor.detokenize(unpack_token_ids(call.prompt), on_step)
        return TokenizerResult(call.call_id, text=text)
    prompt = prompt_with_lists(call.prompt)
    tokens = processor.tokenize(prompt, call.add_special_tokens, call.with_spans, on_step)
    return TokenizerResult(call.call_id, token_ids=tokens.ids.tobytes(), spans=tokens.spans.tobytes())


def _failure(task_id: str, is_attempt: bool, error: TokenlineError) -> Message:
    record = error.to_record()
    return Failed(task_id, record) if is_attempt else TokenizerResult(task_id, error=record)


def _chats(message: TaskMessage) -> list[Chat]:
    prompts = message.request.prompts if isinstance(message, Tokenize) else (message.prompt,)
    return [prompt for prompt in prompts if isinstance(prompt, Chat)]
