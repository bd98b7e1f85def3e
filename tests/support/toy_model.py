"""A model with no tensors whose output still depends on every cache slot being right."""

import zlib
from dataclasses import replace
from typing import ClassVar

from gpu_workers.kv_cache.spec import BLOCK_SIZE
from gpu_workers.sampling.interface import NO_TOKEN, SamplerOutput
from gpu_workers.sampling.rng import uniform

POISON = 99


class Crash(Exception):
    pass


class ToyVocabulary:
    pieces: ClassVar = [
        b"<eos>",
        b"a",
        b"b",
        b" ",
        b"ab",
        b"\xf0\x9f",
        b"\x99\x82",
        b"ba ",
        b"\xff",
        b"c",
        b"\n",
    ]
    special = frozenset({0})

    def piece(self, token):
        return self.pieces[token]


def next_token(context, chance):
    mixed = zlib.crc32(bytes(context)) + int(chance * 1000)
    return mixed % len(ToyVocabulary.pieces), -(mixed % 97) / 8


def expected_tokens(prompt, max_tokens, sampling, stream=0):
    tokens = []
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in sampling.stop_token_ids):
        chance = uniform(sampling.seed, stream, len(tokens)) if sampling.temperature else 0
        tokens.append(next_token([*prompt, *tokens], chance)[0])
    return tokens


def sample(context, params):
    if params.num_beam_candidates:
        scored = [(token, next_token([*context, token], 0)[1]) for token in range(len(ToyVocabulary.pieces))]
        scored.sort(key=lambda candidate: -candidate[1])
        return SamplerOutput(0, 0.0, scored[: params.num_beam_candidates])
    token, logprob = next_token(context, params.uniform)
    return SamplerOutput(token if params.forced_token == NO_TOKEN else params.forced_token, logprob, [])


class ToyRunner:
    """With window blocks or state slots, it also checks that those hold what the blocks do."""

    def __init__(self, sliding_window=0):
        self.cache = {}
        self.sliding_window = sliding_window
        # Each slot of a window block, and each state, holds all the tokens up to its own.
        self.window_cache = {}
        self.states = {}
        self.rows = 0

    def __call__(self, batch, sampler_inputs):
        self.forward(batch)
        return self.launch_sampling(sampler_inputs)()

    def launch_sampling(self, sampler_inputs):
        self._outputs = outputs = [
            sample(self._logits_context(params.row), params) for params in sampler_inputs
        ]
        return lambda: outputs

    def forward(self, batch):
        input_ids = [token if token >= 0 else self._outputs[-1 - token].token_id for token in batch.input_ids]
        batch = replace(batch, input_ids=input_ids)
        if POISON in batch.input_ids:
            raise Crash
        self.rows += len(batch.input_ids)
        for source, target in batch.blocks_to_copy():
            self.cache |= {(target, slot): self.cache.get((source, slot)) for slot in range(BLOCK_SIZE)}
        slots_by_row = {}
        for chunk in batch.chunks():
            slots = [
                (batch.block_tables[chunk.block_table_start + position // BLOCK_SIZE], position % BLOCK_SIZE)
                for position in range(chunk.first_position + chunk.num_rows)
            ]
            for offset in range(chunk.num_rows):
                row, position = chunk.first_row + offset, chunk.first_position + offset
                self.cache[slots[position]] = batch.input_ids[row]
                slots_by_row[row] = slots[: position + 1]

        def context_of(row):
            return [self.cache[slot] for slot in slots_by_row[row]]

        if batch.window_tables:
            self._check_windows(batch, context_of)
        if batch.state_slots:
            self._check_states(batch, context_of)
        self._logits_context = lambda row: context_of(batch.logits_indices[row])

    def _check_windows(self, batch, context_of):
        cache = self.window_cache
        for source, target in batch.window_blocks_to_copy():
            cache |= {(target, slot): cache.get((source, slot)) for slot in range(BLOCK_SIZE)}
        reads = []
        for chunk in batch.chunks():
            context, end = (
                context_of(chunk.first_row + chunk.num_rows - 1),
                chunk.first_position + chunk.num_rows,
            )
            for position in range(max(0, chunk.first_position + 1 - self.sliding_window), end):
                block = batch.window_tables[chunk.block_table_start + position // BLOCK_SIZE]
                reads.append(((block, position % BLOCK_SIZE), context[: position + 1]))
                if position >= chunk.first_position:
                    cache[reads[-1][0]] = reads[-1][1]
        assert all(cache[slot] == expected for slot, expected in reads)

    def _check_states(self, batch, context_of):
        written = [*batch.state_slots, *batch.state_save_slots]
        assert len(set(written)) == len(written) and len(set(batch.state_save_rows)) == len(
            batch.state_save_rows
        )
        for source, target in batch.states_to_copy():
            self.states[target] = self.states[source]
        save_slots = dict(zip(batch.state_save_rows, batch.state_save_slots, strict=True))
        for chunk, slot in zip(batch.chunks(), batch.state_slots, strict=True):
            state = self.states[slot] if chunk.first_position else []
            for row in range(chunk.first_row, chunk.first_row + chunk.num_rows):
                state = [*state, batch.input_ids[row]]
                if row in save_slots:
                    self.states[save_slots[row]] = state
            assert state == context_of(row)
            self.states[slot] = state
