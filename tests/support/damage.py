"""Ways to damage a file, by name."""

import os
import random


def _overwrite(path, offset, data):
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_bit(path, offset):
    with path.open("rb") as file:
        file.seek(offset)
        _overwrite(path, offset, bytes([file.read(1)[0] ^ 0x40]))


def truncate(path, size):
    path.chmod(0o600)
    os.truncate(path, size)


def _size(path):
    return path.stat().st_size


DAMAGE = {
    "first bit": lambda path: flip_bit(path, 0),
    "middle bit": lambda path: flip_bit(path, _size(path) // 2),
    "late bit": lambda path: flip_bit(path, _size(path) - 100),
    "last bit": lambda path: flip_bit(path, _size(path) - 1),
    "noise": lambda path: _overwrite(path, 0, random.Random(0).randbytes(_size(path))),
    "NaNs": lambda path: _overwrite(path, 0, b"\xff" * _size(path)),
    "one byte short": lambda path: truncate(path, _size(path) - 1),
    "cut early": lambda path: truncate(path, min(5000, _size(path) // 20)),
    "emptied": lambda path: truncate(path, 0),
    "longer": lambda path: truncate(path, _size(path) + 4097),
    "removed": lambda path: path.unlink(),
}
