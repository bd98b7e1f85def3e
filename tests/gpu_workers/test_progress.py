"""Every back end shows the watchdog its progress inside a step."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.sampling.interface import SamplerInput
from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, load

NUM_LAYERS = 3
SIZES = checkpoints.ONE_LAYER | {"num_hidden_layers": NUM_LAYERS}
FALLBACK_SIZES = {
    "vocab_size": 311,
    "hidden_size": 48,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
}


def load_random(folder, family="llama", sizes=SIZES, **settings):
    return load(checkpoints.save(folder, checkpoints.random_model(family, sizes)), **settings).executor


def prompt_batch(num_tokens):
    batch = Batch()
    batch.add_chunk([5] * num_tokens, 0, list(range(blocks_for(num_tokens))), num_logits=1)
    return batch


def progress_of(executor, method, argument):
    before = executor.count_progress()
    method(argument)
    return executor.count_progress() - before


@pytest.mark.parametrize(
    "options",
    [
        *({"backend": backend} for backend in [*CPU_BACKENDS, "reference"]),
        {"threads": 2},
        {"family": "gpt_neox", "sizes": FALLBACK_SIZES | {"intermediate_size": 72}},
        {"family": "bloom", "sizes": FALLBACK_SIZES},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_each_layer_and_each_sampled_row_counts(options, tmp_path):
    executor = load_random(tmp_path, **options)
    assert progress_of(executor, executor.forward, prompt_batch(4)) >= NUM_LAYERS
    rows = [SamplerInput(row=0, temperature=1.0, uniform=0.5)] * 5
    assert progress_of(executor, executor.sample, rows) == 5


@pytest.mark.parametrize(
    "options",
    [{"backend": "reference"}, {"family": "gpt_neox", "sizes": FALLBACK_SIZES}],
    ids=["ours", "fallback"],
)
def test_in_pytorch_each_sequences_attention_counts(options, tmp_path):
    executor = load_random(tmp_path, **options)
    batch = Batch()
    for block in range(100):
        batch.add_chunk([5], 0, [block], num_logits=1)
    assert progress_of(executor, executor.forward, batch) >= 100 * NUM_LAYERS


def test_another_thread_sees_the_count_rise_during_one_native_call(tmp_path):
    executor = load_random(tmp_path)
    batch = prompt_batch(384)
    per_step = progress_of(executor, executor.forward, batch)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(10_000):
            step = pool.submit(executor.forward, batch)
            while not step.done():
                if executor.count_progress() % per_step:
                    return
    pytest.fail("the count rose only between steps")


@pytest.mark.slow
def test_on_cuda_a_layer_counts_when_launched_and_when_the_device_reaches_it(tmp_path, monkeypatch):
    executor, counts_while_waiting = load_random(tmp_path, device="cuda"), []
    monkeypatch.setattr(
        "gpu_workers.backends.cuda.executor.mark_progress",
        lambda device: lambda: counts_while_waiting.append(executor.count_progress()),
    )
    executor.graphs = {}
    assert progress_of(executor, executor.forward, prompt_batch(2)) > NUM_LAYERS and not counts_while_waiting
    executor.sample([])
    assert len(set(counts_while_waiting)) == NUM_LAYERS
