"""Scoring a reply gives the logprobs that it was generated with, on the real kernels."""

import pytest

from tests.support.openai_api import complete
from tests.support.triton import connect, streamed, tensors
from tests.support.waiting import wait_until

PROMPT = [100, 200, 300, 400, 500] * 8
MODES = {
    "sampled": {"temperature": 1.3, "top_p": 0.9, "seed": 1, "n": 2},
    "penalised": {"seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    # It repeats one token, so its drafts are accepted.
    "speculated": {"temperature": 0, "logit_bias": {"300": 100}},
}


@pytest.mark.parametrize("mode", MODES)
def test_scoring_a_reply_gives_the_bits_that_it_was_generated_with(server, mode):
    complete(server, prompt=PROMPT, max_tokens=1)
    server.wait_until_idle()
    drafts_before = server.stages("worker")[0]["right_guesses"]
    options = {"max_tokens": 24, "ignore_eos": True, "logprobs": 3, "return_token_ids": True}
    reply = complete(server, prompt=PROMPT, **options, **MODES[mode])
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
    if mode == "speculated":
        wait_until(lambda: server.stages("worker")[0]["right_guesses"] > drafts_before)
    for choice in reply["choices"]:
        generated = choice["logprobs"]
        token_ids = choice["prompt_token_ids"] + choice["token_ids"]
        scored = complete(server, prompt=token_ids, max_tokens=1, prompt_logprobs=3)
        assert scored["system_fingerprint"] == reply["system_fingerprint"]
        positions = scored["choices"][0]["prompt_logprobs"][len(PROMPT) :]
        own = [entries[str(token)] for token, entries in zip(choice["token_ids"], positions, strict=True)]
        assert [entry["logprob"] for entry in own] == generated["token_logprobs"]
        for entries, top_logprobs in zip(positions, generated["top_logprobs"], strict=True):
            by_rank = sorted(entries.values(), key=lambda entry: entry["rank"])
            assert [entry["logprob"] for entry in by_rank] == sorted(top_logprobs.values(), reverse=True)
        assert max(entry["rank"] for entry in own) > 4

        (echoed,) = complete(server, prompt=token_ids, max_tokens=0, echo=True, logprobs=3)["choices"]
        for name in ("token_logprobs", "top_logprobs"):
            assert echoed["logprobs"][name][len(PROMPT) :] == generated[name]


@pytest.mark.parametrize("prompt", ["Hi there", "<|endoftext|>Hi<|endoftext|> there"])
def test_echo_leaves_out_only_the_bos_that_the_tokenizer_added(server, prompt):
    (choice,) = complete(server, prompt=prompt, max_tokens=0, echo=True, logprobs=0)["choices"]
    assert choice["text"] == prompt
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert all(map(prompt.startswith, tokens[1:], offsets[1:]))


def test_grpc_has_the_fingerprint_in_every_response(server):
    inputs = {"text_input": "Hi", "max_tokens": 2}
    with connect(server) as client:
        results = [client.infer("ensemble", tensors(**inputs))]
    results += streamed(server, "ensemble", stream=True, **inputs)
    fingerprints = {one.get_response().parameters["tokenline_fingerprint"].string_param for one in results}
    assert fingerprints == {complete(server)["system_fingerprint"]}
