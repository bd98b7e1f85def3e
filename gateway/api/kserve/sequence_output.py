"""The tokens of one choice or one beam, kept so that adding one costs the same however many there are."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.http.spool import Column

_TOKENS_PER_BLOCK = 128
_TOKEN_ID = struct.Struct("I")
_LOGPROB = struct.Struct("d")
_LOGPROBS_OFFSET = _TOKENS_PER_BLOCK * _TOKEN_ID.size
_TEXT_OFFSET = _LOGPROBS_OFFSET + _TOKENS_PER_BLOCK * _LOGPROB.size


class _Block(NamedTuple):
    """Where a run of tokens is in a column: their ids, then their logprobs, then their text."""

    column: Column
    start: int
    size: int

    def read(self, start: int, stop: int) -> bytes:
        return b"".join(self.column.chunks(self.start + start, self.start + stop))


class SequenceOutput(NamedTuple):
    """It never changes. A longer one shares its full blocks, as do beams with a common parent."""

    cumulative_logprob: float = 0.0
    num_tokens: int = 0
    # In bytes of UTF-8.
    text_size: int = 0
    full_blocks: tuple[_Block, ...] = ()
    # Of the tokens after the full blocks.
    last_token_ids: bytes = b""
    last_logprobs: bytes = b""
    last_text: bytes = b""

    def with_token(self, token_id: int, text: str, logprob: float, column: Column) -> "SequenceOutput":
        """If the token fills a block, that is written to `column`."""
        cumulative_logprob, num_tokens, text_size, full_blocks, token_ids, logprobs, last_text = self
        encoded_text = text.encode()
        cumulative_logprob += logprob
        num_tokens += 1
        text_size += len(encoded_text)
        token_ids += _TOKEN_ID.pack(token_id)
        logprobs += _LOGPROB.pack(logprob)
        last_text += encoded_text
        if num_tokens % _TOKENS_PER_BLOCK == 0:
            data = token_ids + logprobs + last_text
            full_blocks += (_Block(column, len(column), len(data)),)
            column.append(data)
            token_ids = logprobs = last_text = b""
        return SequenceOutput(
            cumulative_logprob, num_tokens, text_size, full_blocks, token_ids, logprobs, last_text
        )

    def token_id_pieces(self) -> Iterator[Sequence[int]]:
        for block in self.full_blocks:
            yield array(_TOKEN_ID.format, block.read(0, _LOGPROBS_OFFSET))
        yield array(_TOKEN_ID.format, self.last_token_ids)

    def logprob_pieces(self) -> Iterator[Sequence[float]]:
        for block in self.full_blocks:
            yield array(_LOGPROB.format, block.read(_LOGPROBS_OFFSET, _TEXT_OFFSET))
        yield array(_LOGPROB.format, self.last_logprobs)

    def text_pieces(self) -> Iterator[str]:
        for block in self.full_blocks:
            yield block.read(_TEXT_OFFSET, block.size).decode()
        yield self.last_text.decode()
