"""Triton's responses as gRPC gets them, from logs that a test writes."""

import asyncio
import struct
import tracemalloc
from contextlib import aclosing

import pytest

from gateway.api.kserve.inference import InferContext, InferenceService
from gateway.api.kserve.messages import InferRequest
from gateway.api.kserve.packed_outputs import MAX_GRPC_OUTPUT_BYTES
from gateway.api.kserve.sequence_output import SequenceOutput
from gateway.api.kserve.tensors import Tensor
from gateway.auth import Caller, current_caller
from gateway.http.spool import Column, Spool
from tests.gateway.replayed_logs import ReplayedService, accepted, done, finished_log, token
from tokenline.errors import InvalidRequest


def responses(service, model, prompt=(1,), **options):
    """Of a batch with a row for each of the service's logs."""
    current_caller.set(Caller())
    inference = InferenceService(service)
    num_rows = len(service.requests)
    inputs = [Tensor("input_ids", "INT32", (num_rows, len(prompt)), list(prompt) * num_rows)]
    inputs += [Tensor(name, "INT32", (1,), [value]) for name, value in options.items()]
    return inference.stream_infer(InferRequest(inference.models.find(model), "", inputs), InferContext(None))


def output_ids(response):
    raw = response.outputs[0].raw()
    return list(struct.unpack(f"<{len(raw) // 4}i", raw))


def test_adding_a_token_copies_none_of_the_earlier_ones():
    column = Column(Spool())
    sequence = SequenceOutput()
    for token_id in range(10_000):
        sequence = sequence.with_token(token_id, "é", -token_id / 3, column)
    tracemalloc.start()
    beams = [sequence.with_token(token_id, "!", 0.0, column) for token_id in (1, 2)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5000
    for last_id, beam in enumerate(beams, 1):
        assert [each for piece in beam.token_id_pieces() for each in piece] == [*range(10_000), last_id]
        assert [each for piece in beam.logprob_pieces() for each in piece][9_000] == -3000
        assert "".join(beam.text_pieces()) == "é" * 10_000 + "!"


def test_rows_of_different_lengths_are_padded():
    service = ReplayedService(finished_log(300, token_id=8), finished_log(2, token_id=9))

    async def run():
        return [response async for response in responses(service, "tensorrt_llm", prompt=range(3000))]

    (response,) = asyncio.run(run())
    assert response.outputs[0].shape == (2, 1, 3300)
    assert output_ids(response) == [*range(3000), *[8] * 300, *range(3000), 9, 9, *[-1] * 298]


def test_a_row_that_runs_ahead_of_a_cumulative_stream_waits_in_its_log():
    slow_log = [accepted()]
    service = ReplayedService(finished_log(400, token_id=8), slow_log, events_per_page=16)

    async def run():
        async def collect():
            return [output_ids(response) async for response in responses(service, "fastertransformer")]

        collecting = asyncio.ensure_future(collect())
        for _ in range(500):
            await asyncio.sleep(0)
        assert 0 < service.num_events_read < 100
        slow_log.extend([token(token_id=9), token(token_id=9, finish_reason="length"), done()])
        return await collecting

    steps = asyncio.run(run())
    assert len(steps) == 400
    assert steps[:3] == [[1, 8, 1, 9], [1, 8, 8, 1, 9, 9], [1, 8, 8, 8, 1, 9, 9, 0]]


def test_a_response_too_large_for_grpc_is_refused_before_it_is_made():
    service = ReplayedService(*[finished_log(1, choices=128)] * 4)

    async def run():
        async with aclosing(responses(service, "tensorrt_llm", range(20_000), n=128, top_k=2)) as stream:
            await anext(stream)

    with pytest.raises(InvalidRequest, match=f"`output_ids`.*{MAX_GRPC_OUTPUT_BYTES}"):
        asyncio.run(run())
    assert service.num_subscriptions == 0
