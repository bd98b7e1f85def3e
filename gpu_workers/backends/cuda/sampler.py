"""The host's side of sampling: one copy to the device, one launch, and one copy back."""

import struct
from array import array
from collections.abc import Callable

import torch

from gpu_workers.backends.cuda.kernels.sampling import (
    FLOAT_FIELDS,
    INTEGER_FIELDS,
    RECORD_WORDS,
    RESULT_FIELDS,
    sample_tokens,
)
from gpu_workers.backends.cuda.tilings import NO_FUSION
from gpu_workers.backends.cuda.transfers import host_buffer, mark_progress, upload
from gpu_workers.sampling.interface import NO_TOKEN, SamplerInput, SamplerOutput

_RECORD = struct.Struct(f"={len(FLOAT_FIELDS)}d{len(INTEGER_FIELDS)}i")
_WORD_BYTES = 4


class CudaSampler:
    def __init__(self, max_rows: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._scores = torch.empty(max_rows, vocab_size, dtype=torch.float32, device=device)
        self._candidates = torch.empty(max_rows, vocab_size, dtype=torch.int32, device=device)
        # Of the last launch, where the next step finds its pending tokens.
        self.sampled_tokens = torch.zeros(max_rows, dtype=torch.int32, device=device)

    def launch(self, logits: torch.Tensor, inputs: list[SamplerInput]) -> Callable[[], list[SamplerOutput]]:
        """Returns what waits for all that has been launched so far, and then gives the outputs."""
        encoded = _EncodedInputs(inputs, self._vocab_size)
        host_results = host_buffer(encoded.num_result_words, self._device)
        if inputs:
            host_inputs = host_buffer(encoded.num_words, self._device)
            encoded.write_to(host_inputs.numpy().data.cast("B"))
            results = torch.empty(len(host_results), dtype=torch.int32, device=self._device)
            sample_tokens[(len(inputs),)](
                all_logits=logits,
                inputs=upload(host_inputs, self._device),
                all_scores=self._scores,
                all_candidates=self._candidates,
                sampled_tokens=self.sampled_tokens,
                results=results,
                vocab_size=self._vocab_size,
                num_warps=16,
                maxnreg=128,
                **NO_FUSION,
            )
            host_results.copy_(results, non_blocking=True)
        wait = mark_progress(self._device)

        def collect() -> list[SamplerOutput]:
            wait()
            return _decode(host_results, len(inputs), encoded.lists)

        return collect


class _EncodedInputs:
    """A record for each row, and after them what varies in length."""

    def __init__(self, inputs: list[SamplerInput], vocab_size: int) -> None:
        self.num_words = len(inputs) * RECORD_WORDS
        self.num_result_words = len(inputs) * len(RESULT_FIELDS)
        # For each row that lists tokens: its index, where they start in the results, and their count.
        self.lists: list[tuple[int, int, int]] = []
        self._vocab_size = vocab_size
        self._tails: list[bytes | array[int] | array[float]] = []
        self._records = [self._record(index, params) for index, params in enumerate(inputs)]

    def write_to(self, buffer: memoryview) -> None:
        """Histories can be long, so they are not joined first."""
        end = 0
        for part in (b"".join(self._records), *self._tails):
            as_bytes = memoryview(part).cast("B")
            start, end = end, end + len(as_bytes)
            buffer[start:end] = as_bytes

    def _record(self, index: int, params: SamplerInput) -> bytes:
        list_start = bitmask_start = num_biases = biases_start = history_start = 0
        if num_listed := params.num_beam_candidates or params.num_top_logprobs:
            num_listed, list_start = min(num_listed, self._vocab_size), self.num_result_words
            self.lists.append((index, list_start, num_listed))
            self.num_result_words += 2 * num_listed
        if params.grammar_bitmask is not None:
            num_words = -(-self._vocab_size // 32)
            num_bytes = num_words * _WORD_BYTES
            bitmask_start = self._append(
                params.grammar_bitmask[:num_bytes].ljust(num_bytes, b"\0"), num_words
            )
        if params.logit_bias:
            biases = _summed(params.logit_bias)
            num_biases, biases_start = len(biases), self._append(array("i", biases), len(biases))
            self._append(array("f", biases.values()), num_biases)
        if params.history:
            history_start = self._append(params.history, len(params.history))
        return _RECORD.pack(
            params.temperature,
            params.uniform,
            params.top_p,
            params.min_p,
            params.typical_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            params.row,
            params.top_k if params.top_k < self._vocab_size else 0,
            params.forced_token,
            params.num_beam_candidates,
            num_listed,
            list_start,
            bitmask_start,
            num_biases,
            biases_start,
            len(params.history) if params.history else 0,
            history_start,
            params.num_prompt_tokens,
        )

    def _append(self, values: "bytes | array[int] | array[float]", num_words: int) -> int:
        """Returns where they start."""
        self._tails.append(values)
        self.num_words += num_words
        return self.num_words - num_words


def _summed(logit_bias: tuple[tuple[int, float], ...]) -> dict[int, float]:
    """A token may have several, and the kernel's threads would each add to the same old value."""
    biases = dict(logit_bias)
    if len(biases) < len(logit_bias):
        biases = dict.fromkeys(biases, 0.0)
        for token, bias in logit_bias:
            biases[token] += bias
    return biases


def _decode(results: torch.Tensor, num_rows: int, lists: list[tuple[int, int, int]]) -> list[SamplerOutput]:
    integers, floats = results.tolist(), results.view(torch.float32).tolist()
    step, end = len(RESULT_FIELDS), num_rows * len(RESULT_FIELDS)
    outputs = [
        SamplerOutput(NO_TOKEN, 0.0, []) if token == NO_TOKEN else SamplerOutput(token, logprob, [], rank)
        for token, logprob, rank in zip(
            integers[0:end:step], floats[1:end:step], integers[2:end:step], strict=True
        )
    ]
    for index, start, count in lists:
        if outputs[index].token_id != NO_TOKEN:
            listed = zip(
                integers[start : start + count], floats[start + count : start + 2 * count], strict=True
            )
            outputs[index].top_logprobs = [entry for entry in listed if entry[0] != NO_TOKEN]
    return outputs
