"""What the operations of one forward pass share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from gpu_workers.backends.cuda.inputs import RowSet, StepInputs
from gpu_workers.backends.cuda.kv_cache import CudaCache
from gpu_workers.backends.cuda.survey import ModelSurvey
from gpu_workers.backends.cuda.tilings import Gpu


@dataclass
class StepContext:
    gpu: Gpu
    survey: ModelSurvey
    cache: CudaCache
    inputs: StepInputs
    # The rows that tensors have room for, before and after the logits' rows are selected.
    max_rows: int
    max_logits_rows: int
    # 0 in a step with no adapter.
    max_lora_rank: int = 0
    on_layer: Callable[[], None] = lambda: None
    has_only_logits_rows: bool = False

    @property
    def rows(self) -> RowSet:
        return self.inputs.logits_rows if self.has_only_logits_rows else self.inputs.all_rows

    @property
    def dtype(self) -> torch.dtype:
        """Of what a matmul reads."""
        return self.cache.dtype

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.cache.device)
