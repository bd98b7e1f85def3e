"""Every decoding mode at once, on a group of two real workers, through a crash."""

import pytest

from tests.support.logs import without_cached_tokens
from tests.support.processes import GatedServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# Every mode needs more steps than this.
STEPS_BEFORE_THE_CRASH = 18
LIST = {"type": "array", "items": {"enum": ["é🙂", 12]}, "minItems": 40, "maxItems": 40}
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"a": LIST}, "required": ["a"]}},
}
COMPLETION = {"prompt": "Hi", "max_tokens": 80, "ignore_eos": True}
MODES = {
    "beams": COMPLETION | {"beam_width": 3, "n": 2},
    "bad words": COMPLETION | {"n": 2, "bad_words": ["the"]},
    "best of": COMPLETION | {"best_of": 2},
    "prompt logprobs": {"prompt": list(range(100, 3100)), "echo": True, "logprobs": True, "max_tokens": 2},
    "grammar": {"prompt": "Hi", "guided_json": LIST},
    "tool call": {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [TOOL],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    },
}


def submit_all(server):
    return {mode: server.client.submit(seed=1, background=True, **body) for mode, body in MODES.items()}


def final_logs(server, request_ids):
    logs = {
        mode: without_cached_tokens(server.client.events(request_id))[1:]
        for mode, request_id in request_ids.items()
    }
    for event in logs["tool call"]:
        for tool_call in event.get("tool_calls", ()):
            # Made from the request's id.
            tool_call.pop("id", None)
    return logs


@pytest.fixture(scope="module")
def unbroken(server):
    return final_logs(server, submit_all(server))


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    # Enough that the long prompt does not keep the later ones waiting.
    settings = {"tensor_parallel": 2, "max_prefill_tokens": 512, "max_batch_tokens": 512}
    with GatedServer(tmp_path_factory.mktemp("pair"), model=tiny_model, **settings) as running:
        yield running


@pytest.mark.parametrize("role", ["worker", "detokenizer"])
def test_each_mode_ends_with_the_same_bytes(pair, unbroken, role):
    pair.wait_until_whole()
    pair.wait_until_idle()
    with pair.steps.held():
        request_ids = submit_all(pair)
        # Two each for `n` and `best_of`. A beam search starts as one.
        pair.wait_for_sequences(len(MODES) + 2)
        pair.steps.allow(STEPS_BEFORE_THE_CRASH)
        # `best_of` logs nothing until it knows the best.
        streamed = [request_id for mode, request_id in request_ids.items() if mode != "best of"]
        wait_until(lambda: all(pair.log_length(request_id) > 12 for request_id in streamed))
        attempts = pair.attempts(request_ids.values())
        pair.signal(pair.pid(role))
        pair.wait_until_recovered(attempts)
    assert final_logs(pair, request_ids) == unbroken
    assert unbroken["tool call"][-2]["finish_reason"] == "tool_calls"
