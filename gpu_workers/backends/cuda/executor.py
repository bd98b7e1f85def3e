"""Launches steps: most by replaying a CUDA graph of the next size up, and the largest eagerly."""

import sys
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from triton import cdiv

from gpu_workers.backends.cuda.inputs import InputBuffer
from gpu_workers.backends.cuda.kernels.copies import COPY_TILE, fill_pending_tokens
from gpu_workers.backends.cuda.kv_cache import CudaCache
from gpu_workers.backends.cuda.lora_packing import pack_adapter
from gpu_workers.backends.cuda.operations import CudaOperations
from gpu_workers.backends.cuda.row_operations import transform
from gpu_workers.backends.cuda.sampler import CudaSampler
from gpu_workers.backends.cuda.step_context import StepContext
from gpu_workers.backends.cuda.survey import ModelSurvey
from gpu_workers.backends.cuda.tilings import NO_FUSION, Gpu
from gpu_workers.backends.cuda.transfers import BackgroundUploader, Wait, mark_progress
from gpu_workers.backends.interface import BatchLimits, Forward
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.layers.lora import LoraWeights
from gpu_workers.memory import format_size
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput
from tokenline.errors import ModelLoadFailed

# The kernels skip a graph's padding, so few sizes will do. Only a group's collectives pay for it.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 1024)
# What adapters must leave free, or a step could run out of memory.
_BYTES_KEPT_FREE = 1 << 29


class CudaExecutor:
    def __init__(
        self,
        forward: Forward,
        survey: ModelSurvey,
        cache: CudaCache,
        limits: BatchLimits,
        gpu: Gpu,
        max_lora_rank: int,
        tp_group: TensorParallelGroup,
    ) -> None:
        # By padded number of rows, and whether it runs adapters.
        self.graphs: dict[tuple[int, bool], Callable[[], None]] = {}
        # By handle, as lora_packing.py lays them out.
        self.adapters: dict[int, torch.Tensor] = {}
        self._forward = forward
        self._survey = survey
        self._cache = cache
        self._limits = limits
        self._gpu = gpu
        self._max_lora_rank = max_lora_rank
        self._tp_group = tp_group
        self._device = cache.device
        largest = min(limits.max_num_tokens, GRAPH_SIZES[-1])
        self._graph_sizes = [*(size for size in GRAPH_SIZES if size < largest), largest]
        self._inputs = InputBuffer(limits, list(survey.attention_kinds), gpu, self._device)
        self._sampler = CudaSampler(limits.max_num_logits, limits.vocab_size, self._device)
        self._logits = torch.zeros(limits.max_num_logits, limits.vocab_size, device=self._device)
        self._background = BackgroundUploader(self._device)
        self._adapter_budget = sys.maxsize
        self._num_logits = 0
        self._progress = 0
        # For each layer of the last forward pass, if that ran eagerly.
        self._layer_waits: list[Wait] = []

    # Start-up. An empty batch has no effect, and takes the memory and kernels of a full one.

    def warm_up(self) -> None:
        """Takes the memory of the largest step, and compiles what no graph has."""
        self._inputs.fill(Batch())
        for has_adapters in (True, False):
            self._run_model(self._limits.max_num_tokens, self._limits.max_num_logits, has_adapters)
        self._cache.warm_up()
        self._fill_pending_tokens()
        self.sample([SamplerInput(row=0)])

    def capture_graphs(self) -> None:
        self._inputs.fill(Batch())
        on_gpu = self._device.type == "cuda"
        pool = torch.cuda.graph_pool_handle() if on_gpu else None
        # Largest first, so that the others fit in its memory.
        for size in reversed(self._graph_sizes):
            for has_adapters in (True, False):
                run = partial(self._run_model, size, min(size, self._limits.max_num_logits), has_adapters)
                # The interpreter has no graphs, but can still run the padded step.
                self.graphs[size, has_adapters] = capture_graph(run, pool) if on_gpu else run
        if on_gpu:
            # Capturing has given back what PyTorch kept in reserve for eager steps.
            self.warm_up()
            self._adapter_budget = torch.cuda.mem_get_info(self._device)[0] - _BYTES_KEPT_FREE

    # Steps

    def forward(self, batch: Batch) -> None:
        # Held until the step is launched: another thread may be unloading one.
        adapters = [self.adapters[handle] if handle else None for handle in batch.adapter_handles]
        self._cache.run_copies(batch)
        self._inputs.fill(batch, [0 if adapter is None else adapter.data_ptr() for adapter in adapters])
        if min(batch.input_ids) < 0:
            self._fill_pending_tokens()
        num_rows, self._num_logits, self._layer_waits = len(batch.input_ids), len(batch.logits_indices), []
        if self.graphs and num_rows <= self._graph_sizes[-1]:
            self.graphs[self._graph_sizes[bisect_left(self._graph_sizes, num_rows)], bool(adapters)]()
        else:
            self._run_model(num_rows, max(1, self._num_logits), bool(adapters), self._mark_layer)
        self._progress += 1

    def logits(self) -> torch.Tensor:
        return self._logits[: self._num_logits]

    def launch_sampling(self, inputs: list[SamplerInput]) -> Callable[[], list[SamplerOutput]]:
        layer_waits, collect = self._layer_waits, self._sampler.launch(self._logits, inputs)

        def wait_for_outputs() -> list[SamplerOutput]:
            # Launches run far ahead of the device, so they alone would show no progress for most of a step.
            for wait in layer_waits:
                wait()
                self._progress += 1
            return collect()

        return wait_for_outputs

    def sample(self, inputs: list[SamplerInput]) -> list[SamplerOutput]:
        return self.launch_sampling(inputs)()

    def count_progress(self) -> int:
        """By layers only in eager steps. A graph is one launch, and its few rows keep it short."""
        return self._progress

    def pack_adapter(self, weights: LoraWeights) -> torch.Tensor:
        packed = pack_adapter(self._survey.lora_sites, weights, self._cache.dtype)
        room = self._adapter_budget - sum(other.nbytes for other in list(self.adapters.values()))
        if packed.nbytes > room:
            raise ModelLoadFailed(
                f"it needs {format_size(packed.nbytes)} of GPU memory, and {format_size(max(0, room))} is "
                "left for adapters. Lower --gpu-memory-fraction or --max-loras."
            )
        return self._background.upload(packed)

    def _fill_pending_tokens(self) -> None:
        self._tp_group.broadcast_on_device(self._sampler.sampled_tokens)
        inputs = self._inputs.on_device
        fill_pending_tokens[(cdiv(self._limits.max_num_tokens, COPY_TILE),)](
            input_ids=inputs.input_ids,
            sampled_tokens=self._sampler.sampled_tokens,
            num_rows=inputs.all_rows.count,
            **NO_FUSION,
        )

    def _mark_layer(self) -> None:
        self._progress += 1
        self._layer_waits.append(mark_progress(self._device))

    def _run_model(
        self,
        max_rows: int,
        max_logits_rows: int,
        has_adapters: bool,
        on_layer: Callable[[], None] = lambda: None,
    ) -> None:
        step = StepContext(
            gpu=self._gpu,
            survey=self._survey,
            cache=self._cache,
            inputs=self._inputs.on_device,
            max_rows=max_rows,
            max_logits_rows=max_logits_rows,
            max_lora_rank=self._max_lora_rank if has_adapters else 0,
            on_layer=on_layer,
        )
        logits = self._forward(CudaOperations(step, self._tp_group))
        transform(step, logits, self._logits[:max_logits_rows])


def capture_graph(run: Callable[[], None], pool: Any = None) -> Callable[[], None]:
    # Kernels cannot be compiled during a capture.
    run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # NCCL's own threads go on calling CUDA meanwhile.
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
        run()
    replay: Callable[[], None] = graph.replay
    return replay
