import json
import re

import pytest
from huggingface_hub import InferenceClient, errors

from tests.support.checkpoints import BROKEN_TOKEN, CAT, EOS, FULL_STOP
from tests.support.streams import frames
from tokenline.cli import tgi_flags
from tokenline.cli.main import build_parser
from tokenline.errors import StartupError
from tokenline.runtime.settings import read_settings


@pytest.fixture
def hub(server):
    return InferenceClient(server.url, provider="hf-inference", api_key="unused")


def post(server, inputs="Hi", **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 6, "details": True, **parameters}}
    return server.http.post("/generate", json=body)


def generate(server, inputs="Hi", **parameters):
    response = post(server, inputs, **parameters)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_hubs_client_generates_streams_and_chats(hub, server):
    options = {"max_new_tokens": 5, "details": True, "top_n_tokens": 2}
    whole = hub.text_generation("Hi", decoder_input_details=True, **options)
    *parts, last = hub.text_generation("Hi", stream=True, **options)
    assert [dict(part.token) for part in [*parts, last]] == list(map(dict, whole.details.tokens))
    new_text = "".join(token.text for token in whole.details.tokens)
    assert whole.generated_text == last.generated_text == "Hi" + new_text
    assert (last.details.finish_reason, last.details.input_length, last.details.seed) == ("length", 2, None)
    assert [(token.id, token.logprob is None) for token in whole.details.prefill] == [
        (EOS, True),
        (17250, False),
    ]
    assert last.top_tokens[0].id == last.token.id and all(part.generated_text is None for part in parts)

    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["only"]}}}
    reply = hub.chat_completion([{"role": "user", "content": "Hi"}], response_format=form)
    assert reply.choices[0].message.content == '"only"'
    assert hub.get_endpoint_info()["model_id"] == server.model and hub.health_check()


def test_errors_have_tgis_types(hub, server):
    for stream in (False, True):
        with pytest.raises(errors.ValidationError, match="`max_new_tokens`"):
            hub.text_generation("Hi", max_new_tokens=10**6, stream=stream)
    broken = server.http.post("/detokenize", json={"tokens": [BROKEN_TOKEN]}).json()["prompt"]
    with pytest.raises(errors.GenerationError):
        list(hub.text_generation(broken, stream=True))
    refused = {"temperature": 0, "watermark": True, "best_of": 2, "grammar": {"type": "regex", "value": "(a"}}
    for name, value in refused.items():
        response = post(server, **{name: value})
        assert (response.status_code, response.json()["error_type"]) == (422, "validation")
        assert name in response.json()["error"]


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"temperature": 1.0}, False),
        ({"repetition_penalty": 1.2}, False),
        ({"do_sample": True}, True),
        ({"temperature": 0.7, "do_sample": False}, True),
        ({"top_k": 9, "do_sample": False}, True),
        ({"typical_p": 0.5, "do_sample": False}, True),
    ],
)
def test_tgis_rule_for_sampling_and_a_seed_that_repeats_it(server, parameters, samples):
    details = generate(server, **parameters)["details"]
    assert (details["seed"] is not None) == samples
    assert generate(server, seed=details["seed"], **parameters)["details"] == details
    texts = {generate(server, seed=seed, **parameters)["generated_text"] for seed in range(3)}
    assert (len(texts) > 1) == samples


def test_how_a_reply_ends(server):
    def ending(pattern, **parameters):
        reply = generate(server, grammar={"type": "regex", "value": pattern}, max_new_tokens=30, **parameters)
        return reply["generated_text"], reply["details"]["finish_reason"], reply["details"]["tokens"][-1]

    text, reason, last = ending("yes")
    assert (text, reason) == ("yes", "eos_token") and last["id"] in (EOS, FULL_STOP)
    assert ending("one two three", stop=["e tw"])[:2] == ("one tw", "stop_sequence")


def test_best_of_truncate_and_headers(server):
    details = generate(server, do_sample=True, best_of=3, seed=1)["details"]
    sequences = [details, *details["best_of_sequences"]]
    best, second, third = (sum(token["logprob"] for token in sequence["tokens"]) for sequence in sequences)
    assert best > second > third

    truncated = generate(server, "a " * 900_000 + "big cat", truncate=2, decoder_input_details=True)
    assert [token["text"] for token in truncated["details"]["prefill"]] == [" big", " cat"]

    response = server.http.post("/", json={"inputs": "Hi", "parameters": {"max_new_tokens": 2}})
    assert response.json()[0].keys() == {"generated_text"}
    assert (response.headers["x-generated-tokens"], response.headers["x-compute-characters"]) == ("2", "2")
    assert re.fullmatch(r"\d+", response.headers["x-total-time"])


def test_tokenize_gives_offsets_in_bytes(server):
    tokens = server.http.post("/tokenize", json={"inputs": "é cat"}).json()
    assert tokens[-1] == {"id": CAT, "text": " cat", "start": 2, "stop": 6}


def test_a_stream_has_no_done_and_resumes(server):
    def stream(**headers):
        body = {"inputs": "Hi", "parameters": {"max_new_tokens": 4, "do_sample": True, "details": True}}
        with server.http.stream("POST", "/generate_stream", json=body, headers=headers) as response:
            return list(frames(response))

    first = stream()
    assert [json.loads(data)["index"] for _, data in first] == [1, 2, 3, 4]
    assert stream(**{"last-event-id": first[1][0]}) == first[2:]


def translated(*arguments, **environment):
    flags = build_parser().parse_args(["serve", *arguments])
    notices = tgi_flags.translate(flags, environment)
    return read_settings(flags, environment), notices


def test_tgis_flags_and_variables():
    settings, notices = translated(
        "--num-shard=2", "--max-input-length=9", "--ngrok", MODEL_ID="m", PORT="80"
    )
    expected = {"model": "m", "tensor_parallel": 2, "max_input_tokens": 9, "port": 80}
    assert {name: getattr(settings, name) for name in expected} == expected
    assert notices == ["--ngrok is a TGI setting that has no effect here."]
    assert translated(PORT="80", DTYPE="x", HOSTNAME="box")[0] == translated()[0]
    assert translated("--model-id=m", REVISION="old")[0].revision == "old"
    with pytest.raises(StartupError, match="ROPE_FACTOR"):
        translated("--model-id=m", ROPE_FACTOR="2")
    with pytest.raises(StartupError, match="disagree"):
        translated("--model-id=m", "--model=n")
