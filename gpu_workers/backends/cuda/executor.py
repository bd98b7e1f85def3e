"""Runs steps: small ones by replaying a CUDA graph of the next size up, and others eagerly."""

import time
from array import array
from bisect import bisect_left
from collections.abc import Callable

import torch

from gpu_workers.backends.cuda.inputs import InputBuffer
from gpu_workers.backends.cuda.operations import CudaOperations
from gpu_workers.backends.cuda.sampler import Sampler
from gpu_workers.backends.interface import Capacity, Forward
from gpu_workers.batch import Batch, Draw, Pick
from gpu_workers.block_pool import BLOCK_TOKENS
from gpu_workers.group.collectives import Group, GroupBroken

_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512)


def idle_batch(rows: int, outputs: int) -> Batch:
    """Rows that all stand at the start of block 0, for a cache that holds nothing yet."""
    chunks = array("i", [number for row in range(rows) for number in (row, 1, 0, 0)])
    return Batch(array("i", [0] * rows), chunks, array("i", [0]), array("i", range(outputs)))


class CudaExecutor:
    def __init__(self, forward: Forward, cache: torch.Tensor, capacity: Capacity, group: Group) -> None:
        self.graphs: dict[int, Callable[[], None]] = {}
        self._forward = forward
        self._cache = cache
        self._group = group
        self._on_gpu = cache.is_cuda
        self._inputs = InputBuffer(capacity, cache.device)
        self._sampler = Sampler(capacity.output_rows, cache.device)
        self._all_logits = cache.new_empty(capacity.output_rows, capacity.vocabulary, dtype=torch.float32)
        self._output_rows = 0

    def capture_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle() if self._on_gpu else None
        # Largest first, so that the others fit in its memory.
        for rows in reversed([rows for rows in _GRAPH_ROWS if rows <= len(self._all_logits)]):
            if not self._on_gpu:
                # The interpreter has no graphs, but can still run the padded step.
                self.graphs[rows] = self._compute
                continue
            self._inputs.fill(idle_batch(rows, rows), rows)
            # Kernels cannot be compiled during a capture.
            self._compute()
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            # NCCL's own threads go on calling CUDA meanwhile.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._compute()
            self.graphs[rows] = graph.replay

    def forward(self, batch: Batch) -> None:
        if self._on_gpu:
            # A step with nothing to sample may still be reading the pinned buffer.
            torch.cuda.current_stream().synchronize()
        for source, target in batch.block_copies():
            blocks = self._cache.unflatten(2, (-1, BLOCK_TOKENS))
            blocks[:, :, target] = blocks[:, :, source]
        index = bisect_left(_GRAPH_ROWS, len(batch.tokens))
        rows = _GRAPH_ROWS[index] if index < len(_GRAPH_ROWS) else 0
        self._inputs.fill(batch, rows if rows in self.graphs else None)
        self.graphs.get(rows, self._compute)()
        self._output_rows = len(batch.output_rows)
        if self._on_gpu and self._group.size > 1 and self.graphs:
            self._await_gathers()

    def logits(self) -> torch.Tensor:
        return self._all_logits[: self._output_rows]

    def sample(self, draws: list[Draw]) -> list[Pick]:
        return self._sampler.sample(self.logits(), draws)

    def _compute(self) -> None:
        logits = self._forward(CudaOperations(self._inputs.views(), self._cache, self._group))
        self._all_logits[: len(logits)] = logits

    def _await_gathers(self) -> None:
        """NCCL's own timeout does not see collectives inside a graph."""
        stream, deadline = torch.cuda.current_stream(), time.monotonic() + self._group.step_timeout
        while not stream.query():
            if time.monotonic() > deadline:
                raise GroupBroken("a rank of the group did not answer in time")
            time.sleep(0)
