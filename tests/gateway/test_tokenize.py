"""Large calls to /tokenize and /detokenize, and the bounds on many of them."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest
from tokenizers import Tokenizer

from gateway.http.piecewise_json import piecewise_json_response
from gateway.tokenizer_call_queue import MAX_BYTES, MAX_BYTES_PER_KEY, TokenizerCallQueue
from tests.support.processes import ToyServer, is_gone
from tests.support.waiting import wait_until
from tokenline.errors import Overloaded
from tokenline.schemas.limits import MAX_PROMPT_TOKENS

TEXT = 'the "cat" é😀\n<|end|>'


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


@pytest.fixture(scope="module")
def tokenizer(hashed_model):
    return Tokenizer.from_file(str(hashed_model / "tokenizer.json"))


@pytest.mark.parametrize("repeats", [0, 1, 15_000])
def test_replies_are_the_same_bytes_at_any_size(toy_server, tokenizer, repeats):
    text = TEXT * repeats
    ids = tokenizer.encode(text).ids
    reply = toy_server.http.post("/tokenize", json={"prompt": text})
    expected = {"count": len(ids), "max_model_len": reply.json()["max_model_len"], "tokens": ids}
    assert [reply.content] == [compact(expected)]
    assert [toy_server.http.post("/detokenize", json={"tokens": ids}).content] == [compact({"prompt": text})]


@pytest.mark.parametrize(("repeats", "truncate"), [(1, None), (1, 1000), (1000, None), (1000, 5000)])
def test_tgis_reply_is_the_same_bytes_at_any_size(toy_server, tokenizer, repeats, truncate):
    text = TEXT * repeats
    encoding = tokenizer.encode(text)
    expected = [
        {
            "id": token,
            "text": text[start:stop],
            "start": len(text[:start].encode()),
            "stop": len(text[:stop].encode()),
        }
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]
    reply = toy_server.http.post("/tokenize", json={"inputs": text, "parameters": {"truncate": truncate}})
    assert [reply.content] == [compact(expected[-(truncate or 0) :])]


def test_too_many_ids_are_refused_by_the_gateway(app):
    error = app.post("/detokenize", content=compact({"tokens": [1] * (MAX_PROMPT_TOKENS + 1)})).json()[
        "error"
    ]
    assert error["param"] == "tokens" and str(MAX_PROMPT_TOKENS) in error["message"]


def test_a_large_reply_yields_between_pieces_and_is_counted_until_sent():
    queue = TokenizerCallQueue(1)
    log = []

    def parts():
        for index in range(6):
            log.append("piece")
            yield [index]

    async def send(message):
        with pytest.raises(Overloaded):
            await queue.turn("a", 1).__aenter__()

    async def main():
        response = piecewise_json_response("[", parts(), "]", queue.holding("a", MAX_BYTES_PER_KEY))
        # The first two are made to learn whether there is more than one.
        log.clear()
        sending = asyncio.create_task(response({"type": "http", "asgi": {"spec_version": "2.4"}}, None, send))
        while not sending.done():
            log.append("turn")
            await asyncio.sleep(0)
        await sending
        async with queue.turn("a", MAX_BYTES_PER_KEY):
            pass

    asyncio.run(main())
    assert log.count("piece") == 4 and "piece piece" not in " ".join(log)


def test_calls_are_bounded_for_each_key_and_in_all():
    async def main():
        queue = TokenizerCallQueue(8)
        async with AsyncExitStack() as calls:
            await calls.enter_async_context(queue.turn("0", MAX_BYTES_PER_KEY))
            with pytest.raises(Overloaded, match="API key"):
                await calls.enter_async_context(queue.turn("0", 1))
            for tenant in range(1, MAX_BYTES // MAX_BYTES_PER_KEY):
                await calls.enter_async_context(queue.turn(str(tenant), MAX_BYTES_PER_KEY))
            with pytest.raises(Overloaded, match="gateway"):
                await calls.enter_async_context(queue.turn("another", 1))
        async with queue.turn("0", MAX_BYTES_PER_KEY):
            pass

    asyncio.run(main())


@pytest.mark.slow
def test_others_are_served_while_eight_megabytes_are_tokenized(tmp_path):
    """The large call is frozen for longer than both the watchdog and the gateway would wait in silence."""
    with ToyServer(tmp_path, stall_timeout=4) as server, ThreadPoolExecutor() as pool:
        stage = server.child(server.pid("tokenizer"))
        large = pool.submit(server.http.post, "/tokenize", json={"prompt": "<|end|>" * 1_190_000})
        wait_until(stage.children)
        (task,) = stage.children()
        task.suspend()
        frozen_until = time.monotonic() + 6

        def served_for_long_enough():
            assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).is_success
            assert server.http.post("/tokenize", json={"prompt": "a"}).json()["count"] == 1
            return time.monotonic() > frozen_until

        wait_until(served_for_long_enough)
        assert not large.done()
        task.resume()
        assert large.result().json()["count"] == 1_190_000
        assert server.pid("tokenizer") == stage.pid and not stage.children()


@pytest.mark.slow
def test_a_task_dies_with_its_stage_and_its_request_goes_on(tmp_path):
    with ToyServer(tmp_path) as server, ThreadPoolExecutor() as pool:
        stage = server.child(server.pid("tokenizer"))
        body = {"prompt": ["the cat " * 5000] * 50, "truncate_prompt_tokens": 900, "max_tokens": 1}
        reply = pool.submit(server.http.post, "/v1/completions", json=body)
        wait_until(stage.children)
        (task,) = stage.children()
        task.suspend()
        stage.kill()
        wait_until(lambda: is_gone(task))
        assert reply.result().is_success
