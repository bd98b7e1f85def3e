"""Completions on real gpt2, which has no BOS, no chat template and a short context."""

import pytest

from tests.support.checkpoints import GPT2
from tests.support.openai_api import complete, complete_overlapping
from tests.support.processes import GatedServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    with GatedServer(tmp_path_factory.mktemp("gpt2"), model=GPT2, threads=2, max_batch_tokens=256) as running:
        yield running


def test_text_is_continued(gpt2):
    reply = complete(gpt2, model=GPT2, prompt="one, two, three,", max_tokens=3, temperature=0)
    assert reply["choices"][0]["text"] == " four, five"
    counts = {"prompt_tokens": 6, "completion_tokens": 3, "total_tokens": 9}
    assert reply["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}


# The long prompt takes three steps to prefill.
@pytest.mark.parametrize("head_start", [0, 1, 4], ids=["together", "in prefill", "in decode"])
def test_overlapping_requests_equal_their_solo_replies(gpt2, head_start):
    options = {"max_tokens": 4, "logprobs": 1, "temperature": 0, "ignore_eos": True}
    # Its first token keeps it out of the prefix cache.
    long = options | {"prompt": [head_start, *range(1000, 1599)]}
    short = options | {"prompt": [10, 20, 30, 40, 50]}
    overlapping = complete_overlapping(gpt2, long, [short], head_start)
    assert overlapping == [complete(gpt2, **body)["choices"] for body in (long, short)]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/completions", {"prompt": " cat" * 2000}, ["2000", "1024"]),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1024}, ["needs 1024", "at most 1024"]),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, ["no chat template"]),
    ],
)
def test_what_the_model_cannot_do_is_refused(gpt2, route, body, words):
    response = gpt2.http.post(route, json=body | {"stream": True})
    assert response.status_code == 400
    for word in words:
        assert word in response.json()["error"]["message"]
