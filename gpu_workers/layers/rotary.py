"""Rotary position embeddings: the table of cosines and sines, computed as Transformers computes it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class RotaryEmbedding:
    # The dimensions of a head that rotate.
    rotary_dim: int
    # As Transformers' `rope_parameters`.
    parameters: dict[str, Any]
    # The checkpoint pairs dimensions 2i and 2i + 1.
    interleaved: bool = False

    def table(self, num_positions: int) -> torch.Tensor:
        angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * self._inverse_frequencies()
        # Rounding from double precision hides the last-place differences between maths libraries.
        return torch.cat([angles.double().cos(), angles.double().sin()], dim=1).float()

    def _inverse_frequencies(self) -> torch.Tensor:
        rope = self.parameters
        exponents = torch.arange(0, self.rotary_dim, 2) / self.rotary_dim
        inv_freq: torch.Tensor = 1.0 / rope["rope_theta"] ** exponents
        if rope.get("rope_type") == "linear":
            inv_freq /= rope["factor"]
        elif rope.get("rope_type") == "llama3":
            rotations = rope["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            smooth = ((rotations - low) / (high - low)).clamp(0, 1)
            inv_freq = (1 - smooth) * inv_freq / rope["factor"] + smooth * inv_freq
        return inv_freq
