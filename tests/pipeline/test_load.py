"""Many streams, and very large requests."""

import asyncio
import json
import resource

import aiohttp
import pytest

from tests.support.processes import ToyServer, frozen
from tests.support.waiting import wait_until

NUM_STREAMS = 1500
NUM_SEEDS = 7


def body_of(index):
    return {"prompt": "Hi", "seed": index % NUM_SEEDS, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture
def server_without_watchdogs(tmp_path):
    """It does not replace a frozen stage, however long the streams take to open."""
    with ToyServer(tmp_path, stall_timeout=600) as running:
        yield running


@pytest.mark.slow
def test_1500_streams_complete_through_a_frozen_detokenizer(server_without_watchdogs):
    server = server_without_watchdogs
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    detokenizer = server.child(server.pid("detokenizer"))
    opened = []

    async def read_text(session, index):
        body = body_of(index) | {"stream": True}
        async with session.post(f"{server.url}/v1/completions", json=body) as response:
            opened.append(index)
            *chunks, done = [line[6:] async for line in response.content if line.startswith(b"data: ")]
        assert done == b"[DONE]\n"
        return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)

    def a_full_batch_awaits_the_detokenizer():
        (worker,) = server.stages("worker")
        was_given_a_full_batch = worker["requests"] >= worker["max_batch_size"]
        return was_given_a_full_batch and worker["steps"] and not (worker["running"] or worker["waiting"])

    async def read_all():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            with frozen(detokenizer):
                texts = asyncio.gather(*(read_text(session, index) for index in range(NUM_STREAMS)))
                await asyncio.to_thread(wait_until, lambda: len(opened) == NUM_STREAMS, 180)
                await asyncio.to_thread(wait_until, a_full_batch_awaits_the_detokenizer)
                assert server.redis.info("clients")["connected_clients"] < 16
            return await texts

    texts = asyncio.run(read_all())
    expected = [server.client.generate(**body_of(seed))["choices"][0]["text"] for seed in range(NUM_SEEDS)]
    assert texts == [expected[index % NUM_SEEDS] for index in range(NUM_STREAMS)]
    wait_until(lambda: server.child(server.pid("gateway")).num_fds() < 100)
    server.wait_until_idle()


def test_health_and_cancel_answer_during_a_long_prefill(toy_server):
    toy_server.wait_until_idle()
    with toy_server.steps.held():
        request_id = toy_server.client.submit(prompt=[7] * 32_000, max_tokens=1, background=True)
        toy_server.steps.allow(2)
        wait_until(lambda: toy_server.stages("worker")[0]["running"])
        assert toy_server.http.get("/health").status_code == 200
        assert toy_server.client.cancel(request_id)["choices"][0]["token_ids"] == []
        # With the steps held, only an abort can empty the worker.
        toy_server.wait_until_idle()


def test_a_huge_message_is_refused_beside_streams(toy_server, toy_streams):
    huge = {"messages": [{"role": "user", "content": "word " * 1_500_000}]}
    with toy_streams.midway(toy_server):
        error = toy_server.http.post("/v1/chat/completions", json=huge).json()["error"]
        assert error["code"] == "context_length_exceeded"
    toy_streams.assert_unchanged()
