"""A gRPC inference request is counted before it is parsed."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from tritonclient.grpc.service_pb2 import ModelInferRequest

from gateway.api.kserve.grpc_infer import read_infer_message, to_infer_request
from gateway.api.kserve.grpc_service import GrpcService
from gateway.api.kserve.tensors import Tensor
from tests.gateway.hostile_bodies import MODELS
from tokenline.errors import InvalidRequest
from tokenline.schemas.limits import MAX_REQUESTS_PER_GRPC_STREAM

# Field numbers, of the request and of what is in it.
INPUTS, OUTPUTS, RAW_INPUT_CONTENTS = 5, 6, 7
SHAPE, PARAMETERS, CONTENTS = 3, 4, 5
INT64_CONTENTS, BYTES_CONTENTS = 3, 8


def field(number, payload=b""):
    length, varint = len(payload), b""
    while length > 127:
        varint += bytes([length & 127 | 128])
        length >>= 7
    return bytes([number << 3 | 2]) + varint + bytes([length]) + payload


def read(message):
    return to_infer_request(read_infer_message(message.SerializeToString()), MODELS)


@pytest.mark.parametrize(
    "raw",
    [
        lambda: field(INPUTS) * 4_000_000,
        lambda: field(OUTPUTS) * 4_000_000,
        lambda: field(RAW_INPUT_CONTENTS) * 4_000_000,
        lambda: field(INPUTS, field(PARAMETERS)) * 2_000_000,
        lambda: field(INPUTS, field(SHAPE, bytes(8_000_000))),
        lambda: field(INPUTS, field(CONTENTS, field(BYTES_CONTENTS) * 4_000_000)),
        lambda: field(INPUTS, field(CONTENTS, field(INT64_CONTENTS, bytes(8_000_000)))),
    ],
)
def test_millions_of_fields_or_values_are_refused_unparsed(raw):
    with pytest.raises(InvalidRequest, match="over the limit"):
        read_infer_message(raw())


def test_typed_and_raw_contents_are_read():
    message = ModelInferRequest(model_name="ensemble", id="7", outputs=[{"name": "text_output"}])
    message.inputs.add(name="text_input", datatype="BYTES", shape=[1], contents={"bytes_contents": [b"a"]})
    message.inputs.add(name="top_p", datatype="FP32", shape=[1], contents={"fp32_contents": [0.5]})
    message.inputs.add(name="end_id", datatype="INT32", shape=[2], contents={"int_contents": [-1, 300]})
    message.parameters["priority"].double_param = 1
    expected = [
        Tensor("text_input", "BYTES", (1,), ["a"]),
        Tensor("top_p", "FP32", (1,), [0.5]),
        Tensor("end_id", "INT32", (2,), [-1, 300]),
    ]
    infer = read(message)
    assert (infer.id, infer.inputs, infer.requested_outputs) == ("7", expected, ["text_output"])
    for tensor in message.inputs:
        tensor.ClearField("contents")
    message.raw_input_contents.extend(tensor.raw() for tensor in expected)
    assert read(message).inputs == expected


def test_input_ids_may_have_the_limit_and_no_more():
    message = ModelInferRequest(model_name="tensorrt_llm")
    contents = {"int_contents": [300] * 2**21}
    tensor = message.inputs.add(name="input_ids", datatype="INT32", shape=[256, 8192], contents=contents)
    assert len(read(message).inputs[0].values) == 2**21
    tensor.contents.int_contents.append(1)
    with pytest.raises(InvalidRequest, match="`input_ids` is over the limit of 2097152"):
        read(message)


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"inputs": [{}] * 257}, "`inputs`.* 256"),
        ({"outputs": [{}] * 257}, "`outputs`.* 256"),
        ({"inputs": [{"name": "a" * 1025}]}, "`inputs`.* 1024"),
        ({"id": "a" * 1025}, "`id`.* 1024"),
    ],
)
def test_a_refusal_names_the_field_and_the_limit(fields, refusal):
    with pytest.raises(InvalidRequest, match=refusal):
        read(ModelInferRequest(model_name="ensemble", **fields))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(some.binary(max_size=30))
def test_any_bytes_make_a_message_or_a_refusal(junk):
    for raw in (junk, field(INPUTS, junk), field(INPUTS, field(CONTENTS, junk))):
        with suppress(InvalidRequest):
            read_infer_message(raw)


def test_a_stream_is_read_no_further_while_it_has_the_most_requests_in_progress():
    in_progress, most_in_progress, num_answered = 0, 0, 0

    async def stream_infer(request, context):
        nonlocal in_progress, most_in_progress, num_answered
        in_progress += 1
        most_in_progress = max(most_in_progress, in_progress)
        if in_progress == MAX_REQUESTS_PER_GRPC_STREAM:
            # After every request that has been read by now has begun.
            asyncio.get_running_loop().call_soon(is_full.set)
        await is_full.wait()
        in_progress -= 1
        num_answered += 1
        return
        yield

    async def requests():
        for _ in range(2 * MAX_REQUESTS_PER_GRPC_STREAM):
            yield ModelInferRequest(model_name="ensemble").SerializeToString()

    is_full = asyncio.Event()
    inference = SimpleNamespace(models=MODELS, stream_infer=stream_infer)
    handler = GrpcService(inference, Mock()).handlers()["ModelStreamInfer"]
    asyncio.run(handler.stream_stream(requests(), Mock(invocation_metadata=list)))
    assert most_in_progress == MAX_REQUESTS_PER_GRPC_STREAM
    assert num_answered == 2 * MAX_REQUESTS_PER_GRPC_STREAM
