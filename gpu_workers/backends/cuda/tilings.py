"""How each kernel's work is divided on each kind of GPU."""

from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from gpu_workers.backends.cuda.kernels.arithmetic import INTERPRETED

Tiling = dict[str, Any]

# Left free, the compiler may fuse a multiply and an add in one tiling and not in another.
NO_FUSION = {"enable_fp_fusion": False}
# The most rows for each matmul tiling but the last. The interpreter is slow, so there they are few.
MATMUL_ROW_LIMITS = (4, 12, 20) if INTERPRETED else (64, 256, 1024)
# Never fewer: Hopper would switch to another instruction, which may round differently.
_MIN_TILE_ROWS = 64
# As a router's. Large tiles would be few, and mostly empty.
_FEW_OUTPUTS = 32 if INTERPRETED else 128
_MAX_STAGES = 4
# Where no other program shares its multiprocessor, one must keep more of its reads in flight.
_MAX_STAGES_ALONE = 8
# Unless it is told this limit, ptxas may spill to stay under a lower one.
_MAX_REGISTERS = 255
# Of a head, in one program of attention.
_MAX_VALUE_DIMS = 128
_KIB = 1024
_BYTES_PER_NUMBER = 2


class Gpu(NamedTuple):
    # As in 90 for sm_90.
    capability: int
    num_multiprocessors: int
    # The most that one program may have.
    shared_bytes: int
    # Rows for each expert, on average, above which experts take their larger tiling.
    few_rows_per_expert: int = 4 if INTERPRETED else 64

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return cls(0, 1, 163 * _KIB)
        found: Any = torch.cuda.get_device_properties(device)
        return cls(
            10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
        )

    @property
    def has_wgmma(self) -> bool:
        """Hopper's matmuls read shared memory, so they need fewer registers. 0 is the interpreter."""
        return self.capability in (0, 90)

    def num_programs_to_fill(self, programs_per_item: int, per_multiprocessor: int = 4) -> int:
        """For a kernel whose programs take every so many items, so that a graph's grid suits any batch."""
        return int(cdiv(per_multiprocessor * self.num_multiprocessors, max(1, programs_per_item)))


def matmul_tiling(gpu: Gpu, num_rows: int, num_outputs: int, is_gated: bool, is_dense: bool) -> Tiling:
    """Few rows get narrow, deep tiles, so that every multiprocessor helps to read the weights."""
    few, some, many = MATMUL_ROW_LIMITS
    halves, depth = 1 + is_gated, _depth(gpu, is_dense)
    if num_rows <= few:
        columns = 16 if cdiv(num_outputs, 16) <= gpu.num_multiprocessors else 32
        is_alone = cdiv(num_outputs, columns) <= gpu.num_multiprocessors
        return _staged(gpu, halves, _MIN_TILE_ROWS, columns, 128 if is_dense else depth, 4, is_alone)
    if num_rows <= some or num_outputs <= _FEW_OUTPUTS:
        columns = 64 if is_dense else _quantized_columns(gpu, halves)
        return _staged(gpu, halves, _MIN_TILE_ROWS, columns, depth, num_warps=4)
    if num_rows > many and is_dense and gpu.has_wgmma:
        return _staged(gpu, halves, 128, 256 // halves, depth, num_warps=8)
    return _large_tiling(gpu, halves, is_dense)


def expert_tiling(gpu: Gpu, num_pairs: int, num_experts: int, is_gated: bool, is_dense: bool) -> Tiling:
    halves = 1 + is_gated
    if num_pairs <= gpu.few_rows_per_expert * num_experts:
        columns = 64 // halves if is_dense else _quantized_columns(gpu, halves)
        return _staged(gpu, halves, _MIN_TILE_ROWS, columns, _depth(gpu, is_dense), num_warps=4)
    return _large_tiling(gpu, halves, is_dense)


def _large_tiling(gpu: Gpu, halves: int, is_dense: bool) -> Tiling:
    depth = _depth(gpu, is_dense)
    if is_dense:
        return _staged(gpu, halves, 128, 128 // halves, depth, num_warps=8)
    # Weights are widened in registers; without wgmma, by every warp that needs them.
    if gpu.has_wgmma:
        return _staged(gpu, halves, 128, 64, depth, num_warps=8)
    if halves == 1:
        return _staged(gpu, halves, 128, 128, depth, num_warps=8)
    return _staged(gpu, halves, _MIN_TILE_ROWS, 32, depth, num_warps=4)


def _quantized_columns(gpu: Gpu, halves: int) -> int:
    """The most that four warps can widen at once."""
    return 32 if gpu.has_wgmma else 64 // halves


def _depth(gpu: Gpu, is_dense: bool) -> int:
    """A quantized weight has one for all rows: the compiler may reorder a tile's inputs as it widens them."""
    return 128 if gpu.has_wgmma and not is_dense else 64


def _staged(
    gpu: Gpu, halves: int, rows: int, columns: int, inputs: int, num_warps: int, is_alone: bool = False
) -> Tiling:
    """Two small programs share a multiprocessor, so that one reads while the other starts or ends."""
    stage_bytes = (rows + halves * columns) * inputs * _BYTES_PER_NUMBER
    num_buffers = gpu.shared_bytes // (2 if num_warps == 4 and not is_alone else 1) // stage_bytes
    # Without wgmma, one stage is in registers.
    num_stages = max(
        2, min(_MAX_STAGES_ALONE if is_alone else _MAX_STAGES, num_buffers + (not gpu.has_wgmma))
    )
    return {
        "tile_rows": rows,
        "tile_columns": columns,
        "tile_inputs": inputs,
        "has_wgmma": gpu.has_wgmma,
        "num_warps": num_warps,
        "num_stages": num_stages,
        "maxnreg": _MAX_REGISTERS,
    }


def queries_per_tile(queries_per_kv: int) -> int:
    return max(_MIN_TILE_ROWS, int(next_power_of_2(queries_per_kv)))


def attention_programs_per_item(num_kv_heads: int, head_dim: int) -> int:
    return num_kv_heads * int(cdiv(head_dim, _MAX_VALUE_DIMS))


def attention_tiling(gpu: Gpu, head_dim: int, queries_per_kv: int) -> Tiling:
    """One for prefill and decode, since a softmax's bits depend on it."""
    padded_head_dim = max(32, padded_dim(head_dim))
    tile_queries, tile_dims = queries_per_tile(queries_per_kv), min(padded_head_dim, _MAX_VALUE_DIMS)

    def fits(tile_keys: int, num_stages: int) -> bool:
        # A tile's loads wait for its block ids, so each tile that is read ahead takes two stages.
        num_tiles = num_stages // 2 + gpu.has_wgmma
        numbers = tile_queries * padded_head_dim + num_tiles * tile_keys * (padded_head_dim + tile_dims)
        return numbers * _BYTES_PER_NUMBER < gpu.shared_bytes

    # More would spill registers.
    most_keys = 64 if gpu.has_wgmma and padded_head_dim <= 128 else 32
    tile_keys, num_stages = next((one for one in [(most_keys, 5), (16, 5)] if fits(*one)), (16, 3))
    return {
        "padded_head_dim": padded_head_dim,
        "tile_queries": tile_queries,
        "tile_keys": tile_keys,
        "tile_dims": tile_dims,
        "num_warps": 4,
        "num_stages": num_stages,
        "maxnreg": _MAX_REGISTERS,
    }


def padded_dim(size: int) -> int:
    return max(16, int(next_power_of_2(size)))


def rows_per_program(numbers_per_row: int, numbers_per_program: int = 1024) -> int:
    """Both are powers of two. The interpreter's time goes by the count of programs."""
    return 64 if INTERPRETED else max(1, numbers_per_program // numbers_per_row)


def warps_for(numbers_per_program: int) -> int:
    return min(16, max(4, numbers_per_program // 512))
