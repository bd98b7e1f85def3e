"""Whatever huge value a body has, and wherever, reading it takes bounded work and memory."""

import asyncio
import json
import random
import struct
import sys
import tracemalloc
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from pydantic import ValidationError

from gateway.api.kserve.http_infer import parse_infer_body
from gateway.api.kserve.inputs import split_batch
from gateway.api.openai.bodies import CompletionBody
from gateway.api.responses.bodies import ResponseBody
from gateway.api.responses.items import with_items
from gateway.http.digest import digest_in_turns, digest_of
from tests.gateway.hostile_bodies import HUGE_VALUE_NAMES, MODELS, TARGETS, huge_value
from tokenline.errors import InvalidRequest, TokenlineError
from tokenline.schemas.free_form import FreeFormBudget
from tokenline.schemas.json_text import parse_json
from tokenline.schemas.limits import MAX_FIELDS, MAX_JSON_NODES, MAX_JSON_VALUES
from tokenline.schemas.reading import parse_body, read_json

# A Python loop over two million values runs several times as many.
MAX_LINES = 1_500_000
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


@contextmanager
def lines_run():
    """Gives a function that says how many lines of Python have run."""
    lines = 0

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        yield lambda: lines
    finally:
        sys.settrace(None)


@contextmanager
def memory_traced():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def cases_of(target):
    return [(path, name) for path in target.paths() for name in HUGE_VALUE_NAMES]


def assert_cheap(target, path, name):
    body = target.body_with(path, huge_value(name))
    with lines_run() as lines:
        try:
            target.read(body)
        except TokenlineError as error:
            assert len(error.message) + len(error.param or "") < 2500, (path, name)
    assert lines() < MAX_LINES, (path, name)
    if target.body_type:
        # Pydantic builds its errors in Rust, where no line is counted.
        try:
            target.body_type.model_validate(body, context=FreeFormBudget())
        except ValidationError as error:
            assert error.error_count() <= MAX_FIELDS, (path, name)


@pytest.fixture(scope="module", autouse=True)
def forget_huge_values():
    yield
    huge_value.cache_clear()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.route)
def test_some_huge_values_are_cheap(target):
    target.read(target.valid_body)
    for path, name in random.Random(0).sample(cases_of(target), 40):
        assert_cheap(target, path, name)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.route)
def test_every_huge_value_is_cheap_in_every_field(target):
    for path, name in cases_of(target):
        assert_cheap(target, path, name)


@pytest.mark.parametrize(("field", "value"), [("guided_choice", [1] * 30_000), ("stop", [1] * 64)])
def test_validation_stops_at_a_lists_first_error(field, value):
    with pytest.raises(ValidationError) as refusal:
        CompletionBody.model_validate({"prompt": "a", field: value})
    assert refusal.value.error_count() == 1


@pytest.mark.parametrize(
    ("members", "named", "limit"),
    [
        (lambda: b'"guided_choice":[' + b"1," * 4_000_000 + b"1]", "`guided_choice`", MAX_JSON_VALUES),
        (lambda: b'"metadata":[' + b"[]," * 2_700_000 + b"1]", "`metadata`", MAX_JSON_NODES),
        (lambda: b'"stop":[' + '"é\\"",'.encode() * 1_100_000 + b"1]", "`stop`", MAX_JSON_NODES),
        (lambda: b",".join(b'"%x":1' % index for index in range(750_000)), "body", MAX_JSON_NODES),
    ],
)
def test_a_body_that_holds_too_much_is_refused_before_it_is_all_parsed(members, named, limit):
    raw = b'{"prompt":"a",' + members() + b"}"
    with memory_traced():
        with pytest.raises(InvalidRequest) as refusal:
            read_json(raw)
        _, peak = tracemalloc.get_traced_memory()
    assert named in refusal.value.message and str(limit) in refusal.value.message
    assert peak < 30 << 20


@pytest.mark.parametrize("text", ['{"a": [1, {}]}, ', "\\", '\\"', '",[', "é[,"])
def test_what_is_inside_strings_is_not_counted(text):
    content = {"prompt": [text * 400_000, text, "\\"], "stop": [[]] * (MAX_JSON_NODES - 8)}
    assert parse_json(json.dumps(content).encode()) == content
    content["stop"].append([])
    with pytest.raises(InvalidRequest, match=str(MAX_JSON_NODES)):
        parse_json(json.dumps(content).encode())


JSON_VALUES = some.recursive(
    some.none() | some.booleans() | some.integers() | some.floats() | some.text(),
    lambda values: some.lists(values) | some.dictionaries(some.text(), values),
)


@seeded
@given(JSON_VALUES, some.text(min_size=1, max_size=3), some.integers(0, 600))
def test_the_digest_is_the_same_in_turns(value, text, repeats):
    large = ["/route", {"b": value, "a": [*[0.5] * repeats, value, 1], text * 20_000: text * 20_000}]
    assert asyncio.run(digest_in_turns(large)) == digest_of(large)


@pytest.mark.parametrize("value", [[1.5] * 400_000, [[]] * 50_000, "é" * 300_000], ids=len)
def test_other_work_runs_while_a_large_body_is_hashed(value):
    async def turns_during_digest():
        turns = count()
        digest = asyncio.create_task(digest_in_turns(value))
        while not digest.done():
            next(turns)
            await asyncio.sleep(0)
        return next(turns)

    assert asyncio.run(turns_during_digest()) > 5


def test_adding_a_call_does_not_copy_the_calls_before_it():
    history = [{"role": "assistant", "tool_calls": [{}] * 100_000}]
    with memory_traced():
        conversation = with_items(history, [{"type": "function_call"}] * 3)
        held, peak = tracemalloc.get_traced_memory()
    assert len(history[0]["tool_calls"]) == 100_000 == len(conversation[0]["tool_calls"]) - 3
    assert peak - held < 100_000


def test_a_conversation_keeps_only_the_text_of_its_parts():
    parts = [{"type": "text", "text": "a", "junk": [1]}, {"type": "input_text", "text": "b"}]
    assert with_items([], [{"role": "user", "content": parts}]) == [{"role": "user", "content": "a\nb"}]


def test_a_chain_of_responses_cannot_grow_for_ever():
    body = parse_body(ResponseBody, {"input": "a" * (3 << 20)})
    conversation = body.conversation(body.conversation([]))
    body.to_native(conversation)
    with pytest.raises(InvalidRequest, match=r"`input`.* 8388608 characters"):
        body.to_native(body.conversation(conversation))


def split_binary(name, datatype, shape, raw, *other_inputs):
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    tensor["parameters"] = {"binary_data_size": len(raw)}
    json_part = json.dumps({"inputs": [tensor, *other_inputs]}).encode()
    body, binary = parse_infer_body(json_part + raw, str(len(json_part)))
    infer = body.to_infer_request(MODELS.find("tensorrt_llm"), binary)
    return body, binary, infer, split_batch(infer)


@pytest.mark.parametrize("name", ["input_ids", "stop_words"])
@pytest.mark.parametrize(("datatype", "size"), [("BYTES", 4), ("INT8", 1), ("FP16", 2)])
def test_a_binary_tensor_of_millions_of_values_is_refused_undecoded(name, datatype, size):
    raw = bytes(8_000_000)
    with memory_traced(), lines_run() as lines:
        with pytest.raises(InvalidRequest, match=f"`{name}` is over the limit"):
            split_binary(name, datatype, [1, len(raw) // size], raw)
        _, peak = tracemalloc.get_traced_memory()
    assert peak < 30 << 20 and lines() < MAX_LINES


def test_a_running_batch_does_not_hold_its_padding():
    length = {"name": "input_lengths", "datatype": "INT32", "shape": [1, 1], "data": [1]}
    padding = {"name": "pad_id", "datatype": "INT32", "shape": [50_000], "data": [999] * 50_000}
    with memory_traced():
        *_held_by_the_route, rows = split_binary(
            "input_ids", "INT32", [1, 200_000], struct.pack("<i", 999) * 200_000, length, padding
        )
        held, _ = tracemalloc.get_traced_memory()
    assert rows[0].request.prompts == ((999,),) and held < 300_000


@seeded
@given(some.binary(max_size=20), some.sampled_from([b"", b'{"a":[', b'{"a":"']))
def test_any_large_text_is_parsed_or_refused(junk, start):
    with suppress(InvalidRequest):
        read_json(start + junk + b'"",' * 30_000 + junk)
