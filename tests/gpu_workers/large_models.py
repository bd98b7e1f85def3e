"""Real checkpoints that are too large for the other suites: `make test-models`."""

import json
import os
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from tests.gpu_workers.test_configs import check_is_understood
from tests.support.engines import all_logits, generate, job, load
from tests.support.processes import GatedServer
from tests.support.waiting import wait_until
from tokenline.runtime.model_files import ModelFiles

pytestmark = pytest.mark.timeout(1800)
GRANITE, SMOL3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
each_model = pytest.mark.parametrize("name", [GRANITE, SMOL3])
CONFIGS = sorted(Path(os.environ["CONFIGS"]).glob("*.json")) if "CONFIGS" in os.environ else []


@each_model
def test_its_config_is_understood(name, caplog):
    check_is_understood(ModelFiles(name).config, caplog, tolerance=1e-3)


@pytest.mark.parametrize("path", [path for path in CONFIGS if "model_type" in path.read_text()], ids=str)
def test_another_config_is_understood(path, caplog):
    check_is_understood(json.loads(path.read_text()), caplog, tolerance=1e-3)


def oracle_logprobs(name, tokens, dtype):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


@each_model
def test_it_is_closer_to_transformers_in_float32_than_transformers_in_bf16_is(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("The three primary colours are red,")
    runner = load(name, threads=2)
    (output,), _ = generate(runner, [job(prompt, 56, temperature=0)])
    tokens = prompt + [token for token, _, _ in output]
    logprobs = {"ours": all_logits(runner, tokens).log_softmax(-1)}
    del runner
    logprobs["bf16"] = oracle_logprobs(name, tokens, torch.bfloat16)
    if name == GRANITE:
        logprobs["reference"] = all_logits(load(name, backend="reference", threads=2), tokens).log_softmax(-1)
    best = oracle_logprobs(name, tokens, torch.float32).topk(5)
    errors = {
        kind: (one.gather(1, best.indices) - best.values).abs().mean() for kind, one in logprobs.items()
    }
    print(f"{name}: the mean errors of the top five logprobs are {errors}")
    assert errors["ours"] < errors["bf16"] and errors.get("reference", 0) < 1e-3


@each_model
def test_it_chats_outlives_its_worker_and_takes_little_more_memory_than_its_weights(name, tmp_path):
    def chat(question, **options):
        messages = [{"role": "user", "content": question}]
        return {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}, **options}

    with GatedServer(tmp_path, model=name, threads=2, speculate=0) as server:
        assert server.client.status()["deterministic"]
        question = chat("What is the capital of France? Answer in one word.", max_tokens=100, temperature=0)
        (answer,) = server.client.generate(**question)["choices"]
        assert "Paris" in answer["text"] and answer["finish_reason"] == "stop"

        story = chat("Tell me a story.", max_tokens=24, seed=1, background=True)
        unbroken = server.client.generate(**story)["choices"]
        with server.steps.held():
            request_id = server.client.submit(**story)
            server.steps.allow(8)
            wait_until(lambda: server.log_length(request_id) > 4)
            server.signal(server.pid("worker"))
        list(server.client.events(request_id))
        assert server.client.get(request_id)["choices"] == unbroken and "Lost the worker" in server.log

        processes = [psutil.Process(server.process.pid), *server.children()]
        resident = sum(process.memory_info().rss for process in processes)
        stored = sum(path.stat().st_size for path in ModelFiles(name).weights())
        print(f"{name}: {resident / 1e9:.2f} GB resident, {stored / 1e9:.2f} GB stored; {answer['text']!r}")
        assert resident < 1.15 * stored + 1e9
