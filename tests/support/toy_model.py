"""A model with no tensors whose output still depends on every cache slot being right."""

import zlib
from typing import ClassVar

from gpu_workers.batch import uniform
from gpu_workers.block_pool import BLOCK_TOKENS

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


def pick(context, draw):
    if draw.candidates:
        scored = [(token, next_token([*context, token], 0)[1]) for token in range(len(ToyVocabulary.pieces))]
        return 0, 0.0, sorted(scored, key=lambda candidate: -candidate[1])[: draw.candidates]
    token, logprob = next_token(context, draw.uniform)
    return token if draw.forced < 0 else draw.forced, logprob, []


class ToyRunner:
    def __init__(self):
        self.cache = {}
        self.rows = 0

    def __call__(self, batch, draws):
        if POISON in batch.tokens:
            raise Crash
        self.rows += len(batch.tokens)
        for source, target in batch.block_copies():
            self.cache |= {(target, slot): self.cache.get((source, slot)) for slot in range(BLOCK_TOKENS)}
        slots_by_row = {}
        for index in range(0, len(batch.chunks), 4):
            first_row, rows, start, table = batch.chunks[index : index + 4]
            slots = [
                (batch.block_tables[table + position // BLOCK_TOKENS], position % BLOCK_TOKENS)
                for position in range(start + rows)
            ]
            for offset in range(rows):
                self.cache[slots[start + offset]] = batch.tokens[first_row + offset]
                slots_by_row[first_row + offset] = slots[: start + offset + 1]
        contexts = [[self.cache[slot] for slot in slots_by_row[row]] for row in batch.output_rows]
        return [pick(contexts[draw.row], draw) for draw in draws]
