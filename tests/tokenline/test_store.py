import json

import pytest

from tokenline.store import operations as op
from tokenline.store.connection import Store

FAILURE = '{"type":"error"}'


class ClockedStore:
    def __init__(self, url, client):
        self.now = 1_000_000
        self.run = Store(url, lambda: self.now).run
        self.redis = client

    def create(self, id="r", queue_class="interactive", timeout=None, **more):
        limits = {"retention": 3_600_000, "pause_after": 10_000, "max_queue": 2}
        return self.run(op.Create(id, b"{}", queue_class, priority=0, timeout=timeout, **limits, **more))

    def start(self, **options):
        self.create(**options)
        self.run(op.Begin("r", "tokenizing", "broker"))
        self.run(op.Accept("r", "tokenizing", b"{}", "model", '{"type":"accepted"}', 3))
        self.run(op.Begin("r", "first", "broker"))

    def append(self, attempt, first, state=None):
        return self.run(op.Append([op.Entry("r", attempt, first, ['{"type":"token"}'], 1, state)])) == [True]

    def state_after(self, milliseconds):
        self.now += milliseconds
        self.run(op.Sweep(FAILURE))
        return self.run(op.Read("r", 1, 1)).state

    def types(self):
        return [json.loads(data)["type"] for data in self.run(op.Read("r", 1, 99)).events]


@pytest.fixture
def store(redis_url, redis_server):
    return ClockedStore(redis_url, redis_server.client)


def test_only_the_current_attempt_appends_and_only_in_order(store):
    store.start()
    assert store.append("first", 2)
    assert not store.append("first", 2) and not store.append("first", 4)
    assert store.run(op.Begin("r", "second", "broker")).event_count == 2
    assert not store.append("first", 3) and store.append("second", 3)
    assert store.types() == ["accepted", "token", "token"]


def test_a_request_ends_once(store):
    store.start()
    assert store.append("first", 2, "completed")
    assert store.run(op.End("r")) == store.run(op.End("r", FAILURE)) == "completed"
    assert not store.append("first", 4) and store.run(op.Begin("r", "late", "broker")) is None
    assert store.types() == ["accepted", "token", "done"]
    assert [entry for _, entry in store.redis.xrange("tokenline:finished")] == [
        {"id": "r", "state": "completed"}
    ]
    assert {key for key in store.redis.scan_iter() if store.redis.ttl(key) < 0} == {
        "tokenline:finished",
        "tokenline:metrics",
    }


def test_no_reader_pauses_and_a_reader_resumes(store):
    store.start()
    assert store.state_after(9_999) == "running"
    assert store.state_after(1) == "paused" and not store.append("first", 2)
    assert store.run(op.Renew(["r", "unknown"])) == [("queued", 1, True), None]
    assert store.state_after(10_000) == store.state_after(3_599_999) == "paused"
    assert store.state_after(1) == "cancelled"


def test_background_work_never_pauses_but_keeps_its_deadline(store):
    store.start(queue_class="background", timeout=60_000)
    assert store.state_after(59_999) == "running"
    assert store.state_after(1) == "failed"


def test_each_queue_class_has_a_separate_limit_and_a_retry_is_not_new(store):
    assert store.create("a", idempotency_key="key", digest="body") == ("a", True)
    assert store.create("b") == ("b", True)
    assert store.create("c") == "queue_class"
    assert store.create("d", queue_class="background") == ("d", True)
    assert store.create("e", idempotency_key="key", digest="body") == ("a", True)
    assert store.create("e", idempotency_key="key", digest="other") == ("a", False)
    assert store.run(op.Erase("a"))
    assert store.create("e", idempotency_key="key", digest="other") == ("e", True)


def test_a_broker_without_the_lease_starts_nothing(store):
    store.create()
    assert store.run(op.Lease("one", 60_000)) and not store.run(op.Lease("two", 60_000))
    assert store.run(op.Begin("r", "a", "two")) is None and store.run(op.Begin("r", "a", "one"))


def test_a_tenants_slot_comes_back_when_its_record_is_evicted(store):
    limited = {"tenant": "t", "max_tenant_requests": 1}
    assert store.create("a", **limited).id == "a" and store.create("b", **limited) == "tenant"
    store.redis.delete("tokenline:request:a")
    assert store.create("b", **limited).id == "b"
