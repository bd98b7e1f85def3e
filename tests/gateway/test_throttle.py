"""Many large bodies at once take bounded memory, and keep nobody else waiting for long."""

import asyncio
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Request

from gateway.auth import Caller, current_caller
from gateway.http.reading import read_raw_body
from gateway.middleware import uploads
from gateway.middleware.byte_budget import ByteBudget
from gateway.middleware.throttle import ThrottleMiddleware
from gateway.turns import take_turn
from tokenline.errors import Overloaded

MIB = 1 << 20
CHUNK = bytes(256 << 10)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


class Post:
    """A client. It stalls after `stall_at` bytes, until `resume` is set."""

    def __init__(self, app, size, tenant="", stall_at=None):
        self.size = size
        self.sent = 0
        self.is_read = False
        self.resume = asyncio.Event()
        # The route keeps the body until this is set.
        self.finish = asyncio.Event()
        self._stall_at = stall_at
        current_caller.set(Caller(tenant))
        scope = {
            "type": "http",
            "method": "POST",
            "headers": [(b"content-length", b"%d" % size)],
            "post": self,
        }
        self.task = asyncio.create_task(app(scope, self._receive, None))

    async def _receive(self):
        if self.sent == self._stall_at:
            await self.resume.wait()
        await asyncio.sleep(0)
        chunk = CHUNK[: self.size - self.sent]
        self.sent += len(chunk)
        return {"type": "http.request", "body": chunk, "more_body": self.sent < self.size}


async def route(scope, receive, send):
    post = scope["post"]
    assert len(await read_raw_body(Request(scope, receive))) == post.size
    post.is_read = True
    await post.finish.wait()


def with_app(test):
    def run(monkeypatch):
        monkeypatch.setattr(uploads, "_GRACE_SECONDS", 0.1)
        monkeypatch.setattr(uploads, "_TICK_SECONDS", 0.01)
        asyncio.run(test(ThrottleMiddleware(route)))

    return run


async def is_served(app, size, tenant=""):
    post = Post(app, size, tenant)
    post.finish.set()
    await asyncio.wait_for(post.task, 60)
    return True


async def until_stuck(app, posts):
    """POSTs are let in first come, first served, so after a new one all of these have begun."""
    sent = None
    while sent != (sent := sum(post.sent for post in posts)):
        assert await is_served(app, 10)
        for _ in range(100):
            await asyncio.sleep(0)


@with_app
async def test_many_large_bodies_are_read_and_parsed_a_few_at_a_time(app):
    posts = [Post(app, 8 * MIB, tenant=str(index % 10)) for index in range(40)]
    while posts:
        await until(lambda: any(post.is_read for post in posts))
        await until_stuck(app, posts)
        being_parsed = [post for post in posts if post.is_read]
        assert len(being_parsed) <= 2 and sum(post.sent for post in posts) < 90 * MIB
        for post in being_parsed:
            post.finish.set()
            await post.task
            posts.remove(post)


@with_app
async def test_one_key_leaves_room_for_another(app):
    posts = [Post(app, 8 * MIB, "greedy") for _ in range(20)]
    await until_stuck(app, posts)
    assert await is_served(app, 8 * MIB, "other")
    assert await is_served(app, 1000, "greedy")


@with_app
async def test_stalled_uploads_give_way(app):
    stalled = [Post(app, 8 * MIB, stall_at=2 * MIB) for _ in range(30)]
    await until(lambda: sum(post.sent for post in stalled) >= 16 * MIB)
    assert await is_served(app, 8 * MIB)
    errors = [post.task.exception() for post in stalled if post.task.done()]
    assert errors and all(isinstance(error, Overloaded) for error in errors)


@with_app
async def test_a_slow_upload_that_is_in_nobodys_way_is_served(app):
    slow = Post(app, MIB, "slow", stall_at=MIB // 2)
    announced_only = [Post(app, 8 * MIB, "slow", stall_at=0) for _ in range(20)]
    # Another key's uploads run out of time meanwhile.
    stalled = [Post(app, 8 * MIB, stall_at=2 * MIB) for _ in range(30)]
    await until(lambda: sum(post.task.done() and bool(post.task.exception()) for post in stalled) > 16)
    slow.resume.set()
    await until(lambda: slow.is_read)
    assert not any(post.task.done() for post in announced_only)


@with_app
async def test_cancelled_requests_give_their_room_back(app):
    for _ in range(3):
        posts = [Post(app, 8 * MIB) for _ in range(6)]
        await until_stuck(app, posts)
        for post in posts:
            post.task.cancel()
    assert await is_served(app, 8 * MIB)


@with_app
async def test_small_bodies_that_end_together_are_not_all_parsed_in_one_turn(app):
    posts = [Post(app, 60_000, stall_at=0) for _ in range(20)]
    await until_stuck(app, posts)
    for post in posts:
        post.resume.set()
    num_read = 0
    while num_read < len(posts):
        await asyncio.sleep(0)
        num_read_before, num_read = num_read, sum(post.is_read for post in posts)
        assert num_read - num_read_before <= 2


def test_uploads_in_lockstep_do_not_all_pass_a_full_pool():
    async def run():
        room, received = uploads.Uploads(), []

        async def receive():
            await asyncio.sleep(0)
            received.append(CHUNK)
            return {"body": CHUNK}

        async def read(upload):
            for _ in range(32):
                await upload.receive(receive)

        all_uploads = sorted((room.begin("") for _ in range(20)), key=id)
        tasks = [asyncio.create_task(read(upload)) for upload in all_uploads]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return sum(map(len, received))

    assert asyncio.run(run()) < 30 * MIB


def order_of_grants(requests):
    async def run():
        budget, order = ByteBudget(capacity=10, share=10), []

        async def use(tenant, size):
            await budget.acquire(tenant, size)
            order.append((tenant, size))
            await asyncio.sleep(0)
            budget.release(tenant, size)

        await asyncio.gather(*[use(*request) for request in requests])
        return order

    return asyncio.run(run())


def test_keys_take_turns_and_small_sizes_overtake():
    order = order_of_grants([("a", 10)] * 4 + [("b", 10), ("a", 1)])
    assert order == [("a", 10), ("a", 1), ("b", 10), ("a", 10), ("a", 10), ("a", 10)]


def test_the_loop_runs_between_turns():
    async def run():
        log = []

        async def work():
            await take_turn()
            log.append("work")

        tasks = asyncio.gather(*[work() for _ in range(5)])
        while not tasks.done():
            log.append("other")
            await asyncio.sleep(0)
        return " ".join(log)

    log = asyncio.run(run())
    assert log.count("work") == 5 and "work work" not in log


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_is_generating_holds_no_room(toy_server, stream):
    server = toy_server
    server.wait_until_idle()
    body = json.dumps({"prompt": "a", "max_tokens": 2, "stream": stream, "user": "a" * 6 * MIB})
    with ThreadPoolExecutor(3) as pool, server.steps.held():
        replies = [pool.submit(server.http.post, "/v1/completions", content=body) for _ in range(3)]
        server.wait_for_sequences(3)
    assert [reply.result().status_code for reply in replies] == [200] * 3


def test_a_retry_of_a_large_body_is_known_whatever_its_spacing(toy_server):
    server = toy_server
    body = {"prompt": "a", "max_tokens": 1, "user": "a"}
    headers = {"idempotency-key": "spacing"}
    first = server.http.post("/v1/completions", json=body, headers=headers)
    retry = server.http.post("/v1/completions", content=json.dumps(body, indent=200_000), headers=headers)
    assert retry.headers["x-request-id"] == first.headers["x-request-id"]


def test_bodies_that_tracebacks_hold_are_freed():
    class Body:
        """Stands for what an error's traceback holds in a cycle."""

    held = weakref.WeakSet()

    async def refusing_route(scope, receive, send):
        await read_raw_body(Request(scope, receive))
        body = Body()
        body.cycle = body
        held.add(body)

    async def run():
        app = ThrottleMiddleware(refusing_route)
        for _ in range(2):
            assert await is_served(app, 8 * MIB)
        await until(lambda: not held)

    gc.disable()
    try:
        asyncio.run(run())
    finally:
        gc.enable()
