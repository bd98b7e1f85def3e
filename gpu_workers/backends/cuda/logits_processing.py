"""Grammars, biases, penalties and filters on the device, each for all rows at once.

Probabilities are summed as integer masses, so no order of summation can change a result.
"""

import math

import numpy
import torch

from gpu_workers.sampling.interface import SamplerInput

# The likeliest token's mass.
MASS_SCALE = 2.0**40
_LARGEST = 1e30


def inverse_temperature(params: SamplerInput) -> float:
    """0 stands for greedy."""
    return min(1 / params.temperature, _LARGEST) if params.temperature else 0


def has_filters(params: SamplerInput) -> bool:
    any_filter = params.top_k or params.min_p or params.top_p < 1 or params.typical_p < 1
    return bool(params.temperature and any_filter)


def apply_biases_and_penalties(logits: torch.Tensor, inputs: list[SamplerInput]) -> None:
    _apply_grammars(logits, inputs)
    _apply_biases(logits, inputs)
    _apply_penalties(logits, inputs)


def _apply_grammars(logits: torch.Tensor, inputs: list[SamplerInput]) -> None:
    bitmasks = {row: params.grammar_bitmask for row, params in enumerate(inputs) if params.grammar_bitmask}
    if not bitmasks:
        return
    rows, device = list(bitmasks), logits.device
    packed = torch.frombuffer(bytearray(b"".join(bitmasks.values())), dtype=torch.uint8).to(device)
    bits = packed.view(len(rows), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=device) & 1
    logits[rows] = logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def _apply_biases(logits: torch.Tensor, inputs: list[SamplerInput]) -> None:
    # Summed here, since a token may have several biases and an indexed add would keep only one.
    biases: dict[int, float] = {}
    for row, params in enumerate(inputs):
        for token, bias in params.logit_bias:
            index = row * logits.shape[1] + token
            biases[index] = biases.get(index, 0) + bias
    if biases:
        logits.view(-1)[list(biases)] += logits.new_tensor(list(biases.values()))


def _apply_penalties(logits: torch.Tensor, inputs: list[SamplerInput]) -> None:
    indices, penalties = [], []
    for row, params in enumerate(inputs):
        if params.history:
            seen, occurrences = numpy.unique(numpy.asarray(params.history), return_inverse=True)
            counts = numpy.bincount(occurrences[params.num_prompt_tokens :], minlength=len(seen))
            subtracted = params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
            indices.append(row * logits.shape[1] + seen.astype(numpy.int64))
            penalties.append(numpy.stack([numpy.full(len(seen), params.repetition_penalty), subtracted]))
    if not indices:
        return
    flat, device = logits.view(-1), logits.device
    index = torch.from_numpy(numpy.concatenate(indices)).to(device)
    repetition, subtract = torch.from_numpy(numpy.concatenate(penalties, axis=1)).to(device, torch.float32)
    before = flat[index]
    after = torch.where(before > 0, before / repetition, before * repetition).clamp(-_LARGEST, _LARGEST)
    flat[index] = torch.where(before == -math.inf, before, after - subtract)


def apply_filters(logits: torch.Tensor, inputs: list[SamplerInput]) -> torch.Tensor:
    """Sets to minus infinity what top-k, top-p, min-p and typical-p drop."""
    vocab_size = logits.shape[1]
    rows = [
        (
            inverse_temperature(one),
            min(one.top_k or vocab_size, vocab_size),
            one.top_p,
            one.min_p,
            one.typical_p,
        )
        for one in inputs
    ]
    factor, top_k, top_p, min_p, typical_p = logits.new_tensor(rows, dtype=torch.float64).T[..., None]
    sorted_logits, order = logits.sort(descending=True, stable=True)
    below_max = sorted_logits - sorted_logits[:, :1]
    probs = (below_max * factor.float()).exp().nan_to_num_(0)
    masses = (probs * MASS_SCALE).long() * (torch.arange(vocab_size, device=logits.device) < top_k)
    masses *= _in_nucleus(masses, top_p) & (probs >= min_p)
    if any(params.typical_p < 1 for params in inputs):
        masses *= _is_typical(below_max, masses, typical_p)
    return logits.scatter(1, order, sorted_logits.masked_fill(masses == 0, -math.inf))


def _is_typical(logits: torch.Tensor, masses: torch.Tensor, typical_p: torch.Tensor) -> torch.Tensor:
    # Scaled down, so that the sum fits 64 bits.
    moments = (logits.nan_to_num(0, 0, 0) * masses / 256).long()
    expected_logit = (256 * moments.sum(1, keepdim=True).double() / masses.sum(1, keepdim=True)).float()
    nearest_first = (logits - expected_logit).abs().argsort(stable=True)
    kept = _in_nucleus(masses.gather(1, nearest_first), typical_p)
    return torch.empty_like(kept).scatter_(1, nearest_first, kept)


def _in_nucleus(masses: torch.Tensor, fraction: torch.Tensor) -> torch.Tensor:
    """Marks each token up to the one at which the running total reaches `fraction` of the whole."""
    cumulative = masses.cumsum(1)
    before = cumulative - masses
    return (before < fraction * cumulative[:, -1:]) | (before == 0) | (fraction >= 1)
