"""Token ids as little-endian 32-bit integers, which cost next to nothing to send, store and read."""

from array import array
from collections.abc import Iterable

# Beside a request's log, Redis keeps a pair of these for each token: its choice, and then its id. A choice's
# last token has this in place of its id. A `beams` event has a pair for each beam: -1 - parent, and its id.
CHOICE_FINISHED = -1
PACKED_TOKEN_BYTES = 8


def pack_token_ids(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


def unpack_token_ids(packed: bytes) -> "array[int]":
    return array("i", packed)
