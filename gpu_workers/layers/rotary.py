"""Rotary position embeddings: the table of cosines and sines, computed as Transformers computes it.

Tables have the same bits on every host, so PyTorch is asked only for single sums, products and quotients.
"""

import math
from dataclasses import dataclass

import torch

from gpu_workers import portable_math
from gpu_workers.layers.trigonometry import cos_and_sin

# The table is made in pieces that fit the processor's cache.
_ANGLES_PER_PIECE = 16384


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def frequencies(self, rotary: "RotaryEmbedding", num_positions: int) -> torch.Tensor:
        return rotary.plain_frequencies(torch.float32) / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    low_freq_factor: float
    high_freq_factor: float

    def frequencies(self, rotary: "RotaryEmbedding", num_positions: int) -> torch.Tensor:
        plain, low, high = (
            rotary.plain_frequencies(torch.float32),
            self.low_freq_factor,
            self.high_freq_factor,
        )
        rotations = self.original_context * plain / (2 * math.pi)
        smooth = ((rotations - low) / (high - low)).clamp(0, 1)
        return (1 - smooth) * plain / self.factor + smooth * plain


@dataclass(frozen=True)
class YarnScaling:
    """Frequencies that turn fewer than `beta_slow` times in the original context are divided by `factor`."""

    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    # The ramp between the two begins and ends on whole pairs.
    truncate: bool

    def frequencies(self, rotary: "RotaryEmbedding", num_positions: int) -> torch.Tensor:
        def pair_that_turns(num_rotations: float) -> float:
            wavelength = self.original_context / num_rotations
            exponent = portable_math.log(wavelength / (2 * math.pi)) / portable_math.log(rotary.theta)
            return rotary.rotary_dim / 2 * exponent

        start, end = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, rotary.rotary_dim - 1)
        plain = rotary.plain_frequencies(torch.float64)
        ramp = ((torch.arange(len(plain), dtype=torch.float64) - start) / (end - start or 0.001)).clamp(0, 1)
        return (1 - ramp) * plain + ramp * plain / self.factor


@dataclass(frozen=True)
class LongRopeScaling:
    """The server's limit picks the factors. If a batch's longest sequence did, replies would depend on it."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int

    def is_long(self, num_positions: int) -> bool:
        return num_positions > self.original_context

    def frequencies(self, rotary: "RotaryEmbedding", num_positions: int) -> torch.Tensor:
        factors = self.long_factors if self.is_long(num_positions) else self.short_factors
        return rotary.plain_frequencies(torch.float64) / torch.tensor(factors, dtype=torch.float64)


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest pairs turn."""

    factor: float
    num_turning_pairs: int

    def frequencies(self, rotary: "RotaryEmbedding", num_positions: int) -> torch.Tensor:
        frequencies = rotary.plain_frequencies(torch.float64) / self.factor
        frequencies[self.num_turning_pairs :] = 0
        return frequencies


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | ProportionalScaling


@dataclass(frozen=True)
class RotaryEmbedding:
    # The dimensions of a head that rotate.
    rotary_dim: int
    theta: float
    scaling: RopeScaling | None = None
    # Multiplies the cosines and sines.
    attention_factor: float = 1.0
    # The checkpoint pairs dimensions 2i and 2i + 1.
    interleaved: bool = False

    def plain_frequencies(self, dtype: torch.dtype) -> torch.Tensor:
        exponents = torch.arange(0, self.rotary_dim, 2, dtype=dtype) / self.rotary_dim
        theta = torch.tensor(self.theta, dtype=dtype).item()
        powers = [portable_math.power(theta, exponent) for exponent in exponents.tolist()]
        return torch.tensor(powers, dtype=dtype).reciprocal()

    def frequencies(self, num_positions: int) -> torch.Tensor:
        if self.scaling:
            return self.scaling.frequencies(self, num_positions).float()
        return self.plain_frequencies(torch.float32)

    def table(self, num_positions: int) -> torch.Tensor:
        frequencies = self.frequencies(num_positions)
        table = torch.empty(num_positions, 2 * len(frequencies))
        positions_per_piece = _ANGLES_PER_PIECE // max(1, len(frequencies))
        for start in range(0, num_positions, positions_per_piece):
            end = min(num_positions, start + positions_per_piece)
            # Models were trained on float32 angles. The rest is rounded once, from double precision.
            angles = (torch.arange(start, end).float()[:, None] * frequencies).double()
            halves = [torch.from_numpy(half) for half in cos_and_sin(angles.numpy())]
            table[start:end] = torch.cat(halves, dim=1) * self.attention_factor
        return table


@dataclass(frozen=True)
class QueryScaling:
    """As in Ministral 3: queries grow with the logarithm of how many original contexts precede them."""

    beta: float
    original_context: int

    def table(self, num_positions: int) -> torch.Tensor:
        num_contexts = torch.arange(num_positions) // self.original_context
        counts = range(num_positions // self.original_context + 1)
        scales = [1 + self.beta * portable_math.log(1 + count) for count in counts]
        return torch.tensor(scales, dtype=torch.float32)[num_contexts]
