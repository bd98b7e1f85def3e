"""Rotary position tables, computed as Transformers computes them."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from gpu_workers.models.support import NoKernels


@dataclass(frozen=True)
class Rotary:
    # The dimensions of a head that rotate.
    size: int
    parameters: dict[str, Any]
    # The checkpoint pairs dimensions 2i and 2i + 1.
    interleaved: bool = False

    @classmethod
    def from_config(cls, config: dict[str, Any], head_size: int) -> "Rotary":
        """Reads both the older keys (rope_theta, rope_scaling) and the newer rope_parameters."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        parameters = {"rope_theta": config.get("rope_theta", 10000.0), **given}
        kind = parameters.setdefault("rope_type", given.get("type", "default"))
        if kind not in ("default", "linear", "llama3"):
            raise NoKernels(f"rope scaling of type {kind}")
        return cls(head_size, parameters)

    def table(self, positions: int) -> torch.Tensor:
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self._frequencies()
        # Rounding from double precision hides the last-place differences between maths libraries.
        return torch.cat([angles.double().cos(), angles.double().sin()], dim=1).float()

    def _frequencies(self) -> torch.Tensor:
        given = self.parameters
        frequencies: torch.Tensor = 1.0 / given["rope_theta"] ** (torch.arange(0, self.size, 2) / self.size)
        kind = given.get("rope_type")
        if kind == "linear":
            frequencies /= given["factor"]
        elif kind == "llama3":
            turns = given["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = given["low_freq_factor"], given["high_freq_factor"]
            unscaled = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = (1 - unscaled) * frequencies / given["factor"] + unscaled * frequencies
        return frequencies
