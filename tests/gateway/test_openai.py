"""The OpenAI completions route. Biases force the tiny model's tokens, so the expected text is known."""

import json

import pytest

from tests.support import openai_api
from tests.support.checkpoints import CAT, EOS
from tests.support.openai_api import complete_overlapping, sdk
from tests.support.streams import chunks

# The tiny model begins a prompt with its EOS.
BOS = EOS
HI = 17250
CONTEXT_LENGTH = 32768


def force(token):
    return {"logit_bias": {str(token): 100}}


def complete(server, **body):
    return openai_api.complete(server, **{"temperature": 0} | body)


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
def test_replies_end_as_asked_streamed_or_not(server, body, text, reason, tokens):
    whole = complete(server, **body)
    assert (whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]) == (text, reason)
    assert whole["usage"]["completion_tokens"] == tokens
    parts = chunks(server, "/v1/completions", {"prompt": "Hi", "temperature": 0, **body})
    streamed = [part["choices"][0] for part in parts]
    assert "".join(choice["text"] for choice in streamed) == text
    assert [choice["finish_reason"] for choice in streamed] == [None] * (tokens - 1) + [reason]


def test_each_choice_has_a_reason_and_usage_comes_last(server):
    body = {
        "prompt": "Hi",
        "temperature": 0,
        "n": 2,
        "max_tokens": 5,
        "stream_options": {"include_usage": True},
    }
    *parts, last = chunks(server, "/v1/completions", body)
    assert [part["choices"][0]["index"] for part in parts] == [0, 1] * 5
    assert [part["choices"][0]["finish_reason"] for part in parts] == [None] * 8 + ["length"] * 2
    assert all(part["usage"] is None for part in parts) and last["choices"] == []
    counts = {"prompt_tokens": 2, "completion_tokens": 10, "total_tokens": 12}
    assert last["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}


def test_prompts_may_be_text_ids_or_a_list_of_either(server):
    def texts(prompt):
        return [choice["text"] for choice in complete(server, prompt=prompt, max_tokens=4)["choices"]]

    after_cat, after_hi = texts(" cat"), texts("Hi")
    assert after_cat != after_hi
    assert texts([BOS, CAT]) == after_cat
    assert texts([" cat", "Hi"]) == texts([[BOS, CAT], [BOS, HI]]) == after_cat + after_hi


def test_logprobs_are_from_before_the_bias(server):
    reply = sdk(server).completions.create(
        model=server.model, prompt="Hi", max_tokens=2, logprobs=2, **force(CAT)
    )
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" cat", " cat"], [0, 4])
    assert logprobs.token_logprobs[0] == logprobs.top_logprobs[0][" cat"] < -5
    assert len(logprobs.top_logprobs[0]) == 3


@pytest.mark.parametrize("head_start", [0, 1])
def test_overlapping_requests_equal_their_solo_replies(server, head_start):
    options = {"max_tokens": 4, "logprobs": 1, "temperature": 0, "ignore_eos": True}
    # Its first token keeps it out of the prefix cache.
    long = options | {"prompt": [head_start, *range(1000, 1599)]}
    short = options | {"prompt": [10, 20, 30, 40, 50]}
    overlapping = complete_overlapping(server, long, [short], head_start)
    assert overlapping == [complete(server, **body)["choices"] for body in (long, short)]


def test_seeds_belong_to_requests(server):
    bodies = [{"temperature": 2, "seed": seed, "max_tokens": 8} for seed in range(5)]
    overlapping = complete_overlapping(server, bodies[0], bodies[1:])
    assert overlapping == [complete(server, **body)["choices"] for body in bodies]
    assert len({choice["text"] for (choice,) in overlapping}) == 5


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
        ({"max_tokens": CONTEXT_LENGTH - 1}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop_token_ids": [50257]}, "stop_token_ids"),
        *[(force(key), "logit_bias") for key in (50257, -1, "abc")],
        *[
            ({"prompt": prompt}, "prompt")
            for prompt in ([50257], [-1], "", [], [[]], [True], 5, None, [1, "a"])
        ],
        ({"typical_q": 0.5}, "typical_q"),
        ({"suffix": "end"}, "suffix"),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag"),
    ],
)
def test_bad_input_gets_400_naming_the_field(server, body, param, stream):
    response = server.http.post(
        "/v1/completions", content=json.dumps({"prompt": "Hi", "stream": stream, **body})
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")


def test_a_prompt_that_is_too_long_gets_both_lengths(server):
    response = server.http.post("/v1/completions", json={"prompt": " cat" * 39999, "stream": True})
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and "40000" in message and str(CONTEXT_LENGTH) in message


@pytest.mark.parametrize(
    ("route", "content", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"[]", 400, "JSON object"),
        ("/v1/completions", b"[" * 100_000, 400, "200 deep"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "%s"}' % (b"a " * 3_000_000), 400, "6000000 characters"),
        ("/v1/completions", b" " * 9_000_000, 413, "limit"),
        ("/v1/completions", b'{"prompt": "a", "model": "other"}', 404, "runs {model}, not other"),
        ("/v1/nothing", b"{}", 404, "/v1/nothing"),
        ("/v1/models", b"{}", 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_refusal_has_openais_shape(server, route, content, status, words):
    response = server.http.post(route, content=content)
    assert response.status_code == status
    assert words.format(model=server.model) in response.json()["error"]["message"]


def test_null_is_unset_and_neutral_values_are_accepted(server):
    relaxed = dict.fromkeys(
        ["model", "n", "stop", "seed", "logit_bias", "stream", "stream_options", "anything"]
    )
    relaxed |= {"echo": False, "best_of": 1, "user": "someone", "top_k": -1, "n": 1.0}
    assert complete(server, max_tokens=3, **relaxed)["choices"] == complete(server, max_tokens=3)["choices"]


def test_a_completion_can_do_without_the_tokenizers_bos(server):
    def echoed(**fields):
        body = {"prompt": " cat", "max_tokens": 0, "echo": True, "return_token_ids": True}
        (choice,) = server.http.post("/v1/completions", json=body | fields).json()["choices"]
        return choice["prompt_token_ids"], choice["text"]

    assert echoed() == ([50256, 3797], " cat")
    assert echoed(add_special_tokens=False) == ([3797], " cat")


def test_a_full_context_is_refused_in_the_words_that_proxies_look_for(server):
    refusal = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 10**6})
    assert "This model's maximum context length is" in refusal.json()["error"]["message"]
