"""Sampling written for clarity, with a full sort: the definition that the kernels must meet."""

import math

import torch

from gpu_workers.batch import NO_TOKEN, Draw, Pick


def pick(logits: torch.Tensor, draw: Draw) -> Pick:
    if not logits.isfinite().all():
        return NO_TOKEN, 0.0, []
    logprobs = logits.log_softmax(0)
    adjusted = _adjust(logprobs if draw.candidates else logits, draw)
    if draw.candidates:
        ranked = [(token, float(adjusted[token])) for token in _ranking(adjusted)[: draw.candidates].tolist()]
        return 0, 0.0, [(token, value) for token, value in ranked if value > -math.inf]
    if adjusted.max() == -math.inf:
        return NO_TOKEN, 0.0, []
    token = draw.forced
    if token < 0:
        token = _choose(adjusted, draw) if draw.temperature else int(adjusted.argmax())
    best = _ranking(logits)[: draw.top_logprobs].tolist() if draw.top_logprobs else []
    return token, float(logprobs[token]), [(other, float(logprobs[other])) for other in best]


def _ranking(logits: torch.Tensor) -> torch.Tensor:
    return logits.argsort(descending=True, stable=True)


def _adjust(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    logits = logits.clone()
    for token, bias in draw.biases:
        logits[token] += bias
    if draw.allowed is not None:
        bits = torch.tensor(list(draw.allowed))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -math.inf
    if draw.history is not None:
        history = torch.tensor(draw.history)
        seen = history.unique()
        seen = seen[logits[seen] != -math.inf]
        values, penalty = logits[seen], draw.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).clamp(-1e30, 1e30)
        counts = history[draw.prompt_length :].bincount(minlength=len(logits))
        logits -= draw.frequency_penalty * counts + draw.presence_penalty * (counts > 0)
    return logits


def _choose(logits: torch.Tensor, draw: Draw) -> int:
    weights = ((logits - logits.max()).double() / draw.temperature).exp()
    ranking = _ranking(logits)
    if draw.top_k:
        weights[ranking[draw.top_k :]] = 0
    _keep_share(weights, ranking, draw.top_p)
    weights[weights < draw.min_p] = 0
    if draw.typical_p < 1:
        expected = (weights * logits.where(weights > 0, 0)).sum() / weights.sum()
        _keep_share(weights, _ranking(-(logits - expected).abs()), draw.typical_p)
    totals = weights.cumsum(0)
    return int(torch.searchsorted(totals, draw.uniform * totals[-1], right=True))


def _keep_share(weights: torch.Tensor, ranking: torch.Tensor, share: float) -> None:
    if share < 1:
        totals = weights[ranking].cumsum(0)
        weights[ranking[int(((totals < share * totals[-1]) | (totals == 0)).sum()) + 1 :]] = 0
