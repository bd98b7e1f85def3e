"""The header's reader, against the package's, and on damaged files."""

import random
import struct

import gguf
import pytest

from tests.support.gguf_sources import split, write_model
from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import read_gguf


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "model.gguf")


def test_it_reads_what_the_package_does(tmp_path):
    path = tmp_path / "kinds.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(256)
    for kind in gguf.GGUFReader.gguf_scalar_to_np:
        value = -3 if kind.name.startswith(("INT", "FLOAT")) else 1
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value, 0], gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("texts", ["", "é", "a b"])
    for tensor in gguf.GGUFReader(write_model(tmp_path / "model.gguf")).tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    header, oracle = read_gguf(path), gguf.GGUFReader(path)
    assert header.metadata == {
        key: one.contents() for key, one in oracle.fields.items() if "GGUF." not in key
    }
    assert {
        name: (one.type, one.shape, one.offset, one.num_bytes) for name, one in header.tensors.items()
    } == {
        one.name: (one.tensor_type, tuple(one.shape[::-1]), one.data_offset, one.n_bytes)
        for one in oracle.tensors
    }


def stored(header):
    return {
        name: tensor.path.read_bytes()[tensor.offset :][: tensor.num_bytes]
        for name, tensor in header.tensors.items()
    }


def test_any_part_gives_the_whole_model(path, tmp_path):
    parts = split(path, tmp_path / "parts.gguf")
    header = read_gguf(parts[1])
    assert header.paths == tuple(parts) and len(parts) == 3
    assert stored(header) == stored(read_gguf(path))


def test_parts_that_are_missing_or_mixed_up_are_named(path, tmp_path):
    first, second, third = split(path, tmp_path / "parts.gguf")
    other = split(path, tmp_path / "other.gguf", max_tensors=4)[1]
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"{third} is truncated"):
        read_gguf(first)
    split(path, tmp_path / "parts.gguf")
    second.write_bytes(other.read_bytes())
    with pytest.raises(StartupError, match=f"{second} is not a part of the same model"):
        read_gguf(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(StartupError, match=f"{second} is part 3 of 3, but is named as part 2 of 3"):
        read_gguf(first)
    second.unlink()
    with pytest.raises(StartupError, match=f"{second}, a part of a model in 3 files, does not exist"):
        read_gguf(first)
    with pytest.raises(StartupError, match="part 1 of 3, but is named as part 1 of 1"):
        read_gguf(first.rename(tmp_path / "renamed.gguf"))


def with_type(data, type_id):
    # After the name come the number of dimensions and the one dimension.
    start = data.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    return data[:start] + struct.pack("<I", type_id) + data[start + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated: it ends inside its header"),
        (lambda data: data[:2000], "truncated: it ends inside its header"),
        (lambda data: data[:-100], r"truncated: it has [\d,]+ bytes, and its tensors need"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a git-lfs pointer"),
        (lambda data: b"<!doctype html>", "is not a GGUF file: it starts with b'<!doctype"),
        (lambda data: b"tjgg" + data[4:], "GGML format that came before GGUF"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "GGUF version 1"),
        (lambda data: with_type(data, 99), "output_norm.weight in .* has the unknown GGML type 99"),
        (lambda data: with_type(data, gguf.GGMLQuantizationType.Q4_K), "not whole Q4_K blocks of 256"),
    ],
)
def test_a_bad_file_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=message) as caught:
        read_gguf(path)
    assert str(path) in str(caught.value)


def test_no_damage_to_a_header_gives_another_error(path):
    data, rng, num_refused = path.read_bytes(), random.Random(0), 0
    size = min(tensor.offset for tensor in read_gguf(path).tensors.values())
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(-600, 600) % size] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            read_gguf(path)
        except StartupError:
            num_refused += 1
    assert num_refused > 50
