"""A load generator and an evaluation harness. `make test-clients` runs this file."""

import json

import pytest

from tests.support.external_clients import API_KEY, CLIENTS, IsolatedClient
from tests.support.openai_api import complete

QUESTION = "The capital of Norway is"
CHOICES = ["Oslo", "Bergen"]
TASKS = {
    "scored": {"output_type": "multiple_choice", "doc_to_choice": CHOICES, "doc_to_target": 0},
    "generated": {
        "output_type": "generate_until",
        "doc_to_target": "Oslo",
        "generation_kwargs": {"until": ["."]},
    },
}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm_measures_every_request(scripted_server, tmp_path, route):
    scripted_server.script("Twelve bytes, and more")
    client = IsolatedClient(scripted_server, tmp_path)
    client.run(
        *(CLIENTS / "eval/bin/guidellm", "run", "--disable-progress"),
        *(
            "--backend",
            f"kind=openai_http,target={scripted_server.url},request_format={route},api_key={API_KEY}",
        ),
        *("--tokenizer", f"kind=huggingface_auto,model={scripted_server.model}"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=12"),
        *("--profile", "kind=synchronous", "--constraint", "kind=max_requests,count=3"),
        *("--output", "kind=json,path=report.json"),
    )
    (benchmark,) = json.loads((client.workspace / "report.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    replies = [
        (request["output"], request["output_tokens"]) for request in benchmark["requests"]["successful"]
    ]
    assert replies == [("Twelve bytes", 12)] * 3


def test_lm_eval_scores_and_generates(scripted_server, tmp_path):
    scripted_server.script("Oslo. And more")
    client = IsolatedClient(scripted_server, tmp_path)
    (client.workspace / "questions.jsonl").write_text(json.dumps({"question": QUESTION}))
    dataset = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    for name, task in TASKS.items():
        task = task | dataset | {"task": name, "test_split": "test", "doc_to_text": "question"}
        (client.workspace / f"{name}.yaml").write_text(json.dumps(task))
    model = f"model=scripted,base_url={scripted_server.url}/v1/completions,tokenizer={scripted_server.model}"
    client.run(
        *(CLIENTS / "eval/bin/lm_eval", "--model", "local-completions", "--model_args", model),
        *("--include_path", ".", "--tasks", ",".join(TASKS), "--log_samples", "--output_path", "results"),
    )

    def sample_of(task):
        (path,) = client.workspace.glob(f"results/*/samples_{task}_*.jsonl")
        return json.loads(path.read_text())

    def loglikelihood(choice):
        reply = complete(scripted_server, prompt=f"{QUESTION} {choice}", echo=True, logprobs=0, max_tokens=0)
        # Each byte is a token.
        return sum(reply["choices"][0]["logprobs"]["token_logprobs"][-len(f" {choice}") :])

    assert (sample_of("generated")["filtered_resps"], sample_of("generated")["exact_match"]) == (["Oslo"], 1)
    scores = [float(score) for score, _ in sample_of("scored")["filtered_resps"]]
    assert scores == [loglikelihood(choice) for choice in CHOICES] and max(scores) < 0
