"""Real rank processes, with no pipeline around them."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
from torch import distributed

from gpu_workers.backends.cpu.paths import SHARED_NUMERICS, numerics_of
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.distributed.launch import RankInfo
from gpu_workers.distributed.shards import split_evenly
from gpu_workers.loading import load_model
from tests.support import checkpoints, quantized_models
from tests.support.adapters import hashed_adapter
from tests.support.engines import CPU_BACKENDS, EVERY_CPU_PATH, generate, job, load
from tests.support.processes import free_port
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

# Each rank takes seconds to import torch.
pytestmark = pytest.mark.slow
JOBS = [
    job(range(3, 80), 8, seed=1, top_logprobs=3),
    job([310], 8, temperature=0),
    job(range(200, 220), 8, beam_width=3),
    job(range(100, 120), 1, echo=True),
]
share_memory = TensorParallelGroup.share_memory


def run_rank(model, rank, size, port, backend, shared, jobs, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    TensorParallelGroup.share_memory = share_memory if shared else lambda *_: None
    listener = socket.create_server(("127.0.0.1", port)) if rank == 0 else None
    settings = Settings(
        model, tensor_parallel=size, threads=1, kv_cache_tokens=1024, backend=backend, **options
    )
    try:
        loaded = load_model(ModelFiles(model), settings, RankInfo(rank, ("127.0.0.1", port), listener))
    except StartupError:
        distributed.destroy_process_group()
        raise
    assert (loaded.tp_group.shm_communicator is not None) == (shared and backend != "reference")
    outputs = None
    if rank == 0:
        outputs = generate(loaded, jobs, max_num_batched_tokens=50)[0]
        loaded.ping_ranks()
    while rank and loaded.follow_rank_zero():
        pass
    loaded.tp_group.all_gather_json(None)
    distributed.destroy_process_group()
    return outputs, loaded.ranks


@pytest.fixture(scope="module")
def run_group():
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:

        def run(model, size, backend="auto", shared=True, jobs=JOBS, **options):
            port = free_port()
            backends = backend if isinstance(backend, list) else [backend] * size
            ranks = [
                pool.submit(run_rank, str(model), rank, size, port, backends[rank], shared, jobs, options)
                for rank in range(size)
            ]
            results = [rank.result(timeout=300) for rank in ranks]
            return results[0]

        yield run
        # If a rank has failed, the others are waiting for it with no deadline.
        for process in pool._processes.values():
            process.kill()


def test_shards_cover_everything_once():
    assert split_evenly(3, 4) == [range(1), range(1, 2), range(2, 3), range(0)]
    assert split_evenly(50257, 2, 64, extras_last=True) == [range(25152), range(25152, 50257)]


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_every_group_size_gives_the_same_bits(run_group, variant, tmp_path):
    checkpoints.variant(tmp_path, variant)
    alone = generate(load(tmp_path), JOBS)[0]
    for size in (2, 3, 4):
        assert run_group(tmp_path, size)[0] == alone
    assert run_group(tmp_path, 3, shared=False)[0] == alone


@pytest.mark.parametrize(
    "name", ["gpt2", "gptj", "phi3", "gemma4-moe", "qwen3_5_moe", "lfm2", "gguf-mix", "gptq-act-order"]
)
def test_adapters_give_the_same_bits_in_a_group(run_group, name, tmp_path):
    if name in checkpoints.VARIANTS:
        checkpoints.variant(source := tmp_path, name)
    else:
        source = quantized_models.write(tmp_path, name)
    runner = load(source, weight_store=False)
    # Some ranks have no part of the last.
    kinds = [("", 5), ("0.", 18), ("lm_head", 1)]
    adapters = [hashed_adapter(runner, tmp_path / str(rank), only, rank=rank) for only, rank in kinds]
    jobs = [replace(one, adapter=adapter) for adapter in (None, *adapters) for one in JOBS]
    alone = generate(runner, jobs)[0]
    # With two slots, every rank also unloads one.
    for size, shared in [(2, True), (3, False), (4, True)]:
        assert run_group(source, size, shared=shared, jobs=jobs, max_loras=2, weight_store=False)[0] == alone


@pytest.mark.parametrize("backend", [*CPU_BACKENDS[1:], "reference"])
@pytest.mark.parametrize("variant", ["gpt2", "olmo3", "gemma4-moe", "qwen3_5_moe", "lfm2"])
def test_groups_work_on_the_other_back_ends(run_group, variant, backend, tmp_path):
    checkpoints.variant(tmp_path, variant)
    alone, split = generate(load(tmp_path, backend=backend), JOBS)[0], run_group(tmp_path, 4, backend)[0]
    if backend == "reference":
        alone, split = (
            [[token for token, _, _ in output] for output in outputs] for outputs in (alone, split)
        )
    assert split == alone


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_may_run_different_paths_that_share_numerics(run_group, shared, tmp_path):
    checkpoints.variant(tmp_path, "qwen3_5_moe")
    backends = [f"cpu-{path}" for path in EVERY_CPU_PATH if numerics_of(path) == SHARED_NUMERICS][-3:]
    alone = generate(load(tmp_path, backend=backends[0]), JOBS)[0]
    assert run_group(tmp_path, len(backends), backends, shared)[0] == alone


def test_a_real_models_weights_and_cache_shrink_with_the_group(run_group):
    single = load(checkpoints.SMOL, threads=2, kv_cache_tokens=1024)
    alone = generate(single, JOBS)[0]
    for size, most in [(2, 0.6), (3, 0.4)]:
        outputs, ranks = run_group(checkpoints.SMOL, size)
        assert outputs == alone
        assert max(rank.weight_bytes for rank in ranks) <= most * single.weights.weight_bytes
        assert sum(rank.kv_bytes for rank in ranks) == single.ranks[0].kv_bytes


@pytest.mark.parametrize("name", quantized_models.NAMES)
def test_quantized_files_give_the_same_bits_in_a_group(run_group, name, tmp_path):
    source = quantized_models.write(tmp_path, name)
    alone = generate(load(source), JOBS)[0]
    for size in (2, 3, 4):
        assert run_group(source, size)[0] == alone


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("variant", ["gpt2", "gemma4-moe", "qwen3_5_moe"])
def test_weights_rounded_at_load_give_the_same_bits_in_a_group(run_group, variant, quantize, tmp_path):
    checkpoints.variant(tmp_path, variant)
    alone = generate(load(tmp_path, quantize=quantize), JOBS)[0]
    assert run_group(tmp_path, 3, quantize=quantize)[0] == alone


def test_ranks_with_other_numerics_are_refused(run_group, tmp_path):
    checkpoints.variant(tmp_path, "llama")
    with pytest.raises(StartupError, match="Rank 1 has the numerics cpu-avx512_emulated, and rank 0"):
        run_group(tmp_path, 2, ["cpu-portable", "cpu-avx512_emulated"])
