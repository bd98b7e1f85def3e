"""One model with random weights, in Transformers and on the CUDA back end. Each is built when first used."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers

from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.cuda.executor import CudaExecutor
from gpu_workers.backends.interface import CPU, LoadedWeights
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.layers.operations import Linear
from gpu_workers.limits import batch_limits, choose_scheduler_config
from gpu_workers.loading import load_weights
from gpu_workers.models.registry import describe
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.reader import WeightName
from tokenline.protocol.request import Job
from tokenline.runtime.settings import Settings

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
TINY = LLAMA_3_8B | {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
}


class _InMemoryCheckpoint(Checkpoint):
    """Reads from a Transformers model, so that nothing has to be written to disk."""

    def __init__(self, model: Any) -> None:
        super().__init__([])
        self._tensors = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}

    def read_linear(self, name: WeightName, layer: int, outputs: range, num_inputs: int) -> Linear:
        return Linear(self._tensors[f"{name.pattern.format(layer)}.weight"])

    def read_tensor(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._tensors[name].float()


class _LateCaptureBackend(CudaBackend):
    """Leaves capturing graphs to the parts that need them, so that a failure there spares the others."""

    def make_executor(self, forward: Any, spec: Any, limits: Any, group: Any) -> CudaExecutor:
        return CudaExecutor(forward, self.allocate_kv_cache(spec, limits.num_blocks), limits, group)


class Harness:
    def __init__(self, dry_run: bool, dtype: str) -> None:
        self.device = CPU if dry_run else torch.device("cuda", 0)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.batch_sizes = (1, 3) if dry_run else (1, 32, 256)
        self.prompt_tokens = 9 if dry_run else 128
        self.reply_tokens = 3 if dry_run else 64
        self._config = transformers.AutoConfig.for_model("llama", **(TINY if dry_run else LLAMA_3_8B))
        self.architecture = describe(self._config.to_dict())
        self._random = random.Random(0)

    @cached_property
    def transformers_model(self) -> Any:
        torch.manual_seed(0)
        with self.device:
            return transformers.AutoModelForCausalLM.from_config(self._config, dtype=self.dtype)

    @cached_property
    def weights(self) -> LoadedWeights:
        checkpoint = _InMemoryCheckpoint(self.transformers_model)
        backend = _LateCaptureBackend(self.device, self.dtype)
        return load_weights(self.architecture, checkpoint, backend, TensorParallelGroup())

    @cached_property
    def scheduler_config(self) -> SchedulerConfig:
        cache_tokens = self.batch_sizes[-1] * (self.prompt_tokens + self.reply_tokens + 64)
        settings = Settings(device="cuda", speculate=0, kv_cache_tokens=cache_tokens)
        return choose_scheduler_config(self.weights, settings, TensorParallelGroup())

    @cached_property
    def _executor(self) -> Any:
        return self.weights.make_executor(batch_limits(self.weights, self.scheduler_config))

    @cached_property
    def graphs(self) -> dict[int, Callable[[], None]]:
        self._executor.graphs = {}
        self._executor.capture_graphs()
        return dict(self._executor.graphs)

    def prompts(self, count: int, length: int | None = None) -> list[tuple[int, ...]]:
        tokens = range(self.architecture.vocab_size)
        return [tuple(self._random.choices(tokens, k=length or self.prompt_tokens)) for _ in range(count)]

    def engine(self, jobs: list[Job], use_graphs: bool, **scheduler_config: int) -> Engine:
        executor = self._executor
        executor.graphs = self.graphs if use_graphs else {}

        def execute_model(batch: Batch, sampler_inputs: list[SamplerInput]) -> list[SamplerOutput]:
            executor.forward(batch)
            return executor.sample(sampler_inputs)

        engine = Engine(replace(self.scheduler_config, **scheduler_config), execute_model, None)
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

    def mean_seconds(self, work: Callable[[], object], repeats: int) -> float:
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / repeats
