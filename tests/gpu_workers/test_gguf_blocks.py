"""The `gguf` package's dequantized weights are the oracle."""

import gguf
import numpy as np
import pytest
import torch

from gpu_workers.layers.grouped_weight import GroupedWeight
from gpu_workers.layers.weight import dense
from gpu_workers.weights.gguf import rows as row_reading
from gpu_workers.weights.gguf.blocks import decode, type_names
from gpu_workers.weights.gguf.rows import read_rows
from tests.support.gguf_files import BLOCK_TYPES, FLOAT_TYPES, random_tensor, write_gguf
from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import read_gguf

TYPES = [*FLOAT_TYPES, *BLOCK_TYPES]


def stored(tmp_path, type_name, shape):
    data, _ = random_tensor(np.random.default_rng(0), shape, type_name)
    path = write_gguf(tmp_path / "a.gguf", "llama", {}, {"first": np.ones(7), "matrix": (data, type_name)})
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
    return read_gguf(path).tensors["matrix"], torch.tensor(values).flatten(0, -2)


def test_every_supported_type_is_tested():
    assert sorted(type_names()) == sorted(TYPES)


@pytest.mark.parametrize("type_name", TYPES)
def test_any_bytes_decode_to_the_packages_values(type_name):
    ggml_type = gguf.GGMLQuantizationType[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    data = np.random.default_rng(0).integers(0, 256, (100, 768 // block_size * block_bytes), np.uint8)
    if type_name == "NVFP4":
        # Its scales have no sign.
        data.reshape(-1, block_bytes)[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        expected = torch.tensor(gguf.dequantize(data, ggml_type))
    weight = decode(ggml_type, data.copy())
    torch.testing.assert_close(dense(weight).float(), expected, rtol=0, atol=0, equal_nan=True)
    assert isinstance(weight, GroupedWeight) == (type_name not in ("F32", "BF16"))


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_codes_need_no_more_bits_than_the_file_gives_them(type_name):
    data, _ = random_tensor(np.random.default_rng(0), (8, 256), type_name)
    weight = decode(gguf.GGMLQuantizationType[type_name], data)
    assert int(weight.codes.max()).bit_length() == weight.bits
    factor_bytes = sum(level.values.nbytes for level in weight.levels())
    assert weight.codes.numel() * weight.bits / 8 + factor_bytes <= 1.2 * data.nbytes


@pytest.mark.parametrize("type_name", TYPES)
def test_rows_come_in_the_order_asked_for_across_pieces(type_name, tmp_path, monkeypatch):
    monkeypatch.setattr(row_reading, "_PIECE_SIZE", 4 * 512)
    tensor, expected = stored(tmp_path, type_name, (3, 7, 512))
    for rows in ([], [20], [3, 4, 5], [9, 2, 3, 20, 19, 0, 11, 12, 13, 1], list(range(21))):
        weight = read_rows(tensor, np.array(rows, np.int64))
        assert torch.equal(dense(weight).float(), expected[rows])


def test_only_the_rows_asked_for_are_read(tmp_path):
    tensor, expected = stored(tmp_path, "Q4_0", (64, 32))
    with tensor.path.open("r+b") as file:
        file.truncate(tensor.offset + 10 * 18 + 5)
    assert torch.equal(dense(read_rows(tensor, np.arange(4, 10))), expected[4:10])
    with pytest.raises(StartupError, match=r"a\.gguf was truncated while it was being loaded"):
        read_rows(tensor, np.arange(4, 11))
