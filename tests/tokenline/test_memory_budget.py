import random
from itertools import count

import pytest
from redis.exceptions import OutOfMemoryError

from tests.support.clocked_store import RETENTION, TOKEN
from tests.support.waiting import wait_until
from tokenline.store import operations as op

BUDGET = 4 << 20
NO_LIMITS = {"queue_class": "background", "max_queue": 10**6, "max_tenant_requests": 10**6}


@pytest.fixture
def store(store):
    store.memory_settings = {"memory_budget": BUDGET}
    store.sweep()
    return store


def used(store):
    return store.run(op.Count({})).memory_used


def real_memory(store):
    wait_until(lambda: store.redis.info("memory")["lazyfree_pending_objects"] == 0)
    return sum(store.redis.memory_usage(key, samples=0) for key in store.redis.scan_iter())


def fill_with_results(store, tenant=""):
    """Until new work is refused. Gives their ids."""
    for index in count():
        if refusal := store.start(f"{tenant}result-{index}", tenant=tenant, **NO_LIMITS):
            assert refusal == "memory"
            return [f"{tenant}result-{earlier}" for earlier in range(index)]
        assert store.log(f"{tenant}result-{index}", ["x" * 100] * 200, "completed")


def grow_until_stopped(store, request_id):
    while store.log(request_id, ["x" * 3000] * 10):
        pass


@pytest.mark.parametrize("event_size", [80, 250, 700, 2060, 4100, 8200])
def test_a_log_is_charged_what_it_takes_or_a_little_more(store, event_size):
    def allocated():
        """Unlike MEMORY USAGE, this has the allocator's rounding."""
        wait_until(lambda: store.redis.info("memory")["lazyfree_pending_objects"] == 0)
        memory = store.redis.info("memory")
        return memory["used_memory"] - memory["mem_clients_normal"]

    store.start()
    for _ in range(100):
        assert store.log("r", ["x" * event_size] * (12_000 // event_size))
    charged, with_the_log = used(store), allocated()
    store.redis.delete("tokenline:events:r", "tokenline:tokens:r")
    assert 1 <= charged / (with_the_log - allocated()) < 1.5


def test_new_work_is_refused_while_accepted_work_can_still_end(store):
    store.start("accepted", **NO_LIMITS)
    results = fill_with_results(store)
    assert 0.8 * BUDGET < used(store) < BUDGET
    assert store.log("accepted", [TOKEN] * 2000, "completed")
    assert {store.state(request_id) for request_id in results} == {"completed"}
    assert real_memory(store) < BUDGET


def test_room_returns_when_results_expire_or_are_deleted(store):
    results = fill_with_results(store)
    for request_id in results[:3]:
        store.run(op.Erase(request_id))
    assert store.create("new", **NO_LIMITS).id == "new"
    store.run(op.Erase("new"))
    store.now += RETENTION
    while store.sweep().more_timers_are_due:
        pass
    assert used(store) == 64 * store.redis.xlen("tokenline:finished")
    assert not store.redis.keys("tokenline:events:*")


def test_the_request_that_outgrows_the_budget_ends_and_no_other(store, caplog):
    for request_id in ("small", "first hog", "second hog"):
        store.start(request_id, **NO_LIMITS)
    grow_until_stopped(store, "first hog")
    grow_until_stopped(store, "second hog")
    for request_id in ("first hog", "second hog"):
        error = store.error(request_id)
        assert error["code"] == "storage_exhausted" and "--redis-memory" in error["message"]
    assert [record.request_id for record in caplog.records] == ["first hog", "second hog"]
    assert store.log("small", [TOKEN] * 2000, "completed")
    assert store.create("new", **NO_LIMITS).id == "new"


def test_output_that_waits_in_a_detokenizer_must_fit_too(store):
    store.start()
    assert store.log("r", [], waiting_bytes=BUDGET // 4)
    assert not store.log("r", [], waiting_bytes=BUDGET)
    assert store.error("r")["code"] == "storage_exhausted"


def test_one_key_cannot_take_all_of_it(store):
    running = [f"running-{index}" for index in range(20)]
    for request_id in running:
        store.start(request_id, tenant="greedy", **NO_LIMITS)
    fill_with_results(store, "greedy")
    for request_id in running:
        grow_until_stopped(store, request_id)
    assert store.start("other", tenant="other", **NO_LIMITS) is None
    assert store.log("other", [TOKEN] * 500, "completed")


def test_a_request_that_could_never_fit_is_told_so(store):
    assert store.create(request=b"x" * (BUDGET // 2)) == "too_large"
    store.create()
    store.run(op.Begin("r", "tokenizing", "broker"))
    assert store.run(op.Accept("r", "tokenizing", b"x" * BUDGET, "model", "{}", 3)) is None
    assert store.error("r")["code"] == "request_too_large"


def test_results_are_evicted_only_if_asked_oldest_first_and_not_under_a_reader(store):
    store.start("oldest", **NO_LIMITS)
    store.log("oldest", [TOKEN], "completed")
    store.now += 1
    store.start("being read", **NO_LIMITS)
    store.log("being read", [TOKEN], "completed")
    store.now += 1
    results = fill_with_results(store)
    store.now += 60_000
    store.sweep()
    assert store.create("new", **NO_LIMITS) == "memory"

    store.memory_settings["evict_finished"] = True
    store.sweep()
    store.run(op.Renew(["being read"], 9, 9))
    assert store.create("new", request=b"x" * 100_000, **NO_LIMITS).id == "new"
    assert (store.state("oldest"), store.state("being read")) == (None, "completed")
    num_evicted = [store.state(request_id) for request_id in results].count(None)
    assert 0 < num_evicted < 10
    assert store.run(op.Count({})).counts["evictions"] == num_evicted + 1


def test_an_inbox_entry_waits_for_room(store):
    results = fill_with_results(store)
    entry = store.redis.xadd("tokenline:requests", {"request": "{}"})
    ingest = op.Ingest(entry, "id", 0, RETENTION, "", "", request=b"x" * 50_000)
    assert store.run(ingest) == "no_room" and store.redis.xlen("tokenline:requests") == 1
    for request_id in results[:50]:
        store.run(op.Erase(request_id))
    assert store.run(ingest).id == "id"


def test_the_default_follows_maxmemory_less_what_else_is_there(store):
    store.memory_settings = {}
    store.redis.config_set("maxmemory", 400 << 20)
    try:
        store.sweep()
        assert 280 << 20 < store.run(op.Count({})).memory_budget <= 300 << 20
        store.redis.setrange("someone else's", 40 << 20, "x")
        store.sweep()
        assert 250 << 20 < store.run(op.Count({})).memory_budget <= 270 << 20
    finally:
        store.redis.config_set("maxmemory", 0)


@pytest.mark.parametrize("seed", range(5))
def test_whatever_happens_it_stays_within_the_budget_and_all_of_it_comes_back(store, seed):
    rng = random.Random(seed)
    store.memory_settings = {"memory_budget": 1 << 20, "evict_finished": seed % 2 == 1}
    store.sweep()
    running = []
    for index in range(400):
        request_id = rng.choice(running) if running else None
        action = rng.choices(["start", "log", "end", "erase", "lose", "wait"], [6, 20, 2, 1, 1, 1])[0]
        if action == "start" or request_id is None:
            options = NO_LIMITS | {"tenant": rng.choice(["", "a", "b"]), "retention": 60_000}
            store.start(str(index), request=b"x" * rng.choice([10, 50_000]), **options)
            running.append(str(index))
        elif action == "log":
            store.log(request_id, ["x" * rng.choice([80, 2100])] * rng.choice([1, 40]))
        elif action == "wait":
            store.now += 20_000
        elif action == "lose":
            store.redis.delete(f"tokenline:request:{request_id}")
        else:
            store.run(op.End(request_id) if action == "end" else op.Erase(request_id))
        running = [summary.id for summary in store.sweep().summaries]
        assert used(store) <= 1 << 20
    assert real_memory(store) <= 1 << 20
    for request_id in running:
        store.run(op.End(request_id))
    store.now += 60_000
    store.sweep()
    assert store.redis.hget("tokenline:memory", "used") == "0"
    assert set(store.redis.scan_iter()) == {"tokenline:finished", "tokenline:metrics", "tokenline:memory"}


def test_an_inbox_that_fills_redis_is_still_served(store):
    store.memory_settings = {}
    maxmemory = store.redis.info("memory")["used_memory"] + (8 << 20)
    store.redis.config_set("maxmemory", maxmemory)
    try:
        entries = []
        with pytest.raises(OutOfMemoryError):
            while True:
                entries.append(store.redis.xadd("tokenline:requests", {"request": "x" * 20_000}))
        store.sweep()
        for entry in entries:
            ingest = op.Ingest(entry, entry, 0, RETENTION, "", "", request=b"x" * 20_000)
            if store.run(ingest) == "no_room":
                store.now += RETENTION
                store.sweep()
                store.run(ingest)
            store.run(op.Begin(entry, "tokenizing", "broker"))
            store.run(op.Accept(entry, "tokenizing", b"{}", "model", "{}", 3))
            store.run(op.Begin(entry, "first", "broker"))
            assert store.log(entry, ["x" * 3000] * 10, "completed")
            assert not store.sweep().at_maxmemory
            assert store.redis.info("memory")["used_memory"] < 1.15 * maxmemory
    finally:
        store.redis.config_set("maxmemory", 0)


def test_a_long_list_of_finished_requests_is_trimmed_to_a_lowered_budget(store):
    store.redis.eval("for _ = 1, 70000 do redis.call('XADD', 'tokenline:finished', '*', 'id', 'x') end", 0)
    assert store.create() == "memory"
    store.sweep()
    store.sweep()
    assert store.create().id == "r"


def test_nothing_is_evicted_for_a_request_that_could_never_fit(store):
    store.memory_settings["evict_finished"] = True
    store.start("result")
    store.log("result", [TOKEN], "completed")
    store.now += 60_000
    store.sweep()
    store.create()
    store.run(op.Begin("r", "tokenizing", "broker"))
    store.run(op.Accept("r", "tokenizing", b"x" * BUDGET, "model", "{}", 3))
    assert (store.error("r")["code"], store.state("result")) == ("request_too_large", "completed")


def test_a_charge_that_no_index_lists_comes_back(store):
    store.start()
    store.log("r", [TOKEN] * 10)
    store.redis.delete(
        *set(store.redis.keys()) - {"tokenline:memory", "tokenline:charges", "tokenline:tokens:r"}
    )
    store.sweep()
    assert used(store) == 0 and not store.redis.exists("tokenline:tokens:r")
