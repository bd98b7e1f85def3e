"""Turns what the scheduler decided into the data that a model runner takes."""

from gpu_workers.batch import Batch, pack_sealed
from gpu_workers.engine.chunks import ScheduledChunk, SchedulerOutput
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
    if scheduled.sealed_blocks or scheduled.sealed_side_units:
        batch.sealed_blocks = pack_sealed(scheduled.sealed_blocks)
        batch.sealed_side_units = pack_sealed(scheduled.sealed_side_units)
    sampler_inputs: list[SamplerInput] = []
    for chunk in scheduled.chunks:
        sequence, start, end, num_logits, draft_tokens = chunk
        if num_logits == 1 and end == sequence.num_tokens and not draft_tokens:
            # The usual chunk, which ends its sequence and samples one token.
            sampler_inputs.append(_sampling_input(sequence, len(sampler_inputs)))
            batch.add_chunk(sequence.tokens(start, end), start, sequence.block_table, 1)
        else:
            _add_any_chunk(chunk, batch, sampler_inputs)
    if scheduled.side_cache:
        scheduled.side_cache.add_to_batch(batch, [chunk.sequence for chunk in scheduled.chunks])
    return batch, sampler_inputs


def _add_any_chunk(chunk: ScheduledChunk, batch: Batch, sampler_inputs: list[SamplerInput]) -> None:
    sequence, start, end, num_logits, draft_tokens = chunk
    for next_position in range(end - num_logits + 1, end + 1):
        row = len(sampler_inputs)
        if next_position < sequence.num_tokens:
            sampler_inputs.append(_scoring_input(sequence, row, sequence.prompt.token_ids[next_position]))
        else:
            sampler_inputs.append(_sampling_input(sequence, row))
    # The sequence holds its drafts for now, so that each one's row samples as it would a step later.
    for token in draft_tokens:
        sequence.append_token(token)
        sampler_inputs.append(_sampling_input(sequence, len(sampler_inputs)))
    end_of_drafts = end + len(draft_tokens)
    batch.add_chunk(
        token_ids=sequence.tokens(start, end_of_drafts),
        first_position=start,
        block_table=sequence.block_table[: blocks_for(end_of_drafts)],
        num_logits=num_logits + len(draft_tokens),
    )
    if draft_tokens:
        sequence.drop_draft_tokens(len(draft_tokens))


def _scoring_input(sequence: Sequence, row: int, prompt_token: int) -> SamplerInput:
    num_top_logprobs = max(sequence.sampling.top_logprobs or 0, sequence.sampling.prompt_logprobs or 0)
    return SamplerInput(row=row, num_top_logprobs=num_top_logprobs, forced_token=prompt_token)


def _sampling_input(sequence: Sequence, row: int) -> SamplerInput:
    sampling, rules = sequence.sampling, sequence.rules
    # Every decoding sequence comes here, and setting fields is several times quicker than passing keywords.
    params = SamplerInput(row)
    params.temperature = sampling.temperature
    params.top_k = sampling.top_k
    params.top_p = sampling.top_p
    params.min_p = sampling.min_p
    params.typical_p = sampling.typical_p
    params.num_top_logprobs = sampling.top_logprobs or 0
    params.num_beam_candidates = rules.num_beam_candidates
    if sampling.temperature:
        params.uniform = uniform(sampling.seed, sequence.rng_stream, len(sequence.output_ids))
    if rules.has_bias:
        params.logit_bias = rules.logit_bias(sequence)
    if rules.has_penalty:
        params.repetition_penalty = sampling.repetition_penalty
        params.frequency_penalty = sampling.frequency_penalty
        params.presence_penalty = sampling.presence_penalty
        params.history = sequence.tokens(0, sequence.num_tokens)
        params.num_prompt_tokens = sequence.num_prompt_tokens
    if sequence.grammar:
        params.grammar_bitmask = sequence.grammar.bitmask
    return params
