"""gpt-oss writes messages, and each one's header says whether it is reasoning, content or a call:

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}
"""

import re

from detokenizer.parsers.call_finder import CallFinder
from detokenizer.parsers.calls import CallWriter, ToolParser
from detokenizer.parsers.json_calls import read_json_arguments, read_json_calls
from detokenizer.parsers.reader import Reader, Reading
from detokenizer.parsers.reasoning import ReasoningParser
from tokenline.protocol.reply_formats import OutputParserConfig

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_TERMINATORS = ("<|end|>", "<|call|>", "<|return|>")
_MARKERS = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_TERMINATORS)
_BODY_ENDS = (*_TERMINATORS, _START)
# A thought may mention a marker, and may also run into the next header without being ended.
_THOUGHT_ENDS = ("<|end|>", f"{_START}assistant", f"{_CHANNEL}commentary to=", f"{_CHANNEL}final{_MESSAGE}")
_HEADER_TEXT = re.compile(r"[^<]*")
_MAX_HEADER_LENGTH = 512
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)([\w.-]+)")
# What is left of a header that has no <|message|> is the message.
_HEADER_WORDS = re.compile(r"<\|start\|>\w*|<\|channel\|>\w* ?|<\|constrain\|>")


def read_messages(
    reader: Reader, finder: CallFinder, config: OutputParserConfig, space: str
) -> Reading[None]:
    is_thought = config.starts_in_reasoning and config.reasoning_format == "harmony"
    while True:
        recipient = None
        if not is_thought:
            space += yield from reader.take_space()
            if (yield from reader.peek(_START, _CHANNEL, _MESSAGE, "to=functions.")):
                header = yield from _read_header(reader)
                has_body = yield from reader.skip(_MESSAGE)
                if not has_body and (yield from reader.at_end()) and reader.is_cut_here:
                    return
                space = "" if has_body else _HEADER_WORDS.sub("", header)
                recipient = _RECIPIENT.search(header) if has_body else None
                is_thought = bool(has_body) and _CHANNEL_NAME.findall(header)[-1:] == ["analysis"]

        if recipient:
            yield from _read_call(reader, finder, config, recipient[1])
        elif is_thought:
            yield from reader.before(_THOUGHT_ENDS, finder.read_thought())
        elif config.has_constrained_answer or config.tool_format == "json":
            # A grammar shapes the rest, so a marker within it is only text.
            yield from finder.read_answer(space)
        else:
            yield from reader.before(_BODY_ENDS, finder.read_answer(space))
        yield from reader.skip(*_TERMINATORS)
        yield from reader.take_space()
        if (yield from reader.at_end()):
            return
        is_thought, space = False, ""


def _read_header(reader: Reader) -> Reading[str]:
    header = ""
    while len(header) < _MAX_HEADER_LENGTH:
        marker = yield from reader.skip(_START, _CHANNEL, _CONSTRAIN)
        part = marker or (yield from reader.take_run(_HEADER_TEXT, _MAX_HEADER_LENGTH))
        if not part:
            break
        header += part
    return header


def _read_call(
    reader: Reader, finder: CallFinder, config: OutputParserConfig, recipient: str
) -> Reading[None]:
    name = recipient.removeprefix("functions.")

    def read_arguments(reader: Reader, call: CallWriter) -> Reading[None]:
        call.set_name(name)
        yield from read_json_arguments(reader, call)

    if name == recipient and name not in config.tool_names:
        # For a tool that the model was trained with, such as its browser, and that no client has offered.
        yield from reader.copy_until(_BODY_ENDS, lambda _: None)
    elif config.tool_format and (yield from finder.read_calls(read_arguments, is_marked=True)):
        yield from reader.take_space()
    else:
        yield from reader.before(_BODY_ENDS, finder.read_answer())


# `read_messages` does the work of both. No text within a message begins a call.
REASONING = ReasoningParser(inner_markers=_MARKERS)
TOOLS = ToolParser(read_json_calls, inner_markers=_MARKERS)
