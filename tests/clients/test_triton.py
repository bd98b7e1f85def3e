import json
import random
import struct
from contextlib import suppress

import numpy as np
import openai
import pytest
import torch
import transformers
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from gateway.api.kserve.tensors import Tensor
from tests.support import checkpoints
from tests.support.processes import Server, free_port
from tests.support.streams import chunks, frames, together
from tests.support.triton import connect, is_final, open_stream, streamed, tensors
from tests.support.waiting import wait_until
from tokenline.errors import InvalidRequest

IDS = [checkpoints.EOS, 17250]
ENDLESS = {"input_ids": IDS, "input_lengths": 2, "request_output_len": 30000, "streaming": True}


def native(server, **body):
    return server.client.generate(**{"prompt": IDS, "max_tokens": 6, "temperature": 0, **body})["choices"]


@pytest.mark.parametrize("protocol", [http, grpc])
def test_health_metadata_and_plain_inference(server, protocol):
    as_json = {"as_json": True} if protocol is grpc else {}
    with connect(server, protocol) as client:
        assert client.is_server_live() and client.is_server_ready() and not client.is_model_ready("other")
        assert "statistics" in client.get_server_metadata(**as_json)["extensions"]
        for name in (server.model, "ensemble", "tensorrt_llm", "fastertransformer"):
            config = client.get_model_config(name, **as_json)
            declared = client.get_model_metadata(name, "1", **as_json)["inputs"]
            assert [one["name"] for one in config.get("config", config)["input"]] == [
                one["name"] for one in declared
            ]

        def successes():
            (report,) = client.get_inference_statistics("ensemble", **as_json)["model_stats"]
            return int(report["inference_stats"]["queue"].get("count", 0))

        before, (expected,) = successes(), native(server)
        inputs = tensors(protocol, text_input="Hi", max_tokens=6, bad_words="", stop_words="", stream=True)
        assert client.infer("ensemble", inputs).as_numpy("text_output").tolist() == [
            f"Hi{expected['text']}".encode()
        ]
        assert successes() == before + 1

        inputs = tensors(
            protocol,
            input_ids=[[*IDS, 0], [5, 6, 7]],
            input_lengths=[[2], [3]],
            request_output_len=[[6], [1]],
        )
        result = client.infer("tensorrt_llm", inputs, outputs=[protocol.InferRequestedOutput("output_ids")])
        first, second = result.as_numpy("output_ids")[:, 0].tolist()
        assert (
            first == IDS + expected["token_ids"]
            and second[4:] == [-1] * 4
            and result.as_numpy("sequence_length") is None
        )

        with pytest.raises(InferenceServerException, match="`lora_task_id` is not supported"):
            client.infer("ensemble", tensors(protocol, text_input="Hi", lora_task_id=3))
        with pytest.raises(InferenceServerException, match="`runtime_top_p`"):
            client.infer("tensorrt_llm", tensors(protocol, input_ids=IDS, runtime_top_p=1.5))


def test_the_stock_clients_request_streams_new_tokens(server):
    defaults = {"beam_width": 1, "pad_id": 0, "runtime_top_k": 1, "runtime_top_p": 0.0, "temperature": 1.0}
    (expected,) = native(server)
    tokens = expected["token_ids"]

    def run(**more):
        results = streamed(server, "tensorrt_llm", **ENDLESS | defaults | {"request_output_len": 6} | more)
        return [result.as_numpy("output_ids")[0, 0].tolist() for result in results]

    assert run() == [[token] for token in tokens]
    assert run(end_id=tokens[2]) == [tokens[:1], tokens[1:2], []]
    assert run(stop_words_list=[[tokens[1:3], [2, -1]]]) == [[token] for token in tokens[:3]]
    assert run(bad_words_list=[[tokens[1:3], [2, -1]]])[2] != tokens[2:3]


def test_beams_stream_as_snapshots(server):
    results = streamed(
        server,
        "tensorrt_llm",
        **ENDLESS | {"request_output_len": 6, "beam_width": 3, "return_log_probs": True},
    )
    assert [result.as_numpy("output_ids").shape for result in results] == [
        (1, 3, step + 1) for step in range(6)
    ]
    expected = native(server, beam_width=3, n=3, ignore_eos=True)
    assert results[-1].as_numpy("output_ids")[0].tolist() == [choice["token_ids"] for choice in expected]
    assert results[-1].as_numpy("cum_log_probs")[0] == pytest.approx(
        [6 * choice["score"] for choice in expected]
    )


def test_an_error_and_a_stop_each_leave_the_stream_open(server):
    with connect(server) as client:
        results = open_stream(client)
        client.async_stream_infer("tensorrt_llm", tensors(input_ids=[10**6]), request_id="bad")
        assert "[request id: bad]" in str(results.get(timeout=60))
        client.async_stream_infer("tensorrt_llm", tensors(**ENDLESS), request_id="7")
        assert not is_final(results.get(timeout=60))
        stop = tensors(input_ids=[-5], input_lengths=0, request_output_len=0, stop=True)
        client.async_stream_infer("tensorrt_llm", stop, request_id="7")
    assert sum(map(is_final, results.queue)) == 2 and results.qsize() < 30000
    server.wait_until_idle()


def test_cancelling_the_call_cancels_its_requests(server):
    with connect(server) as client:
        results = open_stream(client)
        client.async_stream_infer("tensorrt_llm", tensors(**ENDLESS))
        results.get(timeout=60)
        (request_id,) = server.redis.zrange("tokenline:active:interactive", -1, -1)
        client.stop_stream(cancel_requests=True)
    wait_until(lambda: server.redis.hget(f"tokenline:request:{request_id}", "state") == "cancelled")


def test_junk_gets_a_default_and_an_overrun_a_cap_each_with_a_warning(server):
    results = streamed(
        server, "ensemble", text_input="Hi", max_tokens=1936311911, temperature=1.85e31, stream=True
    )
    assert (
        len(results) == 16
        and "`max_tokens` is 1936311911" in results[0].get_response().parameters["warning"].string_param
    )
    with connect(server) as client:
        inputs = tensors(input_ids=IDS, request_output_len=50000, end_id=native(server)[0]["token_ids"][0])
        assert (
            "capped at the 32766"
            in client.infer("tensorrt_llm", inputs).get_response().parameters["warning"].string_param
        )


def test_one_seed_gives_one_text_in_every_dialect(server):
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    prompt = "user: Hi\nassistant:"

    def sse(route, body):
        with server.http.stream("POST", route, json=body) as response:
            return [json.loads(data) for _, data in frames(response)]

    def every_way(seed):
        shared = {"seed": seed, "top_k": 50, "temperature": 2.0}
        ours = shared | {"max_tokens": 8}
        tgi = {"inputs": prompt, "parameters": shared | {"max_new_tokens": 8}}
        triton = {"text_input": prompt, "max_tokens": 8, "random_seed": seed, "top_k": 50, "temperature": 2.0}
        triton["exclude_input_in_output"] = True
        response = {"model": server.model, "input": "Hi", "max_output_tokens": 8, "extra_body": shared}
        chat = ours | {"messages": [{"role": "user", "content": "Hi"}]}
        return {
            server.client.generate(prompt=prompt, **ours)["choices"][0]["text"],
            server.http.post("/v1/completions", json=ours | {"prompt": prompt}).json()["choices"][0]["text"],
            "".join(
                chunk["choices"][0]["delta"]["content"]
                for chunk in chunks(server, "/v1/chat/completions", chat)
            ),
            server.http.post("/generate", json=tgi).json()["generated_text"],
            "".join(event["token"]["text"] for event in sse("/generate_stream", tgi)),
            server.http.post("/v2/models/ensemble/generate", json=triton).json()["text_output"],
            "".join(
                e["text_output"]
                for e in sse("/v2/models/ensemble/generate_stream", triton | {"stream": True})
            ),
            "".join(
                r.as_numpy("text_output")[0].decode()
                for r in streamed(server, "ensemble", **triton, stream=True)
            ),
            sdk.responses.create(**response).output_text,
            "".join(getattr(event, "delta", "") for event in sdk.responses.create(**response, stream=True)),
        }

    texts = together(every_way, range(5))
    assert list(map(len, texts)) == [1] * 5 and len(set().union(*texts)) == 5


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_the_fastertransformer_sample_streams(family, tmp_path):
    model = checkpoints.GPT2
    if family == "gptj":
        sizes = checkpoints.VARIANTS["gptj"][1] | {"vocab_size": 50400}
        model = checkpoints.save(tmp_path / "model", checkpoints.random_model("gptj", sizes))
        transformers.AutoTokenizer.from_pretrained(checkpoints.GPT2).save_pretrained(model)
    prompts = [random.Random(row).choices(range(27222), k=8) for row in range(8)]
    each = {"input_lengths": 8, "request_output_len": 40, "start_id": 50256, "end_id": 50256, "beam_width": 1}
    each |= {"runtime_top_k": 1, "runtime_top_p": 0.0, "beam_search_diversity_rate": 0.0, "temperature": 1.0}
    each |= {"len_penalty": 1.0, "repetition_penalty": 1.0, "random_seed": 0, "is_return_log_probs": True}
    inputs = tensors(
        integers=np.uint32, input_ids=prompts, **{name: [[value]] * 8 for name, value in each.items()}
    )
    inputs += tensors(stop_words_list=[[[0], [-1]]] * 8, bad_words_list=[[[0], [-1]]] * 8)
    with Server(tmp_path, model=model, threads=2, grpc_port=free_port()) as server, connect(server) as client:
        results = open_stream(client)
        client.async_stream_infer("fastertransformer", inputs)
        client.stop_stream()
    steps = list(results.queue)
    assert [step.as_numpy("sequence_length").max() for step in steps] == list(range(9, 49))
    final = steps[-1].as_numpy("output_ids")
    assert (final.shape, final.dtype, final[:, 0, :8].tolist()) == ((8, 1, 48), np.uint32, prompts)
    assert all((step.as_numpy("output_ids")[:, :, :9] == final[:, :, :9]).all() for step in steps)
    logits = transformers.AutoModelForCausalLM.from_pretrained(model)(torch.tensor(prompts)).logits[:, -1]
    assert steps[0].as_numpy("cum_log_probs")[:, 0] == pytest.approx(
        logits.log_softmax(-1).amax(-1).tolist(), abs=0.2
    )


def test_any_bytes_give_a_tensor_or_a_clear_error():
    rng, parsed = random.Random(0), 0
    for _ in range(3000):
        raw = struct.pack("<I", rng.choice([0, 2, 2**32 - 1]))[: rng.randint(0, 4)] + rng.randbytes(
            rng.choice([0, 2, 4])
        )
        shape = tuple(rng.choices([-1, 0, 1, 2, 2**62], k=rng.randint(0, 2)))
        with suppress(InvalidRequest):
            tensor = Tensor.from_raw(
                "x", rng.choice(["BYTES", "INT32", "UINT16", "UINT64", "NOPE"]), shape, raw
            )
            assert tensor.raw() == raw
            parsed += 1
    assert parsed > 50


def test_triton_grpc_error_ends_the_stream_with_a_status(server):
    with connect(server) as client:
        results = open_stream(client, {"triton_grpc_error": "true"})
        client.async_stream_infer("ensemble", tensors(text_input="Hi", top_p=7.0))
        assert results.get(timeout=60).status() == "StatusCode.INVALID_ARGUMENT"
