"""Beams, choices, scoring, grammars and banned words, through HTTP."""

import json
import re
from statistics import fmean

import pytest
import torch
import transformers

from tests.support import openai_api
from tests.support.checkpoints import CAT
from tests.support.streams import chunks


def complete(server, **body):
    return openai_api.complete(server, **{"seed": 0} | body)


@pytest.mark.parametrize(
    "mode",
    [
        {"beam_width": 4, "n": 3, "length_penalty": 0.5, "prompt": ["Hi", "Ho"]},
        {"use_beam_search": True, "n": 3, "temperature": 0},
        {"best_of": 5, "n": 3},
    ],
)
def test_the_stream_joins_to_the_reply_and_the_best_comes_first(server, mode):
    body = {"prompt": "Hi", "seed": 0, "max_tokens": 20} | mode
    whole = complete(server, **body)["choices"]
    parts = [chunk["choices"][0] for chunk in chunks(server, "/v1/completions", body)]
    for choice in whole:
        choice_parts = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in choice_parts) == choice["text"]
        assert choice_parts[-1]["score"] == choice["score"]
    assert whole[0]["score"] > whole[1]["score"] > whole[2]["score"]


def test_beams_events_rebuild_every_hypothesis_and_text_comes_before_the_end(server):
    log = list(server.client.stream(prompt="Hi", beam_width=3, max_tokens=80, ignore_eos=True))
    beams = [[]]
    sent = []
    sent_early = 0
    for event in log:
        if event["type"] == "beams":
            beams = [[*beams[beam["parent"]], beam["token_id"]] for beam in event["beams"]]
            assert len(beams) == 3 and all(beam[: len(sent)] == sent for beam in beams)
            sent_early = len(sent)
        elif event["type"] == "token":
            sent.append(event["token_id"])
    assert sent[:-1] in beams and sent_early > 0
    assert len(log) == 2 + 79 + 80 and log[-1]["usage"]["completion_tokens"] == 80


def test_best_of_keeps_the_likeliest_of_the_same_samples(server):
    samples = complete(server, n=5, logprobs=0)["choices"]
    likeliest = sorted(samples, key=lambda choice: -fmean(choice["logprobs"]["token_logprobs"]))[:2]
    assert likeliest != samples[:2], "with this seed, keeping the first two would pass"
    kept = complete(server, n=2, best_of=5)["choices"]
    assert [choice["text"] for choice in kept] == [choice["text"] for choice in likeliest]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_even_when_it_is_cached(server, tiny_model, max_tokens):
    ids = list(range(1000, 1700))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    expected = oracle(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(699), ids[1:]]
    complete(server, prompt=ids, max_tokens=1)
    reply = complete(server, prompt=[ids, [CAT]], echo=True, logprobs=1, max_tokens=max_tokens)
    long, short = (choice["logprobs"] for choice in reply["choices"])
    assert long["token_logprobs"][0] is long["top_logprobs"][0] is None
    assert long["token_logprobs"][1:700] == pytest.approx(expected.tolist(), abs=0.3)
    assert (len(long["tokens"]), len(short["tokens"])) == (700 + max_tokens, 1 + max_tokens)
    assert reply["choices"][1]["text"].startswith(" cat")
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens


def test_tokenize_and_detokenize(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    assert post("/tokenize", prompt=" cat") == {"count": 2, "max_model_len": 32768, "tokens": [50256, CAT]}
    assert post("/tokenize", prompt=" cat", add_special_tokens=False)["tokens"] == [CAT]
    chat = post("/tokenize", messages=[{"role": "user", "content": "é ."}])["tokens"]
    assert post("/detokenize", tokens=chat) == {"prompt": "<|endoftext|>user: é .\nassistant:"}
    assert post("/detokenize", tokens=[10**6])["error"]["param"] == "tokens"


SCHEMA = {"properties": {"a": {"enum": ["é", 1]}, "b": {"type": "boolean"}}, "required": ["a", "b"]}
SCHEMA |= {"type": "object", "additionalProperties": False, "x-guidance": {"whitespace_flexible": True}}


@pytest.mark.parametrize("mode", [{"n": 4}, {"beam_width": 3, "n": 3}])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[0-9]{3}-[a-c]{2}"}}, r"[0-9]{3}-[a-c]{2}"),
        ({"guided_choice": ['a "b"', "🙂"]}, 'a "b"|🙂'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            r'\{"a": ("é"|1), "b": \w+\}',
        ),
        ({"guided_json": json.dumps(SCHEMA), "logit_bias": {"220": 100}}, r'\{"a": ("é"|1), "b": \w+\}'),
    ],
)
def test_even_a_random_model_keeps_to_a_grammar(server, constraint, pattern, mode):
    choices = complete(server, max_tokens=60, **constraint, **mode)["choices"]
    assert len(choices) == mode["n"]
    for choice in choices:
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_bad_words_are_never_completed(server):
    options = {"logit_bias": {CAT: 100, 3290: 60}, "max_tokens": 4, "temperature": 0}
    assert complete(server, bad_words=["cat cat"], **options)["choices"][0]["text"] == " cat dog cat dog"
    text = complete(server, bad_words=["cat", "dog"], **options)["choices"][0]["text"]
    assert text and not re.search("cat|dog", text)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_json": {"type": "nope"}}, "guided_json"),
        ({"guided_json": {"enum": ["x" * 300_000]}}, "guided_json"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"beam_width": 17}, "beam_width"),
        ({"beam_width": 2, "n": 3}, "n"),
        ({"beam_width": 2, "top_p": 0.5}, "top_p"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"n": 3, "best_of": 2}, "best_of"),
    ],
)
def test_what_cannot_be_done_gets_400(server, body, param):
    response = server.http.post("/v1/completions", json={"prompt": "Hi", "stream": True, **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
