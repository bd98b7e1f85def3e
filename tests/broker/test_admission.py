import random
from collections import Counter
from itertools import count

import pytest

from broker.admission import AdmissionQueue
from broker.request_state import RequestState
from tokenline.store.operations import Summary

CAPACITY = 256
_created = count()


def queue_up(admission, tenant="", slots=1, priority=0, queue_class="interactive", times=1):
    for _ in range(times):
        summary = Summary("id", "", queue_class, priority, next(_created), 0, "", True, tenant)
        req_state = RequestState(summary, epoch=0, slots=slots)
        admission.add(req_state)
    return req_state


def admit_all(admission):
    return list(iter(lambda: admission.admit_next(CAPACITY), None))


def test_one_tenant_fills_the_slots_in_order_of_priority_and_age():
    admission = AdmissionQueue()
    queue_up(admission, times=300)
    urgent = queue_up(admission, priority=-1)
    admitted = admit_all(admission)
    ages = [req_state.summary.created for req_state in admitted[1:]]
    assert len(admitted) == CAPACITY and admitted[0] is urgent and ages == sorted(ages)


@pytest.mark.parametrize("tenant", ["same", "other"])
def test_a_small_request_does_not_wait_behind_large_ones(tenant):
    admission = AdmissionQueue()
    queue_up(admission, "same", slots=CAPACITY, times=3)
    assert len(admit_all(admission)) == 1
    small = queue_up(admission, tenant)
    assert admit_all(admission) == [small]


@pytest.mark.parametrize("priority", [0, -1000])
def test_a_second_tenant_gets_half_whatever_the_first_one_sent(priority):
    admission = AdmissionQueue()
    queue_up(admission, "first", priority=priority, times=1000)
    admit_all(admission)
    queue_up(admission, "second", times=1000)
    assert Counter(req_state.summary.tenant for req_state in admit_all(admission)) == {
        "second": CAPACITY // 2
    }


def test_background_work_waits_for_other_tenants_and_keeps_none_waiting():
    admission = AdmissionQueue()
    queue_up(admission, "batch", priority=10, queue_class="background", times=1000)
    first, *_ = admit_all(admission)
    queue_up(admission, "people", priority=500, times=CAPACITY)
    assert len(admit_all(admission)) == CAPACITY
    admission.discard(first)
    assert admit_all(admission) == []


def test_slots_come_back_as_a_requests_sequences_finish():
    admission = AdmissionQueue()
    queue_up(admission, slots=CAPACITY, times=2)
    (first,) = admit_all(admission)
    first.slots = 1
    admission.count_as_admitted(first)
    assert len(admit_all(admission)) == 1


@pytest.mark.parametrize("seed", range(10))
def test_under_endless_load_every_request_is_admitted_and_the_stage_is_not_flooded(seed):
    rng = random.Random(seed)
    admission = AdmissionQueue()
    running = []

    def end_one_under_load():
        while len(admission) < 60:
            queue_up(admission, rng.choice("abc"), rng.choice([1, 1, 1, 1, 8]))
        running.extend(admit_all(admission))
        assert len(running) <= 2 * CAPACITY
        admission.discard(ended := running.pop(rng.randrange(len(running))))
        return ended

    for _ in range(300):
        end_one_under_load()
    awaited = {queue_up(admission, rng.choice("abc"), rng.choice([1, 8, CAPACITY])) for _ in range(12)}
    for _ in range(20_000):
        awaited.discard(end_one_under_load())
        if not awaited:
            return
    raise AssertionError("a request was starved")
