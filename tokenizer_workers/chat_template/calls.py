"""Reshapes a conversation's earlier tool calls and their results. Messages are copied, never changed."""

import hashlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from tokenizer_workers.chat_template.traits import Message

_SHORT_ID_LENGTH = 9

Call = dict[str, Any]


def parse_arguments(arguments: Any) -> Any:
    """The API carries arguments as a string, and most templates expect the object."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            return from_json(arguments)
    return arguments


def as_string(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def map_arguments(messages: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def converted(call: Call) -> Call:
        function = call["function"]
        return call | {"function": function | {"arguments": convert(function["arguments"])}}

    return [
        message | {"tool_calls": list(map(converted, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def with_result_names(messages: list[Message]) -> list[Message]:
    """Each result gets the name of the function that it answers."""
    named = []
    for message, results in _exchanges(messages):
        named.append(message)
        for result, index in zip(results, _answered_calls(message, results), strict=True):
            name = {} if index is None else {"name": message["tool_calls"][index]["function"]["name"]}
            named.append(result | name | result)
    return named


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Parallel calls become turns of one call, each followed by its result."""
    split = []
    for message, results in _exchanges(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split += [message, *results]
            continue
        results_by_call = defaultdict(list)
        for result, answered in zip(results, _answered_calls(message, results), strict=True):
            results_by_call[answered].append(result)
        for index, call in enumerate(calls):
            turn = message if index == 0 else {"role": message["role"], "content": ""}
            split += [turn | {"tool_calls": [call]}, *results_by_call[index]]
        split += results_by_call[None]
    return split


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """What the assistant said as it made calls becomes a turn of its own."""
    split = []
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            split += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            split.append(message)
    return split


def with_reasoning_in_text(message: Message) -> Message:
    """For a template that takes only one of the two beside a call."""
    if not (message.get("tool_calls") and message["content"] and "reasoning_content" in message):
        return message
    message = dict(message)
    message["content"] = "\n\n".join(filter(None, [message.pop("reasoning_content"), message["content"]]))
    return message


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's ids have nine characters. Others are hashed, so that a growing chat keeps its prefix."""
    ids = _ShortIds(messages)
    shortened = []
    for turn, (message, results) in enumerate(_exchanges(messages)):
        calls = [
            call | {"id": ids.get(call.get("id") or f"call {index} of turn {turn}")}
            for index, call in enumerate(message.get("tool_calls", ()))
        ]
        if message["role"] == "tool":
            message = message | {"tool_call_id": ids.get(message.get("tool_call_id", ""))}
        shortened.append(message | {"tool_calls": calls} if calls else message)
        for result, index in zip(results, _answered_calls(message, results), strict=True):
            given = result.get("tool_call_id", "")
            short = ids.get(given) if index is None or len(given) == _SHORT_ID_LENGTH else calls[index]["id"]
            shortened.append(result | {"tool_call_id": short})
    return shortened


class _ShortIds:
    def __init__(self, messages: list[Message]) -> None:
        given = {call.get("id") for message in messages for call in message.get("tool_calls", ())}
        given.update(message.get("tool_call_id") for message in messages)
        self._short = {id_: id_ for id_ in given if id_ and len(id_) == _SHORT_ID_LENGTH}
        self._taken = set(self._short)

    def get(self, call_id: str) -> str:
        if call_id not in self._short:
            texts = (f"{attempt} {call_id}".encode(errors="replace") for attempt in itertools.count())
            hashes = (hashlib.sha256(text).hexdigest()[:_SHORT_ID_LENGTH] for text in texts)
            self._short[call_id] = next(short for short in hashes if short not in self._taken)
            self._taken.add(self._short[call_id])
        return self._short[call_id]


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results that follow it."""
    starts = [index for index, message in enumerate(messages) if index == 0 or message["role"] != "tool"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        yield messages[start], messages[start + 1 : end]


def _answered_calls(message: Message, results: list[Message]) -> list[int | None]:
    """The index of each result's call: by its id, or failing that, in order."""
    calls = message.get("tool_calls", ())
    by_id: dict[str | None, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        by_id[call.get("id")].append(index)
    candidates = [by_id[result.get("tool_call_id")] for result in results]
    matched = [indices.popleft() if indices else None for indices in candidates]
    unanswered = iter(sorted(set(range(len(calls))).difference(matched)))
    return [next(unanswered, None) if index is None else index for index in matched]
