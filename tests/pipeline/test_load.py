import asyncio
import json
import resource
import signal
import time

import aiohttp
import psutil
import pytest

from tests.support.processes import Server
from tests.support.waiting import wait_until


@pytest.fixture
def patient(tiny_model, tmp_path):
    """It leaves a stopped stage alone, however long the streams take to open."""
    with Server(tmp_path, model=tiny_model, stall_timeout=600) as running:
        yield running


def test_1500_streams_complete_through_a_stopped_detokenizer(patient):
    server = patient
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    detokenizer, opened = server.pid("detokenizer"), []

    def body(seed):
        return {"prompt": "Hi", "seed": seed % 7, "max_tokens": 6, "ignore_eos": True}

    async def stream(session, seed):
        async with session.post(
            f"{server.url}/v1/completions", json=body(seed) | {"stream": True}
        ) as response:
            opened.append(seed)
            *lines, done = [line[6:] async for line in response.content if line.startswith(b"data: ")]
        assert done == b"[DONE]\n"
        return "".join(json.loads(line)["choices"][0]["text"] for line in lines)

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            server.signal(detokenizer, signal.SIGSTOP)
            stopped_at = time.monotonic()
            texts = asyncio.gather(*(stream(session, seed) for seed in range(1500)))
            await asyncio.to_thread(
                wait_until, lambda: len(opened) == 1500 and time.monotonic() > stopped_at + 3
            )
            connections = server.redis.info("clients")["connected_clients"]
            server.signal(detokenizer, signal.SIGCONT)
            return await texts, connections

    expected = [server.client.generate(**body(seed))["choices"][0]["text"] for seed in range(7)]
    texts, connections = asyncio.run(run())
    assert texts == [expected[seed % 7] for seed in range(1500)]
    assert connections < 16
    wait_until(lambda: psutil.Process(server.pid("gateway")).num_fds() < 100)
    server.wait_until_idle()


def test_health_answers_during_a_long_prefill(server):
    request_id = server.client.submit(prompt=[7] * 32_000, max_tokens=1, background=True)
    wait_until(lambda: server.stages("worker")[0]["running"])
    assert server.http.get("/health").status_code == 200
    assert server.client.cancel(request_id)["choices"][0]["token_ids"] == []
    server.wait_until_idle()


def test_a_huge_message_is_refused_beside_a_stream(server, streams):
    streams.begin(server.url)
    huge = {"messages": [{"role": "user", "content": "word " * 1_500_000}]}
    assert (
        server.http.post("/v1/chat/completions", json=huge).json()["error"]["code"]
        == "context_length_exceeded"
    )
    streams.assert_unchanged()
