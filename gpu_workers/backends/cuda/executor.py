"""Runs steps: small ones by replaying a CUDA graph of the next size up, and others eagerly."""

from collections.abc import Callable

import torch

from gpu_workers.backends.cuda.inputs import InputBuffer
from gpu_workers.backends.cuda.operations import CudaOperations
from gpu_workers.backends.cuda.sampler import CudaSampler
from gpu_workers.backends.interface import BatchLimits, Forward
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.kv_cache.spec import BLOCK_SIZE
from gpu_workers.sampling.interface import SamplerInput, SamplerOutput

_CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)


def dummy_batch(num_tokens: int, num_logits: int) -> Batch:
    """Rows that all stand at the start of block 0, for a cache that holds nothing yet."""
    batch = Batch()
    for row in range(num_tokens):
        # They all read the first chunk's block table, since the input buffer has room for few.
        batch.add_chunk(
            [0], first_position=0, block_table=[] if row else [0], num_logits=int(row < num_logits)
        )
        batch.block_table_starts[row] = 0
    return batch


class CudaExecutor:
    def __init__(
        self, forward: Forward, kv_cache: torch.Tensor, limits: BatchLimits, tp_group: TensorParallelGroup
    ) -> None:
        # By padded number of rows.
        self.graphs: dict[int, Callable[[], None]] = {}
        self._forward = forward
        self._kv_cache = kv_cache
        self._tp_group = tp_group
        self._on_gpu = kv_cache.is_cuda
        self._inputs = InputBuffer(limits, kv_cache.device)
        self._sampler = CudaSampler(limits.max_num_logits, kv_cache.device)
        self._logits_buffer = kv_cache.new_empty(
            limits.max_num_logits, limits.vocab_size, dtype=torch.float32
        )
        self._num_logits = 0
        self._progress = 0

    def capture_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle() if self._on_gpu else None
        # Largest first, so that the others fit in its memory.
        for size in reversed([size for size in _CAPTURE_SIZES if size <= len(self._logits_buffer)]):
            if not self._on_gpu:
                # The interpreter has no graphs, but can still run the padded step.
                self.graphs[size] = self._run_eagerly
                continue
            self._inputs.fill(dummy_batch(size, size), size)
            # Kernels cannot be compiled during a capture.
            self._run_model()
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            # NCCL's own threads go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._run_model()
            self.graphs[size] = graph.replay

    def forward(self, batch: Batch) -> None:
        if self._on_gpu:
            # A step with nothing to sample may still be reading the pinned buffer.
            torch.cuda.current_stream().synchronize()
        for source, target in batch.blocks_to_copy():
            blocks = self._kv_cache.unflatten(2, (-1, BLOCK_SIZE))
            blocks[:, :, target] = blocks[:, :, source]
        graph_size = min((size for size in self.graphs if size >= len(batch.input_ids)), default=None)
        self._inputs.fill(batch, graph_size)
        if graph_size is None:
            self._run_eagerly()
        else:
            self.graphs[graph_size]()
        self._num_logits = len(batch.logits_indices)

    def logits(self) -> torch.Tensor:
        return self._logits_buffer[: self._num_logits]

    def sample(self, inputs: list[SamplerInput]) -> list[SamplerOutput]:
        return self._sampler.sample(self.logits(), inputs)

    def count_progress(self) -> int:
        """Of eager steps only. A graph is one launch, and its few rows keep it short."""
        return self._progress

    def _run_eagerly(self) -> None:
        """Returns once the device has reached the last layer, which then hides the sampler's set-up."""
        layer_events: list[torch.cuda.Event] = []

        def on_layer() -> None:
            self._progress += 1
            if self._on_gpu:
                layer_events.append(torch.cuda.current_stream().record_event())

        self._run_model(on_layer)
        # Launches run far ahead of the device, so they alone would show no progress for most of a step.
        for event in layer_events:
            event.synchronize()
            self._progress += 1

    def _run_model(self, on_layer: Callable[[], None] = lambda: None) -> None:
        operations = CudaOperations(self._inputs.device_batch(), self._kv_cache, self._tp_group, on_layer)
        logits = self._forward(operations)
        self._logits_buffer[: len(logits)] = logits
