"""Every decoding mode at once, on a group of two, through a crash."""

import pytest

from tests.support.processes import Server
from tests.support.streams import together
from tests.support.waiting import wait_until

LIST = {"type": "array", "items": {"enum": ["é🙂", 12]}, "minItems": 150, "maxItems": 150}
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"a": LIST}, "required": ["a"]}},
}
LONG = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True}
MODES = [
    LONG | {"beam_width": 3, "n": 2},
    LONG | {"n": 2, "bad_words": ["the"]},
    LONG | {"best_of": 2},
    {"prompt": list(range(100, 6100)), "echo": True, "logprobs": True, "max_tokens": 2},
    {"prompt": "Hi", "guided_json": LIST},
    {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [TOOL],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
]


def submit_all(server):
    return together(lambda mode: server.client.submit(seed=1, background=True, **mode), MODES)


def final_logs(server, ids):
    logs = [list(server.client.events(request_id))[1:] for request_id in ids]
    for event in logs[-1]:
        for piece in event.get("tool_calls", ()):
            # Made from the request's id.
            piece.pop("id", None)
    return logs


@pytest.fixture(scope="module")
def unbroken(server):
    return final_logs(server, submit_all(server))


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    # With the usual small share of each step, the long prompt would outlast the other replies.
    settings = {"tensor_parallel": 2, "max_prefill_tokens": 512}
    with Server(tmp_path_factory.mktemp("pair"), model=tiny_model, **settings) as running:
        yield running


@pytest.mark.parametrize("role", ["worker", "detokenizer"])
def test_each_mode_ends_with_the_same_bytes(pair, unbroken, role):
    pair.wait_until_whole()
    pid, ids = pair.pid(role), submit_all(pair)
    streamed = [request_id for request_id, mode in zip(ids, MODES, strict=True) if "best_of" not in mode]
    wait_until(lambda: all(pair.redis.xlen(f"tokenline:events:{request_id}") > 12 for request_id in streamed))
    pair.signal(pid)
    assert all(
        pair.redis.hget(f"tokenline:request:{request_id}", "state") != "completed" for request_id in ids
    )
    assert final_logs(pair, ids) == unbroken and unbroken[-1][-2]["finish_reason"] == "tool_calls"
