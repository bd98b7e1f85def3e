"""Turns what the scheduler decided into the data that a model runner takes."""

import math

from gpu_workers.batch import Batch
from gpu_workers.engine.scheduler import SchedulerOutput
from gpu_workers.engine.sequence import Sequence
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.sampling.interface import SamplerInput
from gpu_workers.sampling.rng import uniform


def build_batch(scheduled: SchedulerOutput) -> tuple[Batch, list[SamplerInput]]:
    """The batch, and a sampler input for each of its rows of logits."""
    batch = Batch()
    for source, target in scheduled.blocks_to_copy:
        batch.copy_sources.append(source)
        batch.copy_targets.append(target)
    sampler_inputs: list[SamplerInput] = []
    for sequence, start, end, num_logits, draft_tokens in scheduled.chunks:
        for next_position in range(end - num_logits + 1, end + 1):
            row = len(sampler_inputs)
            if next_position < len(sequence.token_ids):
                sampler_inputs.append(_scoring_input(sequence, row, sequence.token_ids[next_position]))
            else:
                sampler_inputs.append(_sampling_input(sequence, row))
        # The sequence holds its drafts for now, so that each one's row samples as it would a step later.
        for token in draft_tokens:
            sequence.token_ids.append(token)
            sampler_inputs.append(_sampling_input(sequence, len(sampler_inputs)))
        end_of_drafts = end + len(draft_tokens)
        batch.add_chunk(
            token_ids=sequence.token_ids[start:end_of_drafts],
            first_position=start,
            block_table=sequence.block_table[: blocks_for(end_of_drafts)],
            num_logits=num_logits + len(draft_tokens),
        )
        if draft_tokens:
            del sequence.token_ids[end:]
    return batch, sampler_inputs


def _scoring_input(sequence: Sequence, row: int, prompt_token: int) -> SamplerInput:
    num_top_logprobs = sequence.sampling.top_logprobs or 0
    return SamplerInput(row=row, num_top_logprobs=num_top_logprobs, forced_token=prompt_token)


def _sampling_input(sequence: Sequence, row: int) -> SamplerInput:
    sampling = sequence.sampling
    num_top_logprobs, num_beam_candidates, random_number = sampling.top_logprobs or 0, 0, 0.0
    if sampling.beam_width > 1:
        # Enough that the search has a full set of beams even if every stop token is among them.
        num_beam_candidates = max(sampling.beam_width + len(sampling.stop_token_ids), num_top_logprobs)
    if sampling.temperature:
        random_number = uniform(sampling.seed, sequence.rng_stream, sequence.num_output_tokens)
    return SamplerInput(
        row=row,
        temperature=sampling.temperature,
        uniform=random_number,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
        logit_bias=_bias_with_bans(sequence),
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        # A copy, since an array cannot grow while anything still holds a view of it.
        history=sequence.token_ids[:] if sampling.has_penalty else None,
        num_prompt_tokens=sequence.num_prompt_tokens,
        grammar_bitmask=sequence.grammar.compute_bitmask() if sequence.grammar else None,
        num_top_logprobs=num_top_logprobs,
        num_beam_candidates=num_beam_candidates,
    )


def _bias_with_bans(sequence: Sequence) -> tuple[tuple[int, float], ...]:
    """The request's `logit_bias`, and a ban on each token that would end it early or complete a bad word."""
    sampling = sequence.sampling
    banned = list(sampling.stop_token_ids) if sequence.num_output_tokens < sampling.min_tokens else []
    for word in sampling.banned_sequences:
        if len(word) == 1 or tuple(sequence.token_ids[1 - len(word) :]) == word[:-1]:
            banned.append(word[-1])
    if not banned:
        return sampling.logit_bias
    return sampling.logit_bias + tuple((token, -math.inf) for token in banned)
