import asyncio
import json
import multiprocessing
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.checkpoints import BROKEN_TOKEN
from tests.support.processes import free_port
from tests.support.request_records import active_request, state_of
from tests.support.streams import frames, together
from tests.support.waiting import wait_until
from tokenline import AsyncClient, Client, errors

SHORT = {"prompt": "Hi", "max_tokens": 6, "seed": 3, "ignore_eos": True}
FOUR_CHOICES = {"prompt": "Hi", "n": 4, "max_tokens": 20, "seed": 5, "ignore_eos": True}


def events(server, request_id, **options):
    with server.http.stream("GET", f"/v1/requests/{request_id}/events", **options) as response:
        return response.status_code, list(frames(response)) if response.status_code == 200 else None


def test_submit_follow_read_and_delete(server):
    response = server.http.post("/v1/requests", json=SHORT)
    request_id = response.json()["id"]
    assert (response.status_code, response.headers["x-request-id"]) == (202, request_id)

    _, log = events(server, request_id)
    assert [event_id for event_id, _ in log] == [f"{request_id}:{number}" for number in range(1, 9)]
    assert [json.loads(data)["type"] for _, data in log] == ["accepted", *["token"] * 6, "done"]
    assert events(server, request_id, params={"after": 3}) == (200, log[3:])
    resumed = events(server, request_id, params={"after": 1}, headers={"last-event-id": log[4][0]})
    assert resumed == (200, log[5:])
    assert events(server, request_id, params={"after": 8})[0] == 204
    assert events(server, request_id, params={"after": 99}) == (200, log[-1:])
    assert events(server, request_id, params={"after": "x"})[0] == 400

    result = server.client.get(request_id)
    assert result["choices"][0]["text"] == "".join(json.loads(data).get("text", "") for _, data in log)
    assert (result["state"], result["usage"]["total_tokens"], result["error"]) == ("completed", 8, None)
    assert server.client.cancel(request_id)["state"] == "completed"

    server.client.delete(request_id)
    assert not server.redis.keys(f"*{request_id}*") and events(server, request_id)[0] == 404
    for call in (server.client.get, server.client.cancel, server.client.delete):
        with pytest.raises(errors.NotFound):
            call(request_id)


@pytest.mark.parametrize(
    ("route", "prompt", "first_number"),
    [
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}, 2),
        # A chat's `accepted` event gives the chunks that name the role.
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, 1),
    ],
)
def test_the_same_post_resumes_after_any_event(server, route, prompt, first_number):
    body = prompt | {"max_tokens": 3, "n": 2, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}

    def post(body, last_event_id=None):
        headers = {"last-event-id": last_event_id} if last_event_id else {}
        with server.http.stream("POST", route, json=body, headers=headers) as response:
            return list(frames(response)) if response.status_code == 200 else response.status_code

    unbroken = post(body)
    # An event that gives several frames has its id on the last.
    positions = {event_id: index for index, (event_id, _) in enumerate(unbroken) if event_id}
    assert [int(event_id.partition(":")[2]) for event_id in positions] == list(range(first_number, 9))
    *before_the_end, _ = positions
    for event_id in before_the_end:
        assert post(body, event_id) == unbroken[positions[event_id] + 1 :]
    assert post(body | {"n": 3}, before_the_end[0]) == 422
    assert post(body, "unknown:2") == 404
    assert post(body, "nonsense") == 400


def test_an_idempotency_key_runs_once(server):
    def post(body):
        return server.http.post("/v1/completions", json=body, headers={"idempotency-key": "once"})

    replies = together(post, [{"prompt": "Hi", "max_tokens": 5}] * 6)
    assert [(reply.status_code, reply.text) for reply in replies] == [(200, replies[0].text)] * 6
    assert post({"prompt": "Other"}).status_code == 422


def test_an_abandoned_request_pauses_and_goes_on_unchanged(server):
    with server.steps.held():
        with server.http.stream("POST", "/v1/completions", json=FOUR_CHOICES | {"stream": True}) as response:
            server.steps.allow(3)
            server.wait_for_sequences(4)
            next(frames(response))
        request_id = response.headers["x-request-id"]
        wait_until(lambda: state_of(server, request_id) == "paused")
        server.wait_until_idle()

    _, *resumed = server.client.events(request_id)
    _, *unbroken = server.client.stream(**FOUR_CHOICES)
    assert resumed == unbroken and resumed[-1]["usage"]["completion_tokens"] == 80


def test_a_waiting_post_that_disconnects_pauses_and_can_be_cancelled(server):
    server.wait_until_idle()
    with server.steps.held():
        with closing(HTTPConnection("127.0.0.1", server.settings["port"])) as connection:
            connection.request("POST", "/v1/completions", json.dumps(FOUR_CHOICES))
            server.wait_for_sequences(4)
            request_id = active_request(server)
        wait_until(lambda: state_of(server, request_id) == "paused")
        assert server.client.cancel(request_id)["state"] == "cancelled"
        server.wait_until_idle()


def test_cancel_ends_an_open_stream_and_frees_the_worker(server):
    body = FOUR_CHOICES | {"stream": True}
    with server.steps.held(), server.http.stream("POST", "/v1/completions", json=body) as response:
        stream = frames(response)
        server.steps.allow(1)
        next(stream)
        server.wait_for_sequences(4)
        for _ in range(2):
            assert server.client.cancel(response.headers["x-request-id"])["state"] == "cancelled"
        *_, (_, last) = stream
        assert json.loads(last)["error"]["code"] == "cancelled"
        server.wait_until_idle()


def test_a_deadline_fails_the_request_and_frees_the_worker(server):
    with server.steps.held():
        request_id = server.client.submit(**FOUR_CHOICES, timeout=3600, background=True)
        server.steps.allow(1)
        server.wait_for_sequences(4)
        # A short timeout could pass before the worker had the request, so a long one is brought forward.
        assert server.redis.zadd("tokenline:deadlines", {request_id: 0}, xx=True, ch=True) == 1
        with pytest.raises(errors.DeadlineExceeded):
            server.client.generate(**SHORT, timeout=0.05, background=True)
        with pytest.raises(errors.DeadlineExceeded):
            list(server.client.events(request_id))
        server.wait_until_idle()


def report_error(url, queue):
    try:
        list(Client(url).stream(prompt="Hi", logit_bias={BROKEN_TOKEN: 100}))
    except errors.TokenlineError as error:
        queue.put(error)


def test_a_servers_error_crosses_a_process_boundary(server):
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    process = context.Process(target=report_error, args=(server.url, queue))
    process.start()
    error = queue.get(timeout=60)
    process.join()
    assert type(error) is errors.GenerationFailed and "position 1" in error.message


def test_the_async_client_agrees_with_the_blocking_one(server):
    async def run():
        async with AsyncClient(server.url) as client:
            with pytest.raises(errors.InvalidRequest, match="top_p"):
                await client.submit(prompt="Hi", top_p=2)
            with pytest.raises(errors.GenerationFailed):
                await client.generate(prompt=[BROKEN_TOKEN])
            return await client.generate(**SHORT), [event async for event in client.stream(**SHORT)]

    result, log = asyncio.run(run())
    assert result["choices"] == server.client.generate(**SHORT)["choices"]
    assert [event["token_id"] for event in log[1:-1]] == result["choices"][0]["token_ids"]
    assert [event["number"] for event in server.client.events(result["id"], after=8)] == [8]


def test_a_client_with_no_server_says_so():
    with pytest.raises(errors.Unavailable, match="Cannot reach"):
        Client(f"http://127.0.0.1:{free_port()}", patience=0.2).status()
