"""What start-up does with a faulty kernel, too little memory, or an option that CUDA lacks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from gpu_workers import limits, loading, memory
from gpu_workers.backends import selection
from gpu_workers.backends.cuda import matmul_operations, mixer_operations, sampler
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.distributed.group import TensorParallelGroup
from tests.support import checkpoints, quantized_models
from tests.support.adapters import BlockingLoader, hashed_adapter, loaded
from tests.support.engines import load
from tests.support.metrics import scrape
from tests.support.processes import GatedServer, Server, tokenline
from tests.support.waiting import wait_until
from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = checkpoints.ONE_LAYER
    return checkpoints.save(tmp_path_factory.mktemp("cuda"), checkpoints.random_model("llama", sizes))


def spoil(monkeypatch, module, name, argument, change):
    kernel = getattr(module, name)

    class Spoiled:
        def __getitem__(self, grid):
            def launch(**arguments):
                kernel[grid](**arguments)
                change(arguments[argument])

            return launch

    monkeypatch.setattr(module, name, Spoiled())


@pytest.mark.slow
def test_wrong_kernels_are_named_and_the_reference_takes_over(folder, monkeypatch, caplog):
    spoil(monkeypatch, mixer_operations, "attend_segments", "output", lambda output: output[-1].zero_())
    spoil(monkeypatch, sampler, "sample_tokens", "results", lambda results: results.add_(1))
    weights = load(folder, device="cuda").weights
    assert (weights.backend, weights.deterministic) == ("reference", False)
    assert "FAILED THEIR SELF-CHECK: they gave wrong results (attention, sampling)" in caplog.text
    assert weights.self_check_failure == "The CUDA kernels gave wrong results (attention, sampling)."


def test_kernels_that_cannot_run_fall_back_too(folder, monkeypatch, caplog):
    monkeypatch.setattr(matmul_operations, "fused_matmul", None)
    with pytest.raises(StartupError, match=r"The CUDA kernels cannot run .* --quantize needs"):
        load(folder, device="cuda", quantize="int8")
    assert load(folder, device="cuda").weights.backend == "reference" and "cannot run" in caplog.text


@pytest.mark.slow
def test_a_failed_self_check_shows_in_the_status_and_the_metrics(folder, tmp_path):
    absent = "gpu_workers.backends.cuda.kernels.matmul"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{absent!r}] = None")
    server = Server(tmp_path, model=folder, device="cuda")
    server.environment["PYTHONPATH"] = str(tmp_path)
    with server:
        assert server.client.generate(prompt=[5, 6], max_tokens=2)["state"] == "completed"
        (worker,) = server.stages("worker")
        assert worker["backend"] == "reference" and not server.client.status()["deterministic"]
        assert worker["self_check_failure"].startswith("The CUDA kernels cannot run (ModuleNotFoundError")
        assert scrape(server)["self_check_failed"] == 1
        assert "Self-check failed: The CUDA kernels" in tokenline("status", "--url", server.url).stdout


@pytest.mark.slow
def test_bits_that_change_with_the_batch_are_reported(folder, monkeypatch, caplog):
    def add_row_count(epilogue):
        epilogue.output.add_(1e-5 * len(epilogue.output))

    spoil(monkeypatch, matmul_operations, "fused_matmul", "epilogue", add_row_count)
    weights = load(folder, device="cuda").weights
    assert (weights.backend, weights.deterministic) == ("cuda-interpreted", False)
    assert "not deterministic" in caplog.text and "bits change with its batch" in weights.self_check_failure


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "cuda", "backend": "cpu"}, "--backend cpu cannot go with --device cuda"),
        ({"device": "cuda"}, "--device cuda cannot be used"),
        ({"dtype": "float16"}, "--dtype float16 needs CUDA"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(folder, settings, cause, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(StartupError, match=cause):
        load(folder, **settings)


def test_auto_takes_each_ranks_own_gpu(monkeypatch):
    claimed, settings = [], Settings(backend="reference", threads=1)
    monkeypatch.delenv("TRITON_INTERPRET")
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": claimed.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    assert selection.select_backend(settings, None, 1).device == torch.device("cuda", 1) and claimed == [1]
    assert selection.select_backend(replace(settings, device="cpu"), None, 1).device.type == "cpu"
    with pytest.raises(StartupError, match="would take GPU 2, and there are only 2"):
        selection.select_backend(settings, None, 2)


def test_auto_takes_the_gpu_for_any_family_or_format(tmp_path, monkeypatch, unchecked):
    source = quantized_models.write(tmp_path, "gguf-experts")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert load(source).weights.backend == "cuda-interpreted"


def test_numerics_name_the_generation_and_triton(monkeypatch):
    found = SimpleNamespace(major=8, minor=9, multi_processor_count=58, shared_memory_per_block_optin=101376)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    names = [CudaBackend(torch.device("cuda"), dtype).numerics for dtype in (torch.bfloat16, torch.float16)]
    assert names == ["cuda-sm89-triton3.7.1", "cuda-sm89-triton3.7.1-float16"]


def test_an_adapter_that_does_not_fit_on_the_gpu_is_refused(folder, tmp_path, unchecked):
    runner = load(folder, device="cuda")
    first, second = (hashed_adapter(runner, tmp_path / str(seed), seed=seed) for seed in range(2))
    runner.executor._adapter_budget = 1.5 * runner.executor.adapters[loaded(runner, first)].nbytes
    loader = BlockingLoader(runner.adapter_loader)
    handle = loader.load(second)
    assert "Lower --gpu-memory-fraction or --max-loras" in str(loader.poll()[handle])


def test_the_cache_takes_what_the_warm_up_step_leaves(folder, monkeypatch):
    free = [60e9]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free[0], 80e9))
    weights = replace(
        load(folder).weights,
        device=torch.device("cuda"),
        block_bytes=10**7,
        warm_up=lambda batch_limits: free.insert(0, 50e9),
    )
    config = limits.choose_scheduler_config(
        weights, Settings(gpu_memory_fraction=0.75), TensorParallelGroup()
    )
    assert config.num_blocks == 3000
    with pytest.raises(StartupError, match=r"needs 70\.0 GB .* 42\.0 GB of GPU memory .* --tensor-parallel"):
        memory.check_weights_fit(70e9, weights.device, Settings())


def test_running_out_of_memory_gives_the_sizes_and_what_to_try(folder, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loading, "load_weights", run_out)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2e8, 24e9))
    with pytest.raises(StartupError, match=r"24\.0 GB.* 200 MB is free\. Try a smaller model"):
        load(folder)


@pytest.mark.slow
def test_a_server_streams_through_the_kernels_and_outlives_its_worker(folder, tmp_path):
    with GatedServer(tmp_path, model=folder, device="cuda", speculate=0) as server:
        body = {"prompt": [5, 6, 7], "max_tokens": 6, "seed": 1, "ignore_eos": True, "background": True}
        unbroken = server.client.generate(**body)["choices"]
        assert server.client.status()["deterministic"]
        assert server.stages("worker")[0]["backend"] == "cuda-interpreted"
        assert scrape(server)["self_check_failed"] == 0
        with server.steps.held():
            request_id = server.client.submit(**body)
            # A call launches one step, and collects the one before.
            server.steps.allow(3)
            wait_until(lambda: len(server.client.get(request_id)["choices"][0]["token_ids"]) == 2)
            server.signal(server.pid("worker"))
        list(server.client.events(request_id))
        assert server.client.get(request_id)["choices"] == unbroken
        assert "Lost the worker" in server.log
