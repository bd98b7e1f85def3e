"""Sampling on the device, with one copy back to the host, and a second in a step that scores a prompt.

One kernel samples a token. Rarer options first edit the logits with PyTorch, in `logits_processing.py`.
"""

import math

import torch
import triton
import triton.language as tl

from gpu_workers.backends.cuda.logits_processing import (
    MASS_SCALE,
    apply_biases_and_penalties,
    apply_filters,
    has_filters,
    inverse_temperature,
)
from gpu_workers.sampling.interface import NO_TOKEN, SamplerInput, SamplerOutput

_TILE = tl.constexpr(4096)
_MASS_SCALE = tl.constexpr(MASS_SCALE)
# Filtering takes some 60 bytes for each logit, which the KV cache would otherwise have.
_ROWS_FILTERED_AT_ONCE = 64
# A row of the kernel's results. A row's top tokens and their logprobs are put after these.
_TOKEN, _LOGPROB, _LOG_NORMALISER, _NUM_RESULTS = range(4)


@triton.jit
def _masses(
    logits: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor, max_logit: tl.tensor, factor: tl.tensor
) -> tl.tensor:
    below_max = tl.load(logits + tokens, tokens < vocab_size, float("-inf")) - max_logit
    return (tl.exp(below_max * factor) * _MASS_SCALE).to(tl.int64)


@triton.jit
def sample_tokens(
    logits: tl.tensor, processed: tl.tensor, params: tl.tensor, results: tl.tensor, vocab_size: tl.tensor
) -> None:
    """One program a row. It samples from `processed`, and takes logprobs from `logits`.

    A row of `params` is inverse temperature (0 is greedy), uniform and forced token. A row of `results`
    is token, logprob and log-normaliser, which is NaN if a logit is not finite.
    """
    row, offsets = tl.program_id(0), tl.arange(0, _TILE)
    logits, processed = logits + row * vocab_size, processed + row * vocab_size
    factor = tl.load(params + 3 * row).to(tl.float32)
    uniform = tl.load(params + 3 * row + 1)
    forced_token = tl.load(params + 3 * row + 2).to(tl.int32)

    max_logits = tl.full((_TILE,), float("-inf"), tl.float32)
    best_scores, best_tokens, not_finite = max_logits, offsets, offsets < 0
    for start in range(0, vocab_size, _TILE):
        mask = start + offsets < vocab_size
        raw = tl.load(logits + start + offsets, mask, float("-inf"))
        scores = tl.load(processed + start + offsets, mask, float("-inf"))
        max_logits = tl.maximum(max_logits, raw)
        not_finite |= mask & ~(tl.abs(raw) < float("inf"))
        best_tokens = tl.where(scores > best_scores, start + offsets, best_tokens)
        best_scores = tl.maximum(best_scores, scores)
    max_logit, best_score = tl.max(max_logits), tl.max(best_scores)
    token = tl.min(tl.where(best_scores == best_score, best_tokens, vocab_size))
    any_not_finite = tl.max(not_finite.to(tl.int32)) > 0
    failed = any_not_finite | (best_score == float("-inf"))

    exp_sums = tl.zeros((_TILE,), tl.float32)
    for start in range(0, vocab_size, _TILE):
        raw = tl.load(logits + start + offsets, start + offsets < vocab_size, float("-inf"))
        exp_sums += tl.exp(raw - max_logit)
    log_exp_sum = tl.log(tl.sum(exp_sums))

    if (factor > 0) & ~failed:
        masses = tl.zeros((_TILE,), tl.int64)
        for start in range(0, vocab_size, _TILE):
            masses += _masses(processed, start + offsets, vocab_size, best_score, factor)
        mass = tl.sum(masses)
        remaining = tl.minimum((uniform * mass.to(tl.float64)).to(tl.int64), mass - 1)
        for start in range(0, vocab_size, _TILE):
            if remaining >= 0:
                masses = _masses(processed, start + offsets, vocab_size, best_score, factor)
                mass = tl.sum(masses)
                if remaining < mass:
                    token = start + tl.sum((tl.cumsum(masses) <= remaining).to(tl.int32))
                remaining -= mass

    token = tl.where(failed, -1, tl.where(forced_token >= 0, forced_token, token))
    tl.store(results + 3 * row, token.to(tl.float32))
    tl.store(results + 3 * row + 1, tl.load(logits + token, token >= 0, 0.0) - max_logit - log_exp_sum)
    tl.store(results + 3 * row + 2, tl.where(any_not_finite, float("nan"), max_logit + log_exp_sum))


class CudaSampler:
    def __init__(self, max_rows: int, device: torch.device) -> None:
        self._host_params = torch.zeros(max_rows, 3, dtype=torch.float64, pin_memory=device.type == "cuda")
        self._device_params = torch.zeros_like(self._host_params, device=device)

    def sample(self, logits: torch.Tensor, inputs: list[SamplerInput]) -> list[SamplerOutput]:
        if not inputs:
            return []
        rows = [params.row for params in inputs]
        if rows != list(range(len(logits))):
            logits = logits[rows]
        self._host_params.numpy()[: len(inputs)] = [
            (inverse_temperature(params), params.uniform, params.forced_token) for params in inputs
        ]
        self._device_params[: len(inputs)].copy_(self._host_params[: len(inputs)], non_blocking=True)

        beam_rows = [row for row, params in enumerate(inputs) if params.num_beam_candidates]
        processed = self._process_logits(logits, inputs, beam_rows)
        results = self._launch(logits, processed)
        num_top = min(logits.shape[1], max(map(_num_listed, inputs)))
        if num_top:
            listing_rows = [row for row, params in enumerate(inputs) if _num_listed(params)]
            logprobs = logits - results[:, _LOG_NORMALISER, None]
            logprobs[beam_rows] = processed[beam_rows]
            values, tokens = logprobs[listing_rows].sort(descending=True, stable=True)
            results = torch.cat([results, results.new_zeros(len(inputs), 2 * num_top)], 1)
            results[listing_rows, _NUM_RESULTS:] = torch.cat(
                [tokens[:, :num_top].float(), values[:, :num_top]], 1
            )
        outputs = [
            _to_output(row, params, num_top) for row, params in zip(results.tolist(), inputs, strict=True)
        ]
        forced_rows = [row for row, params in enumerate(inputs) if params.forced_token != NO_TOKEN]
        if forced_rows:
            ranks = _ranks(logits[forced_rows], [inputs[row].forced_token for row in forced_rows])
            for row, rank in zip(forced_rows, ranks, strict=True):
                outputs[row].rank = rank
        return outputs

    def _process_logits(
        self, logits: torch.Tensor, inputs: list[SamplerInput], beam_rows: list[int]
    ) -> torch.Tensor:
        filtered_rows = [row for row, params in enumerate(inputs) if has_filters(params)]
        has_edits = any(params.logit_bias or params.history or params.grammar_bitmask for params in inputs)
        if not (beam_rows or filtered_rows or has_edits):
            return logits
        processed = logits.clone()
        if beam_rows:
            # Beam search applies biases and penalties to logprobs.
            processed[beam_rows] -= self._launch(logits, logits)[beam_rows, _LOG_NORMALISER, None]
        apply_biases_and_penalties(processed, inputs)
        for start in range(0, len(filtered_rows), _ROWS_FILTERED_AT_ONCE):
            rows = filtered_rows[start : start + _ROWS_FILTERED_AT_ONCE]
            processed[rows] = apply_filters(processed[rows], [inputs[row] for row in rows])
        return processed

    def _launch(self, logits: torch.Tensor, processed: torch.Tensor) -> torch.Tensor:
        results = logits.new_empty(len(logits), _NUM_RESULTS)
        sample_tokens[(len(logits),)](
            logits=logits,
            processed=processed,
            params=self._device_params,
            results=results,
            vocab_size=logits.shape[1],
            num_warps=16,
        )
        return results


def _ranks(logits: torch.Tensor, token_ids: list[int]) -> list[int]:
    """Of one token in each row."""
    tokens = torch.tensor(token_ids, device=logits.device)[:, None]
    own_logits = logits.gather(1, tokens)
    has_lower_id = torch.arange(logits.shape[1], device=logits.device) < tokens
    goes_before = torch.where(has_lower_id, logits >= own_logits, logits > own_logits)
    ranks: list[int] = (1 + goes_before.sum(1)).tolist()
    return ranks


def _num_listed(params: SamplerInput) -> int:
    return params.num_beam_candidates or params.num_top_logprobs


def _to_output(result: list[float], params: SamplerInput, num_top: int) -> SamplerOutput:
    token, is_beam = int(result[_TOKEN]), params.num_beam_candidates > 0
    if math.isnan(result[_LOG_NORMALISER]) or (token == NO_TOKEN and not is_beam):
        return SamplerOutput(NO_TOKEN, 0.0, [])
    top_tokens, top_values = result[_NUM_RESULTS : _NUM_RESULTS + num_top], result[_NUM_RESULTS + num_top :]
    allowed = [
        (int(other), value) for other, value in zip(top_tokens, top_values, strict=True) if value > -math.inf
    ]
    top_logprobs = allowed[: _num_listed(params)]
    return (
        SamplerOutput(0, 0.0, top_logprobs)
        if is_beam
        else SamplerOutput(token, result[_LOGPROB], top_logprobs)
    )
