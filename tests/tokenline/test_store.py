import json

import msgpack
import pytest

from tests.support.clocked_store import FAILURE, RETENTION, TOKEN
from tokenline.errors import TokenlineError, Unavailable
from tokenline.protocol.events import cached_tokens
from tokenline.protocol.token_ids import pack_token_ids
from tokenline.store import operations as op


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
    assert all(store.redis.ttl(key) > 0 for key in store.redis.scan_iter("*:r"))
    store.now += RETENTION
    store.run(op.Sweep(FAILURE))
    assert set(store.redis.scan_iter()) == {"tokenline:finished", "tokenline:metrics", "tokenline:memory"}


def test_no_reader_pauses_and_a_reader_resumes(store):
    store.start()
    assert store.state_after(9_999) == "running"
    assert store.state_after(1) == "paused" and not store.append("first", 2)
    assert store.run(op.Renew(["r", "unknown"], 2, 2)) == [("queued", 1, True), None]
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


def renew(store, request_id, max_queue=9, max_tenant_requests=9, **more):
    (renewal,) = store.run(op.Renew([request_id], max_queue, max_tenant_requests, **more))
    return renewal.state


@pytest.mark.parametrize(
    ("limits", "refusal"),
    [
        ({"max_queue": 1, "max_tenant_requests": 9}, "queue_class"),
        ({"max_queue": 9, "max_tenant_requests": 1}, "tenant"),
    ],
)
def test_a_paused_request_returns_within_the_limits_and_ahead_of_new_ones(store, limits, refusal):
    store.start(tenant="t", **limits)
    assert store.state_after(10_000) == "paused"
    assert store.create("other", tenant="t", **limits).id == "other"
    assert renew(store, "r", **limits) == "paused"
    store.run(op.End("other"))
    assert store.create("new", tenant="t", **limits) == refusal
    assert renew(store, "r", **limits) == "queued"
    assert store.create("new", tenant="t", **limits) == refusal


def test_a_place_is_kept_only_while_the_reader_waits(store):
    store.start(max_queue=1)
    assert store.state_after(10_000) == "paused"
    store.create("other", max_queue=1)
    assert renew(store, "r", max_queue=1) == "paused"
    store.run(op.End("other"))
    store.now += 10_001
    assert store.create("new", max_queue=1).id == "new"


def test_a_gateway_is_sent_only_the_events_of_requests_that_it_follows(store):
    listener = type(store.redis)(port=store.redis.get_connection_kwargs()["port"], protocol=2).pubsub()
    listener.psubscribe("tokenline:appended:0:gateway-*")
    listener.get_message(timeout=30)

    def heard():
        store.redis.publish("tokenline:appended:0:gateway-end", "")
        by_gateway = {}
        while (message := listener.get_message(timeout=30))["data"]:
            batch = msgpack.unpackb(message["data"], raw=False)
            by_gateway[message["channel"].decode()[-1]] = [request_id for request_id, _, _ in batch]
        return by_gateway

    def append_to_both():
        store.run(op.Append([store.entry(request_id, [TOKEN]) for request_id in ("one", "two")]))

    store.start("one", follower="gateway-a")
    store.start("two", follower="gateway-b")
    heard()
    append_to_both()
    assert heard() == {"a": ["one"], "b": ["two"]}
    renew(store, "one", follower="gateway-b")
    append_to_both()
    assert heard() == {"a": ["one"], "b": ["one", "two"]}
    store.run(op.Unfollow(["one"], "gateway-a"))
    append_to_both()
    assert heard() == {"b": ["one", "two"]}
    listener.close()


@pytest.mark.parametrize(("num_bytes", "num_published"), [(1000, 1), (1 << 20, 0)])
def test_a_huge_accepted_event_is_logged_and_not_published(store, num_bytes, num_published):
    store.create(follower="gateway-a")
    store.run(op.Begin("r", "tokenizing", "broker"))
    store.redis.config_resetstat()
    store.run(op.Accept("r", "tokenizing", b"{}", "model", "1" * num_bytes, 3))
    assert store.redis.info("commandstats").get("cmdstat_publish", {"calls": 0})["calls"] == num_published
    assert len(store.run(op.Read("r", 1, 1)).events[0]) == num_bytes


def test_no_operation_does_more_for_a_longer_log(store):
    def costs(request_id, num_events):
        store.start(request_id, max_queue=9)
        for _ in range(num_events // 500):
            assert store.log(request_id, ["x" * 3000] * 500)
        operations = [
            op.Begin(request_id, "next", "broker"),
            op.ReadTokens(request_id, "next", 0, 4000),
            op.Read(request_id, 1, 10**9),
            op.End(request_id),
            op.Erase(request_id),
        ]
        results = [store.commands_run_by(operation) for operation in operations]
        return [(len(repr(result)) // 100, num_commands) for result, num_commands in results]

    assert costs("short", 500) == costs("long", 5000)


def test_a_sweep_goes_in_pages_and_misses_nothing(store):
    for index in range(3000):
        store.create(str(index), ["interactive", "background"][index % 2], timeout=60_000, max_queue=3000)
    pages = [store.sweep()]
    while pages[-1].cursor:
        pages.append(store.sweep(pages[-1].cursor))
    assert max(len(page.summaries) for page in pages) < 1100
    assert len({summary.id for page in pages for summary in page.summaries}) == 3000
    store.now += 60_000
    assert store.sweep().more_timers_are_due and 0 < store.redis.xlen("tokenline:finished") < 200


def test_the_inbox_is_read_in_bounded_pages(store):
    for _ in range(3):
        store.redis.xadd("tokenline:requests", {"request": "x" * 900_000, "id": "y" * 900_000})
    (entry,) = store.run(op.ReadInbox(32, max_request_bytes=1000, max_fields=8))
    assert {name: len(value) for name, value in entry.fields.items()} == {b"request": 1001, b"id": 128}


def test_a_long_log_in_format_1_is_migrated_a_page_at_a_time(store):
    store.start()
    events = [{"type": "token", "choice": index % 2, "token_id": index, "text": ""} for index in range(2000)]
    events[-1]["finish_reason"] = "length"
    events[0]["text"] = '","finish_reason":"stop'
    store.log("r", list(map(json.dumps, events)))
    charged = store.run(op.Count({})).memory_used
    store.redis.hset("tokenline:request:r", "format", "1")
    store.redis.hdel("tokenline:request:r", "bytes", "charged", "sequences", "reprieves")
    store.redis.delete("tokenline:tokens:r", "tokenline:memory", "tokenline:charges")

    pages = []
    while not (pages and pages[-1].is_last):
        # Each time as another broker would, which has none of its predecessor's state.
        assert store.run(op.Begin("r", "next", "broker")).log_length == 2001
        pages.append(store.run(op.ReadTokens("r", "next", 0, 10**6)))
    expected = [number for index in range(2000) for number in (index % 2, index)]
    assert len(pages) > 3 and pages[-1].packed == pack_token_ids([*expected[:-1], -1])
    assert store.redis.hget("tokenline:request:r", "format") == "2"
    assert store.run(op.Count({})).memory_used == charged


@pytest.mark.parametrize(
    "damage",
    [
        lambda redis: redis.hset("tokenline:request:r", "completion_tokens", "many"),
        lambda redis: redis.set("tokenline:events:r", "not a stream"),
        lambda redis: redis.xadd("tokenline:events:r", {"data": TOKEN}, "99-0"),
    ],
)
def test_an_error_in_the_script_ends_only_its_own_request(store, caplog, damage):
    store.start("r")
    store.start("bystander")
    entries = [store.entry(request_id, [TOKEN]) for request_id in ("r", "bystander")]
    damage(store.redis)
    assert store.run(op.Append(entries)) == [False, True]
    assert store.state("r") == "failed" and store.error("r")["code"] == "internal_error"
    assert [record.request_id for record in caplog.records] == ["r"]
    assert [summary.id for summary in store.sweep().summaries] == ["bystander"]


def test_an_error_in_the_script_is_not_taken_for_an_outage(store, caplog):
    store.redis.set("tokenline:active:interactive", "not a sorted set")
    with pytest.raises(TokenlineError) as raised:
        store.create()
    assert not isinstance(raised.value, Unavailable) and not raised.value.retryable
    assert "Create failed in Redis" in caplog.text and "WRONGTYPE" in caplog.text


@pytest.mark.parametrize(("is_recovered", "expected"), [(False, 2), (True, 0)])
def test_cached_tokens_count_only_from_a_requests_first_run(store, is_recovered, expected):
    store.start()
    attempt = "second" if is_recovered else "first"
    store.run(op.Begin("r", attempt, "broker"))
    store.run(op.Append([op.Entry("r", attempt, 2, [TOKEN], 1, "completed", cached_tokens=2)]))
    assert cached_tokens(json.loads(store.run(op.Read("r", 3, 1)).events[0])) == expected
