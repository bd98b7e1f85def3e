"""However long a reply is, it holds the event loop briefly, takes little memory, and takes linear time."""

import asyncio
import json
import sys
import tempfile
import tracemalloc
from dataclasses import dataclass

import psutil
import pytest

from gateway.http import spool, writing
from tests.gateway.replayed_logs import ReplayedService, accepted, done, encode, finished_log, token
from tokenline.schemas.reading import MAX_BODY_BYTES

CHAT = {"messages": [{"role": "user", "content": "a"}]}
TGI_DETAILS = {"details": True, "top_n_tokens": 2, "do_sample": True}
TEXT_INPUT = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}
INPUT_IDS = {"name": "input_ids", "datatype": "INT32", "shape": [1, 1], "data": [1]}


def tool_call_log(length):
    first = token(text="", tool_calls=[{"index": 0, "arguments": "", "id": "a", "name": "f"}])
    later = token(text="", tool_calls=[{"index": 0, "arguments": " wörd"}])
    return [accepted(), first, *[later] * length, done()]


def many_calls_log(length):
    calls = [{"index": index, "arguments": "{}", "id": "a", "name": "f"} for index in range(length // 4)]
    return [accepted(), *[token(text="", tool_calls=[call]) for call in calls], done()]


def beams_log(length):
    beams = [{"parent": 0, "token_id": index, "score": -1.0, "text": " wörd"} for index in range(2)]
    first, *final_tokens, last = finished_log(length // 2, choices=2)
    return [first, *[encode({"type": "beams", "prompt": 0, "beams": beams})] * length, *final_tokens, last]


def with_logprobs(choices):
    return lambda length: finished_log(length // choices, choices, top_logprobs=2)


# A route, its body, and what makes a log of about some length.
REPLIES = {
    "chat": ("POST /v1/chat/completions", CHAT, with_logprobs(4)),
    "chat-call": ("POST /v1/chat/completions", CHAT, tool_call_log),
    "chat-stream": ("POST /v1/chat/completions", CHAT | {"stream": True}, with_logprobs(4)),
    "completion": ("POST /v1/completions", {"prompt": "a"}, with_logprobs(4)),
    "native": ("GET /v1/requests/r0", None, with_logprobs(4)),
    "native-cancel": ("POST /v1/requests/r0/cancel", None, many_calls_log),
    "native-stream": ("GET /v1/requests/r0/events", None, finished_log),
    "response": ("POST /v1/responses", {"input": "a"}, finished_log),
    "response-calls": ("POST /v1/responses", {"input": "a"}, many_calls_log),
    "response-background": ("POST /v1/responses", {"input": "a", "background": True}, tool_call_log),
    "response-stream": ("POST /v1/responses", {"input": "a", "stream": True}, finished_log),
    "tgi": ("POST /", {"inputs": "a", "parameters": TGI_DETAILS | {"best_of": 4}}, with_logprobs(4)),
    "tgi-stream": ("POST /generate_stream", {"inputs": "a", "parameters": TGI_DETAILS}, with_logprobs(1)),
    "triton": ("POST /v2/models/ensemble/infer", {"inputs": [TEXT_INPUT]}, finished_log),
    "triton-binary": (
        "POST /v2/models/tensorrt_llm/infer",
        {"inputs": [INPUT_IDS], "parameters": {"binary_data_output": True}},
        finished_log,
    ),
    "triton-beams": (
        "POST /v2/models/tensorrt_llm/generate",
        {"input_ids": [1], "beam_width": 2, "return_log_probs": True},
        beams_log,
    ),
    "triton-stream": (
        "POST /v2/models/ensemble/generate_stream",
        {"text_input": "a", "stream": True},
        finished_log,
    ),
}
every_reply = pytest.mark.parametrize(("route", "body", "make_log"), REPLIES.values(), ids=REPLIES)


@dataclass
class Work:
    """In lines of Python."""

    total: int = 0
    # In one iteration of the event loop.
    longest: int = 0


def count_work(make_coroutine):
    work = Work()

    def trace(*_):
        work.total += 1
        return trace

    async def run():
        task = asyncio.ensure_future(make_coroutine())
        sys.settrace(trace)
        try:
            while not task.done():
                before = work.total
                await asyncio.sleep(0)
                work.longest = max(work.longest, work.total - before)
        finally:
            sys.settrace(None)
        await task

    asyncio.run(run())
    return work


def peak_memory(coroutine):
    tracemalloc.start()
    try:
        result = asyncio.run(coroutine)
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def warm_service(route, body, log):
    """A route's first call does some work once."""
    service = ReplayedService([accepted(), done(state="cancelled")])
    asyncio.run(service.call(route, body))
    service.requests["r0"].events = log
    service.num_events_read = 0
    return service


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(writing, "_MAX_SHORT_BODY_BYTES", 1000)


@every_reply
def test_a_reply_is_made_in_short_stretches_with_linear_work(route, body, make_log):
    def work(length):
        service = warm_service(route, body, make_log(length))
        return count_work(lambda: service.call(route, body))

    short, long = work(120), work(1200)
    assert long.total < 11 * short.total
    assert long.longest < 30_000 < long.total


@every_reply
def test_a_long_reply_takes_little_memory(route, body, make_log, little_memory):
    service = warm_service(route, body, make_log(6000))
    reply, peak = peak_memory(service.call(route, body, keep=False))
    assert reply.status == 200
    # A few copies of the chunk that is being sent.
    assert peak < 600_000


@every_reply
def test_a_reply_that_spills_to_disk_is_the_same(route, body, make_log, request, monkeypatch):
    def reply():
        made = asyncio.run(ReplayedService(make_log(300)).call(route, body))
        assert made.size == int(made.headers.get("content-length", made.size))
        return made.status, list(made.headers), made.content

    monkeypatch.setattr("time.time", lambda: 1.0)
    in_memory = reply()
    request.getfixturevalue("little_memory")
    assert reply() == in_memory


def test_interleaved_choices_are_given_one_after_another(little_memory):
    texts = [[f" é{choice}.{position}" for position in range(40)] for choice in range(64)]
    log = [
        token(choice, text=texts[choice][position], top_logprobs=1)
        for position in range(40)
        for choice in range(64)
    ]
    service = ReplayedService([accepted(64), *log, done()])
    reply = asyncio.run(service.call("POST /v1/completions", {"prompt": "a"})).json()
    for pieces, choice in zip(texts, reply["choices"], strict=True):
        assert (choice["text"], choice["logprobs"]["tokens"]) == ("".join(pieces), pieces)
        assert choice["logprobs"]["text_offset"] == [len("".join(pieces[:index])) for index in range(40)]
    assert reply["usage"]["completion_tokens"] == 64 * 40


def test_many_readers_of_one_log_take_turns():
    route = "GET /v1/requests/r0"
    service = warm_service(route, None, finished_log(1500))
    alone = count_work(lambda: service.call(route))
    together = count_work(lambda: asyncio.gather(*[service.call(route) for _ in range(16)]))
    # Each reader does a little without waiting, but only one at a time does a full slice.
    assert together.longest < 8 * alone.longest


@pytest.mark.parametrize("name", ["chat", "chat-stream"])
def test_a_client_that_stops_reading_is_sent_no_more_and_leaves_nothing_behind(name, little_memory):
    route, body, _ = REPLIES[name]
    service = ReplayedService(finished_log(1000, top_logprobs=20))

    async def run():
        hang_up = asyncio.Event()

        async def stop_reading(_):
            hang_up.set()
            await asyncio.Event().wait()

        return await service.call(route, body, on_chunk=stop_reading, hang_up=hang_up)

    num_files = psutil.Process().num_fds()
    assert 0 < asyncio.run(run()).size < 200_000
    assert (service.num_subscriptions, psutil.Process().num_fds()) == (0, num_files)


def test_with_no_temporary_directory_a_long_reply_is_refused_by_name(little_memory, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    service = ReplayedService(finished_log(2), finished_log(1000), finished_log(1000))

    async def run():
        streamed = {"input": "a", "stream": True}
        return [
            await service.call("POST /v1/responses", body) for body in ({"input": "a"},) * 2 + (streamed,)
        ]

    short, long, stream = asyncio.run(run())
    assert (short.status, long.status, long.headers["x-request-id"]) == (200, 429, "r1")
    assert "TMPDIR" in long.json()["error"]["message"]
    assert json.loads(stream.frames()[-1])["code"] == "overloaded"


def test_a_prompt_that_a_reply_repeats_is_held_once():
    prompt = "a" * 500_000
    parameters = TGI_DETAILS | {"best_of": 128, "return_full_text": True}
    for route, body in [
        ("POST /generate", {"inputs": prompt, "parameters": parameters}),
        ("POST /v2/models/ensemble/generate", {"text_input": prompt[:100_000], "n": 128, "top_k": 2}),
    ]:
        service = warm_service(route, body, finished_log(1, 128, top_logprobs=2))
        reply, peak = peak_memory(service.call(route, body, keep=False))
        assert reply.status == 200
        assert peak < reply.size / 5


def test_a_snapshot_of_a_growing_log_ends_where_its_state_was_read():
    service = ReplayedService([accepted(), *[token()] * 25], events_per_page=10)
    stored = service.requests["r0"]
    stored.state = "running"

    async def run():
        reading = asyncio.ensure_future(service.call("GET /v1/requests/r0"))
        while not reading.done():
            if service.num_events_read:
                stored.events += [token()] * 20
                stored.state = "paused"
            await asyncio.sleep(0)
        return reading.result().json()

    snapshot = asyncio.run(run())
    assert (snapshot["state"], snapshot["usage"]["completion_tokens"]) == ("running", 25)


def test_a_client_that_leaves_stops_its_snapshot():
    service = ReplayedService(finished_log(100_000))

    async def run():
        hang_up = asyncio.Event()
        hang_up.set()
        await service.call("GET /v1/requests/r0", hang_up=hang_up)

    asyncio.run(run())
    assert service.num_events_read < 2000


@pytest.mark.parametrize("name", [name for name in REPLIES if "stream" in name and "native" not in name])
def test_a_resumed_stream_is_the_rest_of_the_whole_one(name, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.0)
    route, body, make_log = REPLIES[name]
    service = ReplayedService(make_log(200), events_per_page=16)
    whole = asyncio.run(service.call(route, body)).content
    rest = asyncio.run(service.call(route, body, {"last-event-id": "r0:150"})).content
    assert rest == whole[whole.index(b"id: r0:151\n") :]


@pytest.mark.parametrize(
    ("route", "body", "reads_everything"),
    [
        ("POST /v1/chat/completions", CHAT | {"logprobs": True}, False),
        ("POST /v1/completions", {"prompt": "a"}, False),
        ("POST /v1/completions", {"prompt": "a", "logprobs": 0}, True),
    ],
)
def test_a_resume_reads_earlier_tokens_only_for_text_offsets(route, body, reads_everything):
    service = ReplayedService(finished_log(3000, top_logprobs=0 if "logprobs" in body else None))
    reply = asyncio.run(service.call(route, body | {"stream": True}, {"last-event-id": "r0:3000"}))
    last_token, _ = reply.frames()
    assert json.loads(last_token)["created"] == 1
    assert (service.num_events_read > 3000, service.num_subscriptions) == (reads_everything, 0)
    if reads_everything:
        assert json.loads(last_token)["choices"][0]["logprobs"]["text_offset"] == [2999 * len(" wörd")]


@pytest.mark.parametrize(
    ("route", "headers", "num_passes"),
    [
        ("DELETE /v1/responses/resp_r0", None, 0),
        ("POST /v1/responses/resp_r0/cancel", None, 1),
        ("GET /v1/responses/resp_r0?stream=true", None, 1),
        ("POST /v1/responses", {"idempotency-key": "a"}, 1),
    ],
)
def test_a_responses_log_is_read_only_for_its_output(route, headers, num_passes):
    service = warm_service("POST /v1/responses", {"input": "a"}, finished_log(1000))
    assert asyncio.run(service.call(route, {"input": "a"}, headers)).status == 200
    assert service.num_events_read < 1000 * num_passes + 10


@pytest.mark.parametrize("grows_by", ["input", "output"])
def test_a_conversation_cannot_grow_past_the_body_limit(grows_by):
    text = "a" * (MAX_BODY_BYTES // 5 * 2)
    log = finished_log(1, text=text if grows_by == "output" else "b")
    service = ReplayedService(*[log] * 4)

    async def run():
        body = {"input": text if grows_by == "input" else "b"}
        while (reply := await service.call("POST /v1/responses", body)).status == 200:
            assert len(service.submissions) < 4
            body["previous_response_id"] = reply.json()["id"]
        return reply

    refusal = asyncio.run(run())
    assert (refusal.status, refusal.json()["error"]["param"]) == (413, "previous_response_id")
    assert str(MAX_BODY_BYTES) in refusal.json()["error"]["message"]
    assert len(service.submissions) == {"input": 2, "output": 3}[grows_by]


def test_one_token_can_end_a_call_and_begin_a_message():
    log = tool_call_log(1)
    log.insert(-1, token(text="Hi", tool_calls=[{"index": 0, "arguments": "}"}]))
    reply = asyncio.run(ReplayedService(log).call("POST /v1/responses", {"input": "a"}))
    call, message = reply.json()["output"]
    assert (call["arguments"], message["content"][0]["text"]) == (" wörd}", "Hi")
