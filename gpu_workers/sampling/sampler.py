"""The reference sampler, written for clarity with a full sort: the definition that the kernels must meet.

Those are backends/cpu/native/sampler.h and backends/cuda/kernels/sampling.py.
"""

import math

import torch

from gpu_workers.sampling.interface import NO_TOKEN, SamplerInput, SamplerOutput, TopLogprobs


def sample(logits: torch.Tensor, params: SamplerInput) -> SamplerOutput:
    if not logits.isfinite().all():
        return SamplerOutput(NO_TOKEN, 0.0, [])
    logprobs = logits.log_softmax(0)
    if params.num_beam_candidates:
        return SamplerOutput(0, 0.0, _beam_candidates(logprobs, params))
    processed = _process_logits(logits, params)
    if processed.max() == -math.inf:
        return SamplerOutput(NO_TOKEN, 0.0, [])
    if params.forced_token != NO_TOKEN:
        token = params.forced_token
    elif params.temperature:
        token = _sample_token(processed, params)
    else:
        token = int(processed.argmax())
    top_tokens = _sorted_ids(logits)[: params.num_top_logprobs].tolist() if params.num_top_logprobs else []
    top_logprobs = [(other, float(logprobs[other])) for other in top_tokens]
    rank = 0 if params.forced_token == NO_TOKEN else 1 + int((_sorted_ids(logits) == token).nonzero())
    return SamplerOutput(token, float(logprobs[token]), top_logprobs, rank)


def _sorted_ids(logits: torch.Tensor) -> torch.Tensor:
    return logits.argsort(descending=True, stable=True)


def _beam_candidates(logprobs: torch.Tensor, params: SamplerInput) -> TopLogprobs:
    processed = _process_logits(logprobs, params)
    best = _sorted_ids(processed)[: params.num_beam_candidates].tolist()
    return [(token, float(processed[token])) for token in best if processed[token] > -math.inf]


def _process_logits(logits: torch.Tensor, params: SamplerInput) -> torch.Tensor:
    """Applies biases, the grammar and the penalties."""
    logits = logits.clone()
    for token, bias in params.logit_bias:
        logits[token] += bias
    if params.grammar_bitmask is not None:
        bits = torch.tensor(list(params.grammar_bitmask))[:, None] >> torch.arange(8) & 1
        logits[bits.flatten()[: len(logits)] == 0] = -math.inf
    if params.history is not None:
        history = torch.tensor(params.history)
        seen = history.unique()
        seen = seen[logits[seen] != -math.inf]
        values, penalty = logits[seen], params.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).clamp(-1e30, 1e30)
        counts = history[params.num_prompt_tokens :].bincount(minlength=len(logits))
        logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    return logits


def _sample_token(logits: torch.Tensor, params: SamplerInput) -> int:
    # Unnormalised: the likeliest token has 1, which is what min-p is measured against.
    probs = ((logits - logits.max()).double() / params.temperature).exp()
    by_logit = _sorted_ids(logits)
    if params.top_k:
        probs[by_logit[params.top_k :]] = 0
    _keep_nucleus(probs, by_logit, params.top_p)
    probs[probs < params.min_p] = 0
    if params.typical_p < 1:
        expected_logit = (probs * logits.where(probs > 0, 0)).sum() / probs.sum()
        by_typicality = _sorted_ids(-(logits - expected_logit).abs())
        _keep_nucleus(probs, by_typicality, params.typical_p)
    cumulative = probs.cumsum(0)
    return int(torch.searchsorted(cumulative, params.uniform * cumulative[-1], right=True))


def _keep_nucleus(probs: torch.Tensor, order: torch.Tensor, fraction: float) -> None:
    """Zeroes every token after the one at which the running total reaches `fraction` of the whole."""
    if fraction < 1:
        cumulative = probs[order].cumsum(0)
        short_of_it = (cumulative < fraction * cumulative[-1]) | (cumulative == 0)
        probs[order[int(short_of_it.sum()) + 1 :]] = 0
