"""A multimodal model's language model, through a real server."""

import json
import re

import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.processes import Server
from tests.support.small_tokenizers import byte_level_tokenizer

EOS, WORD, IMAGE = 1, 258, 259
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}:"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As published: no EOS in the config, a template for the processor, and an id that has no logit."""
    folder = tmp_path_factory.mktemp("gemma")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = checkpoints.small_config(*checkpoints.VARIANTS["gemma3"]).to_dict()
    text |= {"vocab_size": IMAGE, "eos_token_id": EOS, "final_logit_softcapping": None}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    oracle = checkpoints.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    content = json.loads((folder / "config.json").read_text())
    del content["text_config"]["eos_token_id"]
    tokenizer = byte_level_tokenizer(["<pad>", "<eos>"])
    tokenizer.add_special_tokens(["<pad>", "<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {WORD: {"content": "word", "special": False}, IMAGE: {"content": "<image>", "special": True}}
    for name, file_content in {
        "config.json": content,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "added_tokens_decoder": added,
        },
        "chat_template.json": {"chat_template": TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(file_content))
    return folder, oracle, tokenizer


@pytest.fixture(scope="module")
def http(gemma, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), model=gemma[0], kv_cache_tokens=4096) as server:
        yield server.http


def chat(http, **body):
    response = http.post("/v1/chat/completions", json={"messages": HELLO, "temperature": 0} | body)
    assert response.is_success, response.text
    return response.json()["choices"][0]


def test_a_chat_has_the_logprobs_of_transformers(gemma, http):
    _, oracle, tokenizer = gemma
    with torch.no_grad():
        expected = oracle(torch.tensor([tokenizer.encode("Hello:").ids])).logits[0, -1].log_softmax(-1)
    (entry,) = chat(http, max_tokens=1, logprobs=True, top_logprobs=5)["logprobs"]["content"]
    logprobs = [alternative["logprob"] for alternative in entry["top_logprobs"]]
    assert logprobs == pytest.approx(expected.topk(5).values.tolist(), abs=0.08)


def test_the_default_eos_ends_a_reply_and_a_grammar(http):
    assert chat(http, max_tokens=3, logit_bias={EOS: 100})["finish_reason"] == "stop"
    choice = chat(http, max_tokens=20, structured_outputs={"regex": "[a-z]{6}"}, logit_bias={WORD: 100})
    assert choice["finish_reason"] == "stop" and re.fullmatch("word[a-z]{2}", choice["message"]["content"])


def test_a_token_that_only_the_tokenizer_has_is_refused(http):
    response = http.post("/v1/completions", json={"prompt": "<image>"})
    assert response.status_code == 400 and f"token id {IMAGE}" in response.text


@pytest.mark.parametrize(
    ("route", "part", "words"),
    [
        ("/v1/chat/completions", {"type": "image_url", "image_url": {"url": "data:,"}}, "Images"),
        ("/v1/chat/completions", {"type": "input_audio", "input_audio": {"data": ""}}, "Audio clips"),
        ("/v1/requests", {"type": "video_url", "video_url": {"url": "data:,"}}, "Videos"),
        ("/v1/requests", {"type": "file", "file": {"file_data": ""}}, "Files"),
        ("/v1/responses", {"type": "input_image", "image_url": "data:," + "A" * 3_000_000}, "Images"),
        ("/v1/responses", {"type": "input_file", "file_data": ""}, "Files"),
    ],
)
def test_a_part_that_is_not_text_is_refused_by_name(http, route, part, words):
    field, text_type = ("input", "input_text") if route == "/v1/responses" else ("messages", "text")
    content = [{"type": text_type, "text": "What is this?"}, part]
    response = http.post(route, json={field: [{"role": "user", "content": content}]})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, f"{field}[0].content")
    assert f"{words} are not supported, and part 1 is of type `{part['type']}`" in error["message"]
