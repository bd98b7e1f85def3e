"""Turns what the scheduler decided into the data that a model runner takes."""

from array import array

from gpu_workers.batch import Batch, pack_sealed
from gpu_workers.engine.chunks import ScheduledChunk, SchedulerOutput
from gpu_workers.engine.sequence import Sequence
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.sampling.interface import SamplerInput
from gpu_workers.sampling.rng import uniform_at


def build_batch(scheduled: SchedulerOutput) -> Batch:
    batch = Batch()
    for source, target in scheduled.blocks_to_copy:
        batch.copy_sources.append(source)
        batch.copy_targets.append(target)
    if scheduled.sealed_blocks or scheduled.sealed_side_units:
        batch.sealed_blocks = pack_sealed(scheduled.sealed_blocks)
        batch.sealed_side_units = pack_sealed(scheduled.sealed_side_units)
    for sequence, start, end, num_logits, draft_tokens in scheduled.chunks:
        if (
            num_logits == 1
            and end == sequence.num_tokens == start + 1
            and sequence.output_ids
            and not draft_tokens
        ):
            batch.add_decoding_row(sequence.output_ids[-1], start, sequence.block_table)
        else:
            batch.add_chunk(
                token_ids=sequence.tokens(start, end) + array("i", draft_tokens),
                first_position=start,
                block_table=sequence.block_table[: blocks_for(end + len(draft_tokens))],
                num_logits=num_logits + len(draft_tokens),
            )
    if scheduled.side_cache:
        scheduled.side_cache.add_to_batch(batch, [chunk.sequence for chunk in scheduled.chunks])
    return batch


def build_sampler_inputs(
    chunks: list[ScheduledChunk], first_rows: list[int] | None = None
) -> list[SamplerInput]:
    """One for each row of logits. If these are not all of a batch's chunks, give each one's first row."""
    sampler_inputs: list[SamplerInput] = []
    for index, chunk in enumerate(chunks):
        sequence, _, end, num_logits, draft_tokens = chunk
        row = first_rows[index] if first_rows else len(sampler_inputs)
        if num_logits == 1 and end == sequence.num_tokens and not draft_tokens:
            # The usual chunk, which ends its sequence and samples one token.
            sampler_inputs.append(_sampling_input(sequence, row))
        else:
            sampler_inputs += _any_sampler_inputs(chunk, row)
    return sampler_inputs


def _any_sampler_inputs(chunk: ScheduledChunk, first_row: int) -> list[SamplerInput]:
    sequence, _, end, num_logits, draft_tokens = chunk
    inputs = []
    for row, next_position in enumerate(range(end - num_logits + 1, end + 1), start=first_row):
        if next_position < sequence.num_tokens:
            inputs.append(_scoring_input(sequence, row, sequence.prompt.token_ids[next_position]))
        else:
            inputs.append(_sampling_input(sequence, row))
    # The sequence holds its drafts for now, so that each one's row samples as it would a step later.
    for row, token in enumerate(draft_tokens, start=first_row + num_logits):
        sequence.append_token(token)
        inputs.append(_sampling_input(sequence, row))
    if draft_tokens:
        sequence.drop_draft_tokens(len(draft_tokens))
    return inputs


def _scoring_input(sequence: Sequence, row: int, prompt_token: int) -> SamplerInput:
    num_top_logprobs = max(sequence.sampling.top_logprobs or 0, sequence.sampling.prompt_logprobs or 0)
    return SamplerInput(row=row, num_top_logprobs=num_top_logprobs, forced_token=prompt_token)


def _sampling_input(sequence: Sequence, row: int) -> SamplerInput:
    sampling, rules = sequence.sampling, sequence.rules
    uniform = uniform_at(sequence.rng_state, len(sequence.output_ids)) if sampling.temperature else 0.0
    # Every decoding sequence comes here, and keywords would take several times as long.
    params = SamplerInput(
        row, sampling.temperature, uniform, sampling.top_k, sampling.top_p, sampling.min_p, sampling.typical_p
    )
    params.num_top_logprobs = sampling.top_logprobs or 0
    params.num_beam_candidates = rules.num_beam_candidates
    if rules.has_bias:
        params.logit_bias = rules.logit_bias(sequence)
    if rules.has_penalty:
        params.repetition_penalty = sampling.repetition_penalty
        params.frequency_penalty = sampling.frequency_penalty
        params.presence_penalty = sampling.presence_penalty
        # Only the repetition penalty looks at the prompt.
        if sampling.repetition_penalty != 1:
            params.history = sequence.prompt.token_ids + sequence.output_ids
            params.num_prompt_tokens = sequence.num_prompt_tokens
        elif sequence.output_ids:
            params.history = sequence.output_ids[:]
    if sequence.grammar:
        params.grammar_bitmask = sequence.grammar.bitmask
    return params
