"""The OpenAI routes on real gpt2, where the expected text is known."""

import json
import time

import openai
import pytest

from tests.support.checkpoints import CAT, EOS, GPT2
from tests.support.processes import Server
from tests.support.streams import chunks, together


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gpt2"), model=GPT2, threads=2) as running:
        yield running


def force(token):
    return {"logit_bias": {str(token): 100}}


def complete(server, **body):
    response = server.http.post("/v1/completions", json={"prompt": "Hi", "temperature": 0, **body})
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    ("body", "text", "reason", "tokens"),
    [
        (force(CAT) | {"stop": ["t cat c"]}, " ca", "stop", 3),
        (force(CAT) | {"stop": "t cat c", "include_stop_str_in_output": True}, " cat cat c", "stop", 3),
        (force(CAT) | {"stop": [" cat dog"], "max_tokens": 3}, " cat cat cat", "length", 3),
        (force(CAT) | {"stop": "cat", "min_tokens": 2}, " cat cat ", "stop", 3),
        (force(CAT) | {"stop_token_ids": [CAT]}, "", "stop", 1),
        (force(EOS), "", "stop", 1),
        (force(EOS) | {"max_tokens": 1}, "", "stop", 1),
        (force(EOS) | {"ignore_eos": True, "max_tokens": 3}, "", "length", 3),
        (
            force(EOS) | {"ignore_eos": True, "max_tokens": 1, "skip_special_tokens": False},
            "<|endoftext|>",
            "length",
            1,
        ),
        ({"logit_bias": {str(EOS): 100, str(CAT): 50}, "min_tokens": 2}, " cat cat", "stop", 3),
        (force(CAT), " cat" * 16, "length", 16),
    ],
)
def test_replies_end_as_asked_streamed_or_not(gpt2, body, text, reason, tokens):
    whole = complete(gpt2, **body)
    assert (whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]) == (text, reason)
    assert whole["usage"]["completion_tokens"] == tokens
    streamed = [
        c["choices"][0] for c in chunks(gpt2, "/v1/completions", {"prompt": "Hi", "temperature": 0, **body})
    ]
    assert "".join(choice["text"] for choice in streamed) == text
    assert [choice["finish_reason"] for choice in streamed] == [None] * (tokens - 1) + [reason]


def test_each_choice_has_a_reason_and_usage_comes_last(gpt2):
    body = {
        "prompt": "Hi",
        "temperature": 0,
        "n": 2,
        "max_tokens": 5,
        "stream_options": {"include_usage": True},
    }
    *parts, last = chunks(gpt2, "/v1/completions", body)
    assert [part["choices"][0]["index"] for part in parts] == [0, 1] * 5
    assert [part["choices"][0]["finish_reason"] for part in parts] == [None] * 8 + ["length"] * 2
    assert all(part["usage"] is None for part in parts) and last["choices"] == []
    assert last["usage"] == {"prompt_tokens": 1, "completion_tokens": 10, "total_tokens": 11}


def test_prompts_may_be_text_ids_or_a_list_of_either(gpt2):
    solo = [complete(gpt2, prompt=prompt, max_tokens=4)["choices"][0]["text"] for prompt in (" cat", "Hi")]
    assert complete(gpt2, prompt=[CAT], max_tokens=4)["choices"][0]["text"] == solo[0]
    for prompts in ([" cat", "Hi"], [[CAT], [17250]]):
        assert [choice["text"] for choice in complete(gpt2, prompt=prompts, max_tokens=4)["choices"]] == solo


def test_logprobs_are_the_models_own(gpt2):
    sdk = openai.OpenAI(base_url=f"{gpt2.url}/v1", api_key="unused")
    reply = sdk.completions.create(model=GPT2, prompt="Hi", max_tokens=2, logprobs=2, **force(CAT))
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" cat", " cat"], [0, 4])
    assert logprobs.token_logprobs[0] == logprobs.top_logprobs[0][" cat"] < -5
    assert len(logprobs.top_logprobs[0]) == 3


@pytest.mark.parametrize("gap", [0, 0.02, 0.2])
def test_overlapping_requests_equal_their_solo_replies(gpt2, gap):
    def run(item):
        delay, prompt = item
        time.sleep(delay)
        return complete(gpt2, prompt=prompt, max_tokens=4, logprobs=1)["choices"]

    long, short = [int(gap * 100) + 1, *range(1000, 1599)], [10, 20, 30, 40, 50]
    assert together(run, [(0, long), (gap, short)]) == [run((0, long)), run((0, short))]


def test_seeds_belong_to_requests(gpt2):
    def run(seed):
        return complete(gpt2, temperature=1, seed=seed, max_tokens=8)["choices"][0]["text"]

    texts = together(run, range(5))
    assert texts == list(map(run, range(5))) and len(set(texts)) == 5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 100000000}, "n"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1024}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"stop": [""]}, "stop[0]"),
        ({"stop_token_ids": [50257]}, "stop_token_ids"),
        *[(force(key), "logit_bias") for key in (50257, -1, "abc")],
        *[
            ({"prompt": prompt}, "prompt")
            for prompt in ([50257], [-1], "", [], [[]], [True], 5, None, [1, "a"])
        ],
        ({"typical_q": 0.5}, "typical_q"),
        ({"suffix": "end"}, "suffix"),
        ({"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous_usage_stats"),
    ],
)
def test_bad_input_gets_400_naming_the_field(gpt2, body, param, stream):
    response = gpt2.http.post(
        "/v1/completions", content=json.dumps({"prompt": "Hi", "stream": stream, **body})
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")


def test_a_prompt_that_is_too_long_gets_both_lengths(gpt2):
    response = gpt2.http.post("/v1/completions", json={"prompt": " cat" * 2000, "stream": True})
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and "2000" in message and "1024" in message


@pytest.mark.parametrize(
    ("route", "content", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b"[" * 100_000, 400, "200 deep"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "%s"}' % (b"a " * 3_000_000), 400, "6000000 characters"),
        ("/v1/completions", b" " * 9_000_000, 413, "limit"),
        ("/v1/completions", b'{"prompt": "a", "model": "other"}', 404, GPT2),
        (
            "/v1/chat/completions",
            b'{"messages": [{"role": "user", "content": "a"}]}',
            400,
            "no chat template",
        ),
        ("/v1/nothing", b"{}", 404, "/v1/nothing"),
        ("/v1/models", b"{}", 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_refusal_has_openais_shape(gpt2, route, content, status, words):
    response = gpt2.http.post(route, content=content)
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_null_is_unset_and_neutral_values_are_accepted(gpt2):
    relaxed = dict.fromkeys(
        ["model", "n", "stop", "seed", "logit_bias", "stream", "stream_options", "anything"]
    )
    relaxed |= {"echo": False, "best_of": 1, "user": "someone", "top_k": -1, "n": 1.0}
    assert complete(gpt2, max_tokens=3, **relaxed)["choices"] == complete(gpt2, max_tokens=3)["choices"]
