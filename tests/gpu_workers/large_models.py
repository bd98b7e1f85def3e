"""Real checkpoints that are too large for the other suites: `make test-models`."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from tests.gpu_workers.test_configs import check_is_understood
from tests.support.engines import generate, job, load
from tests.support.processes import GatedServer
from tests.support.waiting import wait_until
from tokenline.runtime.model_files import ModelFiles

pytestmark = pytest.mark.timeout(1800)
# With the limits that docs/models.md states.
LOGPROB_TOLERANCE = {"ibm-granite/granite-3.1-1b-a400m-instruct": 0.2, "HuggingFaceTB/SmolLM3-3B": 0.1}
each_model = pytest.mark.parametrize("name", LOGPROB_TOLERANCE)
CONFIGS = sorted(Path(os.environ["CONFIGS"]).glob("*.json")) if "CONFIGS" in os.environ else []


@each_model
def test_its_config_is_understood(name, caplog):
    check_is_understood(ModelFiles(name).config, caplog, tolerance=1e-3)


@pytest.mark.parametrize("path", [path for path in CONFIGS if "model_type" in path.read_text()], ids=str)
def test_another_config_is_understood(path, caplog):
    values = json.loads(path.read_text())
    values.pop("quantization_config", None)
    check_is_understood(values, caplog, tolerance=1e-3)


@each_model
def test_it_matches_transformers(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name).encode("The three primary colours are red,")
    (output,), _ = generate(load(name, threads=2), [job(prompt, 32, temperature=0, top_logprobs=5)])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + [token for token, _, _ in output]])).logits[0]
    errors = [
        abs(value - row[other].item())
        for (token, logprob, top), row in zip(output, logits[len(prompt) - 1 :].log_softmax(-1), strict=False)
        for other, value in [(token, logprob), *top]
    ]
    print(f"{name}: the largest error of a logprob is {max(errors):.3f}")
    assert max(errors) < LOGPROB_TOLERANCE[name]


@each_model
def test_it_chats_outlives_its_worker_and_takes_little_more_memory_than_its_weights(name, tmp_path):
    def chat(question, **options):
        messages = [{"role": "user", "content": question}]
        return {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}, **options}

    with GatedServer(tmp_path, model=name, threads=2, speculate=0) as server:
        assert server.client.status()["deterministic"]
        question = chat("What is the capital of France?", max_tokens=40, temperature=0)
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

        resident = sum(child.memory_info().rss for child in server.children())
        stored = sum(path.stat().st_size for path in ModelFiles(name).weights())
        print(f"{name}: {resident / 1e9:.2f} GB resident, {stored / 1e9:.2f} GB stored; {answer['text']!r}")
        assert resident < 1.15 * stored + 1e9
