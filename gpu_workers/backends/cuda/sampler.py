"""Sampling on the device, with one copy back to the host.

One kernel picks a token. Rarer options first edit the logits with PyTorch. Their sums are of
integers, which no order can change.
"""

import math

import numpy
import torch
import triton
import triton.language as tl

from gpu_workers.batch import NO_TOKEN, Draw, Pick

_TOKENS_PER_STEP = tl.constexpr(4096)
# What the likeliest token weighs, as an integer.
_FULL_MASS = 2.0**40
_KERNEL_FULL_MASS = tl.constexpr(_FULL_MASS)
_LARGEST = 1e30
# Filtering takes some 60 bytes for each logit, which the cache would otherwise have.
_FILTERED_AT_ONCE = 64


@triton.jit
def _masses(
    logits: tl.tensor, tokens: tl.tensor, size: tl.tensor, peak: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    below = tl.load(logits + tokens, tokens < size, float("-inf")) - peak
    return (tl.exp(below * factor) * _KERNEL_FULL_MASS).to(tl.int64)


@triton.jit
def pick(
    logits: tl.tensor, adjusted: tl.tensor, settings: tl.tensor, results: tl.tensor, size: tl.tensor
) -> None:
    """One program a row.

    Its settings are inverse temperature (0 is greedy), uniform and forced token. Its results are token,
    logprob, and what to take from a logit to get its logprob.
    """
    row, lanes = tl.program_id(0), tl.arange(0, _TOKENS_PER_STEP)
    logits, adjusted = logits + row * size, adjusted + row * size
    factor = tl.load(settings + 3 * row).to(tl.float32)
    forced = tl.load(settings + 3 * row + 2).to(tl.int32)

    peaks = tl.full((_TOKENS_PER_STEP,), float("-inf"), tl.float32)
    best, best_tokens, broken = peaks, lanes, lanes < 0
    for start in range(0, size, _TOKENS_PER_STEP):
        inside = start + lanes < size
        raw = tl.load(logits + start + lanes, inside, float("-inf"))
        own = tl.load(adjusted + start + lanes, inside, float("-inf"))
        peaks, broken = tl.maximum(peaks, raw), broken | (inside & ~(tl.abs(raw) < float("inf")))
        best, best_tokens = tl.maximum(best, own), tl.where(own > best, start + lanes, best_tokens)
    peak, top = tl.max(peaks), tl.max(best)
    token = tl.min(tl.where(best == top, best_tokens, size))
    failed = (tl.max(broken.to(tl.int32)) > 0) | (top == float("-inf"))

    totals = tl.zeros((_TOKENS_PER_STEP,), tl.float32)
    for start in range(0, size, _TOKENS_PER_STEP):
        totals += tl.exp(tl.load(logits + start + lanes, start + lanes < size, float("-inf")) - peak)
    log_total = tl.log(tl.sum(totals))

    if (factor > 0) & ~failed:
        masses = tl.zeros((_TOKENS_PER_STEP,), tl.int64)
        for start in range(0, size, _TOKENS_PER_STEP):
            masses += _masses(adjusted, start + lanes, size, top, factor)
        mass = tl.sum(masses)
        remaining = tl.minimum((tl.load(settings + 3 * row + 1) * mass.to(tl.float64)).to(tl.int64), mass - 1)
        for start in range(0, size, _TOKENS_PER_STEP):
            if remaining >= 0:
                masses = _masses(adjusted, start + lanes, size, top, factor)
                mass = tl.sum(masses)
                if remaining < mass:
                    token = start + tl.sum((tl.cumsum(masses) <= remaining).to(tl.int32))
                remaining -= mass

    token = tl.where(failed, -1, tl.where(forced >= 0, forced, token))
    tl.store(results + 3 * row, token.to(tl.float32))
    tl.store(results + 3 * row + 1, tl.load(logits + token, token >= 0, 0.0) - peak - log_total)
    tl.store(results + 3 * row + 2, tl.where(tl.max(broken.to(tl.int32)) > 0, float("nan"), peak + log_total))


class Sampler:
    def __init__(self, most_draws: int, device: torch.device) -> None:
        self._host = torch.zeros(most_draws, 3, dtype=torch.float64, pin_memory=device.type == "cuda")
        self._settings = torch.zeros_like(self._host, device=device)

    def sample(self, logits: torch.Tensor, draws: list[Draw]) -> list[Pick]:
        if not draws:
            return []
        count = len(draws)
        if (rows := [draw.row for draw in draws]) != list(range(len(logits))):
            logits = logits[rows]
        self._host.numpy()[:count] = [(_coldness(draw), draw.uniform, draw.forced) for draw in draws]
        self._settings[:count].copy_(self._host[:count], non_blocking=True)

        adjusted = logits
        searching = [index for index, draw in enumerate(draws) if draw.candidates]
        filtered = [index for index, draw in enumerate(draws) if _is_filtered(draw)]
        if searching or filtered or any(d.biases or d.history or d.allowed for d in draws):
            adjusted = logits.clone()
            if searching:
                adjusted[searching] -= self._pick(logits, logits)[searching, 2:]
            _adjust(adjusted, draws)
            for start in range(0, len(filtered), _FILTERED_AT_ONCE):
                some = filtered[start : start + _FILTERED_AT_ONCE]
                adjusted[some] = _filter(adjusted[some], [draws[index] for index in some])
        results = self._pick(logits, adjusted)

        most = min(logits.shape[1], max(draw.candidates or draw.top_logprobs for draw in draws))
        if most:
            listed = [index for index, draw in enumerate(draws) if draw.candidates or draw.top_logprobs]
            ranked = logits - results[:, 2:]
            ranked[searching] = adjusted[searching]
            values, tokens = ranked[listed].sort(descending=True, stable=True)
            results = torch.cat([results, results.new_zeros(count, 2 * most)], 1)
            results[listed, 3:] = torch.cat([tokens[:, :most].float(), values[:, :most]], 1)
        return [_read(numbers, draw, most) for numbers, draw in zip(results.tolist(), draws, strict=True)]

    def _pick(self, logits: torch.Tensor, adjusted: torch.Tensor) -> torch.Tensor:
        results = logits.new_empty(len(logits), 3)
        pick[(len(logits),)](logits, adjusted, self._settings, results, logits.shape[1], num_warps=16)
        return results


def _coldness(draw: Draw) -> float:
    return min(1 / draw.temperature, _LARGEST) if draw.temperature else 0


def _is_filtered(draw: Draw) -> bool:
    return bool(draw.temperature and (draw.top_k or draw.min_p or min(draw.top_p, draw.typical_p) < 1))


def _read(numbers: list[float], draw: Draw, most: int) -> Pick:
    token, logprob, log_total = numbers[:3]
    if math.isnan(log_total) or (token < 0 and not draw.candidates):
        return NO_TOKEN, 0.0, []
    ranked = zip(map(int, numbers[3 : 3 + most]), numbers[3 + most :], strict=True)
    best = [pair for pair in ranked if pair[1] > -math.inf][: draw.candidates or draw.top_logprobs]
    return (0, 0.0, best) if draw.candidates else (int(token), logprob, best)


def _adjust(logits: torch.Tensor, draws: list[Draw]) -> None:
    """Applies grammars, biases and penalties in place, each to all draws at once."""
    size, flat, device = logits.shape[1], logits.view(-1), logits.device
    if masks := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed}:
        packed = torch.frombuffer(bytearray(b"".join(masks.values())), dtype=torch.uint8).to(device)
        bits = packed.view(len(masks), -1, 1) >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        logits[list(masks)] = logits[list(masks)].masked_fill(bits.flatten(1)[:, :size] == 0, -math.inf)

    biases: dict[int, float] = {}
    places, amounts = [], []
    for row, draw in enumerate(draws):
        for token, bias in draw.biases:
            biases[row * size + token] = biases.get(row * size + token, 0) + bias
        if draw.history:
            seen, order = numpy.unique(numpy.asarray(draw.history), return_inverse=True)
            counts = numpy.bincount(order[draw.prompt_length :], minlength=len(seen))
            subtracted = draw.frequency_penalty * counts + draw.presence_penalty * (counts > 0)
            places.append(row * size + seen.astype(numpy.int64))
            amounts.append(numpy.stack([numpy.full(len(seen), draw.repetition_penalty), subtracted]))
    if biases:
        flat[list(biases)] += logits.new_tensor(list(biases.values()))
    if places:
        index = torch.from_numpy(numpy.concatenate(places)).to(device)
        penalty, less = torch.from_numpy(numpy.concatenate(amounts, axis=1)).to(device, torch.float32)
        before = flat[index]
        after = torch.where(before > 0, before / penalty, before * penalty).clamp(-_LARGEST, _LARGEST) - less
        flat[index] = torch.where(before == -math.inf, before, after)


def _filter(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    """Sets to minus infinity what top-k, top-p, min-p and typical-p drop."""
    size = logits.shape[1]
    columns = [(_coldness(d), min(d.top_k or size, size), d.top_p, d.min_p, d.typical_p) for d in draws]
    coldness, top_k, top_p, min_p, typical_p = logits.new_tensor(columns, dtype=torch.float64).T[..., None]
    ranked, order = logits.sort(descending=True, stable=True)
    below = ranked - ranked[:, :1]
    weights = (below * coldness.float()).exp().nan_to_num_(0)
    masses = (weights * _FULL_MASS).long() * (torch.arange(size, device=logits.device) < top_k)
    masses *= _within(masses, top_p) & (weights >= min_p)
    if any(draw.typical_p < 1 for draw in draws):
        moments = (below.nan_to_num(0, 0, 0) * masses / 256).long()
        expected = (256 * moments.sum(1, keepdim=True).double() / masses.sum(1, keepdim=True)).float()
        nearest = (below - expected).abs().argsort(stable=True)
        masses *= torch.empty_like(masses, dtype=torch.bool).scatter_(
            1, nearest, _within(masses.gather(1, nearest), typical_p)
        )
    return logits.scatter(1, order, ranked.masked_fill(masses == 0, -math.inf))


def _within(masses: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """Marks each token up to the one at which the running total reaches `share` of all."""
    totals = masses.cumsum(1)
    before = totals - masses
    return (before < share * totals[:, -1:]) | (before == 0) | (share >= 1)
