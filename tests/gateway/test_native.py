import asyncio
import json
import multiprocessing
from itertools import islice

import pytest

from tests.support.checkpoints import BROKEN_TOKEN
from tests.support.processes import free_port
from tests.support.streams import frames, together
from tests.support.waiting import wait_until
from tokenline import AsyncClient, Client, errors

SHORT = {"prompt": "Hi", "max_tokens": 6, "seed": 3, "ignore_eos": True}
# Far more than can finish before a test has had its turn.
ENDLESS = {"prompt": "Hi", "n": 16, "ignore_eos": True, "max_tokens": 8000}


def events(server, request_id, **options):
    with server.http.stream("GET", f"/v1/requests/{request_id}/events", **options) as response:
        return response.status_code, list(frames(response)) if response.status_code == 200 else None


def state(server, request_id):
    """From Redis, since asking the gateway would count as reading."""
    return server.redis.hget(f"tokenline:request:{request_id}", "state")


def test_submit_follow_read_and_delete(server):
    response = server.http.post("/v1/requests", json=SHORT)
    request_id = response.json()["id"]
    assert (response.status_code, response.headers["x-request-id"]) == (202, request_id)

    _, log = events(server, request_id)
    assert [event_id for event_id, _ in log] == [f"{request_id}:{number}" for number in range(1, 9)]
    assert [json.loads(data)["type"] for _, data in log] == ["accepted", *["token"] * 6, "done"]
    assert events(server, request_id, params={"after": 3}) == (200, log[3:])
    assert events(server, request_id, params={"after": 1}, headers={"last-event-id": log[4][0]}) == (
        200,
        log[5:],
    )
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
    ("route", "prompt"),
    [
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_the_same_post_resumes_after_any_event(server, route, prompt):
    body = prompt | {"max_tokens": 3, "n": 2, "stream": True, "stream_options": {"include_usage": True}}

    def post(body, **headers):
        with server.http.stream("POST", route, json=body, headers=headers) as response:
            return list(frames(response)) if response.status_code == 200 else response.status_code

    first = post(body)
    for index, (event_id, _) in enumerate(first[:-2]):
        assert not event_id or post(body, **{"last-event-id": event_id}) == first[index + 1 :]
    assert post(body | {"n": 3}, **{"last-event-id": first[1][0]}) == 422
    assert post(body, **{"last-event-id": "unknown:2"}) == 404
    assert post(body, **{"last-event-id": "nonsense"}) == 400


def test_an_idempotency_key_runs_once(server):
    def post(body):
        return server.http.post("/v1/completions", json=body, headers={"idempotency-key": "once"})

    replies = together(post, [{"prompt": "Hi", "max_tokens": 5}] * 6)
    assert len({reply.text for reply in replies}) == 1 and replies[0].status_code == 200
    assert post({"prompt": "Other"}).status_code == 422


def test_an_abandoned_request_pauses_and_goes_on_unchanged(server):
    body = ENDLESS | {"seed": 5}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        next(frames(response))
    request_id = response.headers["x-request-id"]
    wait_until(lambda: state(server, request_id) == "paused")
    server.wait_until_idle()

    wanted = server.redis.xlen(f"tokenline:events:{request_id}") + 64
    resumed = list(islice(server.client.events(request_id), wanted))
    assert server.client.cancel(request_id)["state"] == "cancelled"
    unbroken_id = server.client.submit(**body)
    assert resumed[1:] == list(islice(server.client.events(unbroken_id), wanted))[1:]
    server.client.cancel(unbroken_id)


def test_a_waiting_post_that_disconnects_pauses_and_can_be_cancelled(server):
    with pytest.raises(Exception, match="timed out"):
        server.http.post("/v1/completions", json=ENDLESS, timeout=0.5)
    (request_id,) = wait_until(lambda: server.redis.zrange("tokenline:paused", 0, -1))
    assert server.client.cancel(request_id)["state"] == "cancelled"
    server.wait_until_idle()


def test_cancel_ends_an_open_stream_and_frees_the_worker(server):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        stream = frames(response)
        next(stream)
        for _ in range(2):
            assert server.client.cancel(response.headers["x-request-id"])["state"] == "cancelled"
        *_, (_, last) = stream
    assert json.loads(last)["error"]["code"] == "cancelled"
    server.wait_until_idle()


def test_a_deadline_fails_the_request(server):
    with pytest.raises(errors.DeadlineExceeded):
        server.client.generate(**ENDLESS, timeout=0.3, background=True)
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


def test_the_async_client_agrees_with_the_plain_one(server):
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
