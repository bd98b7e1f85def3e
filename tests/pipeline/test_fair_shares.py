"""Whatever one request or one API key sends, others get their turn. Counted in steps and tokens."""

import pytest

from tests.support.processes import ToyServer
from tests.support.waiting import wait_until
from tokenline import Client

SLOTS = 16
LONG = {"max_tokens": 20_000}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = {"api_key": "first,second", "max_batch_size": SLOTS, "pause_after": 600, "speculate": 0}
    with ToyServer(tmp_path_factory.mktemp("shared"), **settings) as running:
        yield running


@pytest.fixture
def keys(shared):
    with shared.steps.held(), Client(shared.url, api_key="second") as second:
        yield shared.client, second
        for request_id in shared.redis.zrange("tokenline:active:interactive", 0, -1):
            for key in ("first", "second"):
                shared.http.post(
                    f"/v1/requests/{request_id}/cancel", headers={"authorization": f"Bearer {key}"}
                )
    shared.wait_until_idle()


def tokens_of(server, request_ids):
    return sum(server.log_length(request_id) - 1 for request_id in request_ids)


def wait_for_state(server, request_id, state):
    wait_until(lambda: server.redis.hget(f"tokenline:request:{request_id}", "state") == state, what=state)


@pytest.mark.parametrize("same_key", [True, False])
def test_a_short_request_does_not_wait_for_one_with_every_slot(shared, keys, same_key):
    first, second = keys
    hog = first.submit(prompt=["a", "b"], n=SLOTS // 2, **LONG)
    shared.steps.allow(3)
    short = (first if same_key else second).submit(prompt="Hi", max_tokens=4)
    shared.wait_for_sequences(SLOTS + 1)
    shared.steps.allow(12)
    wait_for_state(shared, short, "completed")
    assert first.get(hog)["state"] == "running"


@pytest.mark.parametrize("priority", [0, -1000])
def test_two_busy_keys_each_get_half_of_the_tokens(shared, keys, priority):
    first, second = keys
    of_first = [
        first.submit(prompt=f"first {index}", priority=priority, **LONG) for index in range(SLOTS + 4)
    ]
    shared.wait_for_sequences(SLOTS)
    shared.steps.allow(3)
    of_second = [second.submit(prompt=f"second {index}", n=2, **LONG) for index in range(SLOTS)]
    shared.wait_for_sequences(SLOTS + SLOTS // 2)
    shared.steps.allow(200)
    wait_until(lambda: tokens_of(shared, of_first + of_second) > 190 * SLOTS)
    assert tokens_of(shared, of_second) == pytest.approx(tokens_of(shared, of_first), rel=0.15)


def test_a_worker_takes_more_once_most_of_a_requests_prompts_have_ended(shared, keys):
    first, _ = keys
    shared.steps.release()
    (first_token,) = first.generate(prompt="Hi", temperature=0, max_tokens=1)["choices"][0]["token_ids"]
    shared.steps.hold()
    # The toy model's next token depends on the prompt alone, so these all stop at their first.
    with_stop = {"stop_token_ids": [first_token], "temperature": 0}
    mostly_ended = first.submit(prompt=["Hi"] * (SLOTS - 1) + ["Ho"], **with_stop, **LONG)
    waiting = first.submit(prompt="Hi", n=SLOTS, **LONG)
    shared.wait_for_sequences(SLOTS)
    assert not shared.attempts([waiting])[waiting]
    shared.steps.allow(3)
    shared.wait_for_sequences(1 + SLOTS)
    assert first.get(mostly_ended)["state"] == "running"


def test_a_short_request_does_not_wait_for_a_long_prefill(shared, keys):
    first, _ = keys
    long = first.submit(prompt=[99] * 30_000, max_tokens=1)
    shared.steps.allow(2)
    short = first.submit(prompt="Hi", max_tokens=4)
    shared.wait_for_sequences(2)
    shared.steps.allow(12)
    wait_for_state(shared, short, "completed")
    assert tokens_of(shared, [long]) == 0
