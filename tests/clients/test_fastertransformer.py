"""The request of FasterTransformer's streaming sample, with the real tritonclient."""

import random

import numpy as np
import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.processes import Server, free_port
from tests.support.triton import connect, open_stream, tensors

PROMPTS = [random.Random(row).choices(range(27222), k=8) for row in range(8)]
FOR_EACH_ROW = {
    "input_lengths": 8,
    "request_output_len": 40,
    "start_id": 50256,
    "end_id": 50256,
    "beam_width": 1,
    "runtime_top_k": 1,
    "runtime_top_p": 0.0,
    "beam_search_diversity_rate": 0.0,
    "temperature": 1.0,
    "len_penalty": 1.0,
    "repetition_penalty": 1.0,
    "random_seed": 0,
    "is_return_log_probs": True,
}


def assert_the_sample_streams(server):
    columns = {name: [[value]] * 8 for name, value in FOR_EACH_ROW.items()}
    no_words = [[[0], [-1]]] * 8
    inputs = tensors(integers=np.uint32, input_ids=PROMPTS, **columns)
    inputs += tensors(stop_words_list=no_words, bad_words_list=no_words)
    with connect(server) as client:
        results = open_stream(client)
        client.async_stream_infer("fastertransformer", inputs)
        client.stop_stream()

    steps = list(results.queue)
    assert [step.as_numpy("sequence_length").max() for step in steps] == list(range(9, 49))
    final = steps[-1].as_numpy("output_ids")
    assert (final.shape, final.dtype, final[:, 0, :8].tolist()) == ((8, 1, 48), np.uint32, PROMPTS)
    assert all((step.as_numpy("output_ids")[:, :, :9] == final[:, :, :9]).all() for step in steps)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(server.model, dtype=torch.float32)
    greedy_logprobs = oracle(torch.tensor(PROMPTS)).logits[:, -1].log_softmax(-1).amax(-1)
    assert steps[0].as_numpy("cum_log_probs")[:, 0] == pytest.approx(greedy_logprobs.tolist(), abs=0.2)


def test_the_sample_streams(server):
    assert_the_sample_streams(server)


@pytest.mark.slow
def test_the_sample_streams_from_gpt2(tmp_path):
    with Server(tmp_path, model=checkpoints.GPT2, threads=2, grpc_port=free_port()) as server:
        assert_the_sample_streams(server)


@pytest.mark.slow
def test_the_sample_streams_from_gptj_whose_vocabulary_is_larger_than_its_tokenizers(tmp_path):
    family, sizes = checkpoints.VARIANTS["gptj"]
    model = checkpoints.random_model(family, sizes | {"vocab_size": 50400})
    folder = checkpoints.save(tmp_path / "model", model)
    transformers.AutoTokenizer.from_pretrained(checkpoints.GPT2).save_pretrained(folder)
    with Server(tmp_path, model=folder, threads=2, grpc_port=free_port()) as server:
        assert_the_sample_streams(server)
