"""Unpacks integers of up to 8 bits."""

import torch


def unpack_bits(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Each row is a little-endian stream of `count` fields. Gives one in each uint8."""
    num_rows = len(packed)
    if not num_rows:
        return torch.empty(0, count, dtype=torch.uint8)
    stream = packed.contiguous().flatten().view(torch.uint8).view(num_rows, -1)
    if bits == 8:
        fields = stream
    elif bits == 4:
        # Several times as fast as writing every other byte.
        pairs = stream.to(torch.int16)
        for piece in pairs.split(256):
            piece.bitwise_or_(piece << 4).bitwise_and_(0x0F0F)
        fields = pairs.view(torch.uint8)
    else:
        fields = _unpack_any_width(stream, bits)
    return fields[:, :count].contiguous()


def num_words(count: int, bits: int) -> int:
    """The int32 words that hold `count` fields."""
    return -(-count * bits // 32)


def _unpack_any_width(stream: torch.Tensor, bits: int) -> torch.Tensor:
    # Eight fields fill `bits` bytes.
    runs = torch.nn.functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    fields = torch.empty(*runs.shape[:2], 8, dtype=torch.uint8)
    for position in range(8):
        byte, shift = divmod(position * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields[..., position] = field & (2**bits - 1)
    return fields.flatten(1)
