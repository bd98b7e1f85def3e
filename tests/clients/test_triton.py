import json
import random
import struct
from contextlib import suppress

import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

from gateway.api.kserve.tensors import Tensor
from tests.support import checkpoints
from tests.support.openai_api import complete, sdk
from tests.support.request_records import active_request, state_of
from tests.support.streams import chunks, frames, together
from tests.support.triton import connect, is_final, open_stream, streamed, tensors
from tests.support.waiting import wait_until
from tokenline.errors import InvalidRequest

IDS = [checkpoints.EOS, 17250]
STREAMING = {"input_ids": IDS, "input_lengths": 2, "request_output_len": 6, "streaming": True}


def native(server, **body):
    return server.client.generate(**{"prompt": IDS, "max_tokens": 6, "temperature": 0, **body})["choices"]


@pytest.mark.parametrize("protocol", [http, grpc])
def test_health_metadata_and_plain_inference(server, protocol):
    as_json = {"as_json": True} if protocol is grpc else {}
    with connect(server, protocol) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("ensemble") and not client.is_model_ready("other")
        assert "statistics" in client.get_server_metadata(**as_json)["extensions"]
        for name in (server.model, "ensemble", "tensorrt_llm", "fastertransformer"):
            config = client.get_model_config(name, **as_json)
            declared = client.get_model_metadata(name, "1", **as_json)["inputs"]
            configured = config.get("config", config)["input"]
            assert declared and [one["name"] for one in configured] == [one["name"] for one in declared]

        def successes():
            (report,) = client.get_inference_statistics("ensemble", **as_json)["model_stats"]
            return int(report["inference_stats"]["queue"].get("count", 0))

        before = successes()
        (expected,) = native(server)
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
        assert first == IDS + expected["token_ids"]
        assert second[:3] == [5, 6, 7] and second[4:] == [-1] * 4
        assert result.as_numpy("sequence_length") is None

        with pytest.raises(InferenceServerException, match="`lora_task_id` is not supported"):
            client.infer("ensemble", tensors(protocol, text_input="Hi", lora_task_id=3))
        with pytest.raises(InferenceServerException, match="`runtime_top_p`"):
            client.infer("tensorrt_llm", tensors(protocol, input_ids=IDS, runtime_top_p=1.5))


def test_the_stock_clients_request_streams_new_tokens(server):
    defaults = {"beam_width": 1, "pad_id": 0, "runtime_top_k": 1, "runtime_top_p": 0.0, "temperature": 1.0}
    (expected,) = native(server)
    tokens = expected["token_ids"]

    def run(**more):
        results = streamed(server, "tensorrt_llm", **STREAMING | defaults | more)
        return [result.as_numpy("output_ids")[0, 0].tolist() for result in results]

    assert run() == [[token] for token in tokens]
    assert run(end_id=tokens[2]) == [tokens[:1], tokens[1:2], []]
    assert run(stop_words_list=[[tokens[1:3], [2, -1]]]) == [[token] for token in tokens[:3]]
    first, second, (third,), *_ = run(bad_words_list=[[tokens[1:3], [2, -1]]])
    assert first + second == tokens[:2] and third != tokens[2]


def test_beams_stream_as_snapshots(server):
    results = streamed(server, "tensorrt_llm", **STREAMING, beam_width=3, return_log_probs=True)
    shapes = [result.as_numpy("output_ids").shape for result in results]
    assert shapes == [(1, 3, length) for length in range(1, 7)]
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

        with server.steps.held():
            client.async_stream_infer("tensorrt_llm", tensors(**STREAMING), request_id="7")
            server.steps.allow(1)
            assert not is_final(results.get(timeout=60))
            server.wait_for_sequences(1)
            stop = tensors(input_ids=[-5], input_lengths=0, request_output_len=0, stop=True)
            client.async_stream_infer("tensorrt_llm", stop, request_id="7")
            # One answers the stop, and one ends the request.
            assert is_final(results.get(timeout=60)) and is_final(results.get(timeout=60))
            server.wait_until_idle()

        client.async_stream_infer("tensorrt_llm", tensors(**STREAMING))
    assert list(map(is_final, results.queue)) == [False] * 5 + [True]


def test_cancelling_the_call_cancels_its_requests(server):
    with connect(server) as client, server.steps.held():
        results = open_stream(client)
        client.async_stream_infer("tensorrt_llm", tensors(**STREAMING))
        server.steps.allow(1)
        assert not is_final(results.get(timeout=60))
        request_id = active_request(server)
        client.stop_stream(cancel_requests=True)
        wait_until(lambda: state_of(server, request_id) == "cancelled")


def warning_of(result):
    return result.get_response().parameters["warning"].string_param


def test_junk_gets_a_default_and_an_overrun_a_cap_each_with_a_warning(server):
    junk = {"max_tokens": 1936311911, "temperature": 1.85e31}
    results = streamed(server, "ensemble", text_input="Hi", stream=True, **junk)
    assert len(results) == 16 and "`max_tokens` is 1936311911" in warning_of(results[0])

    first_token = native(server)[0]["token_ids"][0]
    with connect(server) as client:
        inputs = tensors(input_ids=IDS, request_output_len=50000, end_id=first_token)
        assert "capped at the 32766" in warning_of(client.infer("tensorrt_llm", inputs))


def texts_by_dialect(server, seed):
    def post(route, body):
        return server.http.post(route, json=body).json()

    def events(route, body):
        with server.http.stream("POST", route, json=body) as response:
            return [json.loads(data) for _, data in frames(response)]

    prompt = "user: Hi\nassistant:"
    sampling = {"top_k": 50, "temperature": 2.0}
    seeded = sampling | {"seed": seed}
    completion = seeded | {"prompt": prompt, "max_tokens": 8}
    chat = seeded | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    response = {"model": server.model, "input": "Hi", "max_output_tokens": 8, "extra_body": seeded}
    tgi = {"inputs": prompt, "parameters": seeded | {"max_new_tokens": 8}}
    triton = sampling | {"text_input": prompt, "max_tokens": 8, "random_seed": seed}
    triton["exclude_input_in_output"] = True

    responses = sdk(server).responses
    chat_chunks = chunks(server, "/v1/chat/completions", chat)
    response_events = list(responses.create(**response, stream=True))
    triton_events = events("/v2/models/ensemble/generate_stream", triton | {"stream": True})
    grpc_results = streamed(server, "ensemble", **triton, stream=True)
    return {
        "native": server.client.generate(**completion)["choices"][0]["text"],
        "completions": complete(server, **completion)["choices"][0]["text"],
        "chat stream": "".join(chunk["choices"][0]["delta"]["content"] for chunk in chat_chunks),
        "responses": responses.create(**response).output_text,
        "responses stream": "".join(getattr(event, "delta", "") for event in response_events),
        "tgi": post("/generate", tgi)["generated_text"],
        "tgi stream": "".join(event["token"]["text"] for event in events("/generate_stream", tgi)),
        "triton": post("/v2/models/ensemble/generate", triton)["text_output"],
        "triton stream": "".join(event["text_output"] for event in triton_events),
        "triton grpc": "".join(result.as_numpy("text_output")[0].decode() for result in grpc_results),
    }


def test_one_seed_gives_one_text_in_every_dialect(server):
    by_seed = together(lambda seed: texts_by_dialect(server, seed), range(5))
    for texts in by_seed:
        assert texts == dict.fromkeys(texts, texts["native"])
    assert len({texts["native"] for texts in by_seed}) == 5


def test_any_bytes_give_a_tensor_or_a_clear_error():
    rng = random.Random(0)
    parsed = 0
    for _ in range(3000):
        length_prefix = struct.pack("<I", rng.choice([0, 2, 2**32 - 1]))
        raw = length_prefix[: rng.randint(0, 4)] + rng.randbytes(rng.choice([0, 2, 4]))
        shape = tuple(rng.choices([-1, 0, 1, 2, 2**62], k=rng.randint(0, 2)))
        datatype = rng.choice(["BYTES", "INT32", "UINT16", "UINT64", "NOPE"])
        with suppress(InvalidRequest):
            assert Tensor.from_raw("x", datatype, shape, raw).raw() == raw
            parsed += 1
    assert parsed > 50


def test_triton_grpc_error_ends_the_stream_with_a_status(server):
    with connect(server) as client:
        results = open_stream(client, {"triton_grpc_error": "true"})
        client.async_stream_infer("ensemble", tensors(text_input="Hi", top_p=7.0))
        assert results.get(timeout=60).status() == "StatusCode.INVALID_ARGUMENT"
