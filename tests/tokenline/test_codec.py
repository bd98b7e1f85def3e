import pickle
import random
from contextlib import suppress
from dataclasses import replace

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Chat, Job, Request, SamplingParams

SAMPLING = SamplingParams(seed=2**64 - 1, temperature=0.1, logit_bias=((3, -1.5),), stop=("é",))
REQUEST = Request(("text", (1, 2), Chat(({"role": "user", "content": "a"},))), SAMPLING)
STEP = wire.StepOutput(
    attempts=("a",),
    seq_groups=(0,),
    positions=(1,),
    token_ids=(2,),
    logprobs=(-0.1,),
    top_logprobs=(((2, -0.1),),),
    finish_reasons=(None,),
    ranks=(3,),
    cached_tokens={"a": 16},
)
MESSAGES = [
    wire.Heartbeat(wire.StageStatus("tokenizer", 1, "host"), ("a",), 3),
    wire.Tokenize("a", REQUEST, 10),
    wire.Assignment(
        attempt="a",
        request_id="id",
        job=Job(((1,),), (4,), SAMPLING),
        priority=0,
        unfinished={0: b"\5\0\0\0"},
        next_event=4,
        worker="w",
        detokenizer="d",
    ),
    STEP,
    wire.Goodbye(),
]


@pytest.mark.parametrize("message", MESSAGES)
def test_messages_round_trip(message):
    assert codec.decode(codec.encode(message)) == message


def test_stored_requests_round_trip():
    assert codec.from_json(Request, codec.to_json(REQUEST)) == REQUEST


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        pickle.dumps({"a": 1}),
        msgpack.packb([wire.PROTOCOL_VERSION, "Nope", {}]),
        msgpack.packb([wire.PROTOCOL_VERSION, "Abort", {"attempt": 5}]),
        *(codec.encode(replace(STEP, **{column: ()})) for column in vars(STEP) if column != "beams"),
    ],
)
def test_garbage_is_refused(payload):
    with pytest.raises(codec.BadMessage):
        codec.decode(payload)


def test_another_protocol_is_refused_by_name():
    with pytest.raises(codec.ProtocolMismatch, match=rf"protocol 99.* {wire.PROTOCOL_VERSION}"):
        codec.decode(msgpack.packb([99, "Anything", {}]))


def test_damage_gives_a_message_or_bad_message_and_nothing_else():
    rng = random.Random(0)
    survived = 0
    for _ in range(5000):
        payload = bytearray(codec.encode(rng.choice(MESSAGES)))
        for _ in range(rng.randint(1, 3)):
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        with suppress(codec.BadMessage):
            assert isinstance(codec.decode(bytes(payload)), wire.Message)
            survived += 1
    assert 0 < survived < 5000


SCALARS = (
    some.none()
    | some.booleans()
    | some.integers(-(2**63), 2**64 - 1)
    | some.floats()
    | some.text()
    | some.binary()
)
ANYTHING = some.recursive(
    SCALARS, lambda inner: some.lists(inner) | some.dictionaries(SCALARS, inner), max_leaves=8
)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(some.sampled_from(MESSAGES[:-1]), some.integers(0, 99), ANYTHING)
def test_any_value_in_any_field_gives_a_message_or_bad_message(message, index, value):
    version, name, fields = msgpack.unpackb(codec.encode(message), strict_map_key=False)
    fields[list(fields)[index % len(fields)]] = value
    with suppress(codec.BadMessage):
        decoded = codec.decode(msgpack.packb([version, name, fields]))
        assert type(decoded) is type(message) and codec.encode(decoded)
