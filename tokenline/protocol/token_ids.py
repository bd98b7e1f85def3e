"""Token ids as little-endian 32-bit integers, which cost next to nothing to send, store and read."""

from array import array
from collections.abc import Iterable


def pack_token_ids(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


def unpack_token_ids(packed: bytes) -> "array[int]":
    return array("i", packed)
