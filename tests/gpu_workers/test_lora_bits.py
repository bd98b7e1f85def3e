"""A reply with an adapter has the same bits, whatever else happens."""

from dataclasses import replace

import pytest

from gpu_workers.loading import load_model
from gpu_workers.weights.store import WeightStore
from tests.support import hashed_models, quantized_models
from tests.support.adapters import hashed_adapter, loaded
from tests.support.engines import CPU_BACKENDS, all_logits, generate, job, load, run_jobs
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

PROMPT = [(index * 37 + 5) % 311 for index in range(53)]
JOBS = [
    job(PROMPT, 12, seed=1, top_logprobs=2),
    job(PROMPT[:7] * 4, 12, temperature=0, logit_bias=((5, 30.0),)),
    job(PROMPT[:35], 6, beam_width=3, temperature=0),
    job(PROMPT[:20], 2, prompt_logprobs=1, seed=2),
]


def three_adapters(runner, folder):
    kinds = [("", 16), ("", 3), ("1.", 21)]
    return [hashed_adapter(runner, folder / str(rank), only, rank=rank, seed=rank) for only, rank in kinds]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[("llama", {"backend": backend}) for backend in CPU_BACKENDS],
        ("qwen3_5_moe", {}),
        ("gemma4-moe", {}),
        ("gpt2", {"quantize": "int8"}),
        ("llama3", {"quantize": "int4"}),
    ],
)
def test_a_mixed_batch_gives_the_bits_of_each_alone(name, settings, tmp_path):
    model, settings = hashed_models.write_model(tmp_path, name), settings | {"weight_store": False}
    runner = load(model, **settings)
    jobs = [
        replace(one, adapter=adapter) for one in JOBS for adapter in (None, *three_adapters(runner, tmp_path))
    ]
    alone = [generate(runner, [one], num_speculative_tokens=0)[0][0] for one in jobs]
    assert len(set(map(repr, alone))) == len(jobs)
    assert generate(runner, jobs)[0] == alone
    assert (
        generate(load(model, **settings | {"threads": 3}), jobs[::-1], max_num_batched_tokens=23)[0]
        == alone[::-1]
    )
    assert generate(runner, jobs, max_loras=1)[0] == alone
    assert generate(runner, jobs, num_blocks=12)[0] == alone
    long_jobs = [job(PROMPT[:9], 50, one.adapter, seed=3) for one in jobs[:4]]
    outputs, stats = generate(runner, long_jobs, num_blocks=9)
    assert outputs == generate(runner, long_jobs)[0] and stats.preemptions
    outputs, stats = generate(runner, jobs[5:7])
    assert outputs == alone[5:7] and stats.accepted_draft_tokens


@pytest.mark.parametrize("name", ["gguf-mix", "awq", "gptq-act-order", "fp8-block"])
def test_on_quantized_files_the_kernels_agree_with_the_reference(name, tmp_path):
    source, logits = quantized_models.write(tmp_path, name), {}
    for backend in ("reference", "cpu"):
        runner = load(source, backend=backend, weight_store=False)
        handle = loaded(runner, hashed_adapter(runner, tmp_path / "lora"))
        logits[backend] = all_logits(runner, PROMPT, adapter_handle=handle)
    effect = (logits["cpu"] - all_logits(runner, PROMPT)).norm()
    assert (logits["cpu"] - logits["reference"]).norm() < 0.1 * effect


def test_the_prefix_cache_goes_by_content(hashed_model, tmp_path):
    runner = load(hashed_model, weight_store=False)
    first, same, other = (
        hashed_adapter(runner, tmp_path / name, seed=seed)
        for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    engine = runner.make_engine()
    for adapter, num_cached in [(first, 0), (None, 0), (other, 0), (same, 48)]:
        run_jobs(engine, [job(PROMPT, 1, adapter)])
        assert engine.scheduler.stats.cached_tokens == num_cached


def test_weights_from_the_store_take_adapters(tmp_path):
    model = hashed_models.write_model(tmp_path / "model", "gptj")
    settings = Settings(str(model), threads=1, kv_cache_tokens=1024, weight_store_dir=tmp_path / "store")
    private = load(model, weight_store=False)
    jobs = [job(PROMPT, 4, hashed_adapter(private, tmp_path / "lora"), temperature=0)]
    for _ in range(2):
        mapped = load_model(ModelFiles(str(model)), settings, weight_store=WeightStore(settings))
        assert mapped.is_stored and generate(mapped, jobs)[0] == generate(private, jobs)[0]
