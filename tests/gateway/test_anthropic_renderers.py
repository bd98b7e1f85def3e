"""Messages and their streams, from logs that are written here."""

import asyncio
import json
import random

import pytest
from pydantic_core import from_json

from gateway.api.anthropic.renderers import MessageRenderer, MessageStreamRenderer
from gateway.http.long_json import JsonTemplate
from gateway.http.spool import MAX_BYTES_IN_MEMORY

VALID = '{"a": [1, -2.5e3, true, {"b": null}, []], "c": "x\\"\\n\\u00e9\\ud83d\\ude00é", "d": {}, "e": 10}'


def log_of(tokens, max_tokens=100, cached=0):
    usage = {"completion_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": cached}}
    return [
        {"type": "accepted", "prompt_tokens": 40, "max_tokens": max_tokens},
        *({"type": "token", "text": ""} | token for token in tokens),
        {"type": "done", "state": "completed", "usage": usage},
    ]


def call_tokens(pieces):
    deltas = [{"id": "call", "name": "f", "arguments": ""}, *({"arguments": piece} for piece in pieces)]
    return [{"tool_calls": [delta]} for delta in deltas]


def whole(log):
    renderer = MessageRenderer("id", "model", max_tokens=100)
    for event in log:
        renderer.apply(event)
    body = from_json(b"".join(JsonTemplate.of(renderer.body()).chunks()))
    assert renderer.spool._bytes_in_memory <= MAX_BYTES_IN_MEMORY
    renderer.spool.close()
    return body


def streamed(log):
    renderer = MessageStreamRenderer("id", "model", max_tokens=100)
    events = [
        json.loads(b"".join(JsonTemplate(frame.data, getattr(frame, "long_values", [])).chunks()))
        for event in log
        for frame in renderer.event_frames(json.dumps(event).encode())
    ]
    assert renderer.spool._bytes_in_memory <= MAX_BYTES_IN_MEMORY
    renderer.spool.close()
    return events


def input_of(pieces):
    """Checks that the message and its stream agree, and that what follows the call is unharmed."""
    log = log_of([*call_tokens(pieces), {"text": "After"}])
    call, after = whole(log)["content"]
    partial_json = "".join(event.get("delta", {}).get("partial_json", "") for event in streamed(log))
    assert from_json(partial_json) == call["input"] and after == {"type": "text", "text": "After"}
    return call["input"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (VALID, json.loads(VALID)),
        ("", {}),
        ("[1]", {}),
        ('"text"', {}),
        ('{"a": 1, "b": 12', {"a": 1}),
        ('{"a": 1, "b": "rm -r /tmp', {"a": 1}),
        ('{"a": 1, "b": [1, 2', {"a": 1}),
        ('{"a": 1,}', {"a": 1}),
        ('{"a": 1, "b": True, "c": 2}', {"a": 1}),
        ('{"a": 01}', {}),
        ('{"a": [1}', {}),
        ('{"a": 1} {"b": 2}', {"a": 1}),
        ('{"a": "two\nlines \\d \\ud83d!"}', {"a": "two\nlines \\d \\ud83d!"}),
        ('{"a": 1, "b": ' + "[" * 300 + "]" * 300 + "}", {"a": 1}),
        ('{"a": ' + "1" * 5000 + "}", {}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_input_is_an_object_of_the_whole_members(arguments, expected):
    assert input_of([arguments]) == input_of(arguments) == expected


def test_input_never_depends_on_where_tokens_are_cut():
    rng = random.Random(0)
    for _ in range(300):
        characters = list(VALID[: rng.randint(len(VALID) // 2, len(VALID))])
        for _ in range(rng.randrange(3)):
            characters[rng.randrange(len(characters))] = rng.choice('{}[]",:\\u0e-\n ')
        text = "".join(characters)
        cuts = sorted(rng.sample(range(len(text)), 12))
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert input_of(pieces) == input_of([text]), text


def test_a_call_cut_anywhere_has_only_members_that_the_model_wrote():
    members = list(json.loads(VALID).items())
    for size in range(len(VALID)):
        kept = list(input_of([VALID[:size]]).items())
        assert kept == members[: len(kept)]


def test_long_blocks_go_through_the_spool():
    piece = "x" * 100_000

    async def render():
        assert input_of(['{"a": "', *[piece] * 15, '", "b": "', piece]) == {"a": piece * 15}
        assert whole(log_of([{"text": piece}] * 15))["content"] == [{"type": "text", "text": piece * 15}]

    asyncio.run(render())


def test_cached_tokens_are_not_counted_twice():
    log = log_of([{"text": "a", "finish_reason": "stop", "stop_reason": 7}], cached=32)
    for usage in (whole(log)["usage"], streamed(log)[-2]["usage"]):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (8, 32, 1)


def test_a_reply_that_fills_the_context_says_so():
    log = log_of([{"text": "a", "finish_reason": "length"}], max_tokens=1)
    assert whole(log)["stop_reason"] == "model_context_window_exceeded"
