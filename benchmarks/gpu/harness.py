"""One model with random weights on the CUDA back end, and in Transformers. Each is built when first used."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers

from benchmarks.gpu.models import InMemoryCheckpoint, RandomCheckpoint, config_of
from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.executor import CudaExecutor
from gpu_workers.backends.interface import CPU, LoadedWeights
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.limits import batch_limits, choose_scheduler_config
from gpu_workers.loading import load_weights
from gpu_workers.models.registry import describe
from gpu_workers.weights.checkpoint import Checkpoint
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.collector import tune_garbage_collector
from tokenline.runtime.settings import Settings


class _LateCaptureBackend(CudaBackend):
    """Leaves capturing graphs to the parts that need them, so that a failure there spares the others."""

    def make_executor(self, forward: Any, spec: Any, limits: Any, group: Any) -> CudaExecutor:
        return self.make_eager_executor(forward, spec, limits, group)


class Harness:
    def __init__(self, dry_run: bool, dtype: str, model: str = "llama-3-8b") -> None:
        self.dry_run = dry_run
        self.device = CPU if dry_run else torch.device("cuda", 0)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.batch_sizes = (1, 3) if dry_run else (1, 32, 256)
        self.prompt_tokens = 9 if dry_run else 128
        self.reply_tokens = 2 if dry_run else 64
        self.prefill_sizes = (24,) if dry_run else (512, 4096)
        self.long_context = 520 if dry_run else 32_000
        self._model = model
        self._config = config_of(model, dry_run)
        self.architecture = describe(self._config.to_dict())
        self._random = random.Random(0)

    def of_model(self, model: str) -> "Harness":
        return Harness(self.dry_run, str(self.dtype).removeprefix("torch."), model)

    @cached_property
    def transformers_model(self) -> Any:
        torch.manual_seed(0)
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(self._config, dtype=self.dtype)

    @cached_property
    def weights(self) -> LoadedWeights:
        if self._model == "llama-3-8b":
            checkpoint: Checkpoint = InMemoryCheckpoint(self.transformers_model)
        else:
            checkpoint = RandomCheckpoint(self.device, self.dtype, is_quantized=self._model.endswith("int4"))
        backend = _LateCaptureBackend(self.device, self.dtype)
        return load_weights(self.architecture, checkpoint, backend, TensorParallelGroup())

    @cached_property
    def scheduler_config(self) -> SchedulerConfig:
        cache_tokens = self.long_context + self.batch_sizes[-1] * (
            self.prompt_tokens + self.reply_tokens + 64
        )
        settings = Settings(device="cuda", speculate=0, kv_cache_tokens=cache_tokens)
        return choose_scheduler_config(self.weights, settings, TensorParallelGroup())

    @cached_property
    def executor(self) -> Any:
        return self.weights.make_executor(batch_limits(self.weights, self.scheduler_config))

    @cached_property
    def graphs(self) -> dict[tuple[int, bool], Callable[[], None]]:
        self.executor.graphs = {}
        self.executor.capture_graphs()
        return dict(self.executor.graphs)

    def prompts(self, count: int, length: int | None = None) -> list[tuple[int, ...]]:
        tokens = range(self.architecture.vocab_size)
        return [tuple(self._random.choices(tokens, k=length or self.prompt_tokens)) for _ in range(count)]

    def one_token_job(self, prompt_tokens: int) -> Job:
        return Job((*self.prompts(1, prompt_tokens),), (1,), SamplingParams(temperature=0))

    def engine(self, jobs: list[Job], use_graphs: bool, **scheduler_config: int) -> Engine:
        executor = self.executor
        executor.graphs = self.graphs if use_graphs else {}
        config = replace(self.scheduler_config, **scheduler_config)
        engine = Engine(config, None, None, async_model=executor)
        for index, job in enumerate(jobs):
            engine.add(str(index), job)
        return engine

    def generate(self, jobs: list[Job], use_graphs: bool = False, **scheduler_config: int) -> list[list[Any]]:
        """For each job, its tokens with their logprobs and top logprobs."""
        engine = self.engine(jobs, use_graphs, **scheduler_config)
        replies: list[list[Any]] = [[] for _ in jobs]
        while engine.attempts:
            output = engine.step()
            assert not output.failures, output.failures
            for token in output.tokens:
                replies[int(token.attempt)].append((token.token_id, token.logprob, token.top_logprobs))
        return replies

    def decoding_engine(
        self, prompts: list[tuple[int, ...]], use_graphs: bool = True, **sampling: Any
    ) -> Engine:
        """Its prompts are done, and each has `reply_tokens` or more to go."""
        params = SamplingParams(**{"temperature": 0} | sampling)
        jobs = [Job((prompt,), (self.reply_tokens + 32,), params) for prompt in prompts]
        engine = self.engine(
            jobs, use_graphs, max_prefill_tokens=self.scheduler_config.max_num_batched_tokens
        )
        while len((output := engine.step()).tokens) < len(prompts):
            assert engine.attempts and not output.failures, output.failures
        # The first step that only decodes may still have kernels to compile.
        engine.step()
        tune_garbage_collector()
        return engine

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    @cached_property
    def bytes_per_s(self) -> float:
        """That the device can read from its memory."""
        source = torch.ones(self.weights.weight_bytes // 16, device=self.device)
        self.mean_seconds(source.sum, 3)
        return source.nbytes / self.mean_seconds(source.sum, 20)

    def mean_seconds(self, work: Callable[[], object], repeats: int) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / repeats
