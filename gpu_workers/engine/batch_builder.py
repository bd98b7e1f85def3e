"""Turns what the scheduler decided into the data that a model runner takes."""

from gpu_workers.batch import Batch
from gpu_workers.engine.chunks import SchedulerOutput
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
    return batch, sampler_inputs


def _scoring_input(sequence: Sequence, row: int, prompt_token: int) -> SamplerInput:
    num_top_logprobs = sequence.sampling.top_logprobs or 0
    return SamplerInput(row=row, num_top_logprobs=num_top_logprobs, forced_token=prompt_token)


def _sampling_input(sequence: Sequence, row: int) -> SamplerInput:
    sampling, rules, random_number = sequence.sampling, sequence.rules, 0.0
    if sampling.temperature:
        random_number = uniform(sampling.seed, sequence.rng_stream, len(sequence.output_ids))
    return SamplerInput(
        row=row,
        temperature=sampling.temperature,
        uniform=random_number,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
        logit_bias=rules.logit_bias(sequence),
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        history=sequence.tokens(0, sequence.num_tokens) if rules.has_penalty else None,
        num_prompt_tokens=sequence.prompt.num_tokens,
        grammar_bitmask=sequence.grammar.bitmask if sequence.grammar else None,
        num_top_logprobs=sampling.top_logprobs or 0,
        num_beam_candidates=rules.num_beam_candidates,
    )
