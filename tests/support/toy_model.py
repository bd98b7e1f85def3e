"""A model with no tensors whose output still depends on every cache slot being right."""

import zlib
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
    def __init__(self):
        self.cache = {}
        self.rows = 0

    def __call__(self, batch, sampler_inputs):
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
        contexts = [[self.cache[slot] for slot in slots_by_row[row]] for row in batch.logits_indices]
        return [sample(contexts[params.row], params) for params in sampler_inputs]
