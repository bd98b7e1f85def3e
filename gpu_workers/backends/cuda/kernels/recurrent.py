"""Mixers with a state of fixed size. A program takes every so many chunks, and each chunk's rows in order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import activate, only_if, sigmoid


class Chunks(NamedTuple):
    count: Any
    query_start_loc: Any
    first_positions: Any
    state_slots: Any
    # For each row: a slot that also gets the state after it, or -1.
    save_slots: Any


@triton.jit
def _conv_inputs(
    source: tl.tensor,
    source_stride: tl.tensor,
    history: tl.tensor,
    has_history: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    width: tl.tensor,
    num_taps: tl.constexpr,
) -> tl.tensor:
    """`places` count from the chunk's first row. Those before it are in the history."""
    new = tl.load(source + places * source_stride, mask & (places >= 0), 0.0).to(tl.float32)
    old = tl.load(history + (places + num_taps - 1) * width, only_if(mask & (places < 0), has_history), 0.0)
    return tl.where(places >= 0, new, old)


@triton.jit
def causal_conv(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    chunks: Chunks,
    output: tl.tensor,
    source_stride: tl.tensor,
    width: tl.tensor,
    num_taps: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """A state is the last inputs: [slot, tap, column]."""
    columns = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)[None, :]
    is_column, state_size = columns < width, (num_taps - 1) * width
    for chunk in range(tl.program_id(1), tl.load(chunks.count), tl.num_programs(1)):
        first_row = tl.load(chunks.query_start_loc + chunk)
        num_rows = tl.load(chunks.query_start_loc + chunk + 1) - first_row
        own_source = source + first_row.to(tl.int64) * source_stride + columns
        history = states + tl.load(chunks.state_slots + chunk).to(tl.int64) * state_size + columns
        has_history = tl.load(chunks.first_positions + chunk) > 0
        for start in range(0, num_rows, tile_rows):
            places = start + tl.arange(0, tile_rows)[:, None]
            mask = (places < num_rows) & is_column
            save_slots = tl.load(chunks.save_slots + first_row + places, places < num_rows, -1).to(tl.int64)
            sums = tl.zeros((tile_rows, tile_columns), tl.float32)
            for tap in tl.static_range(num_taps):
                inputs = _conv_inputs(
                    own_source,
                    source_stride,
                    history,
                    has_history,
                    places + (tap + 1 - num_taps),
                    mask,
                    width,
                    num_taps,
                )
                sums += inputs * tl.load(weight + tap * width + columns, is_column, 0.0)
                if tap > 0:
                    saved = states + save_slots * state_size + (tap - 1) * width + columns
                    tl.store(saved, inputs, mask & (save_slots >= 0))
            if bias is not None:
                sums += tl.load(bias + columns, is_column, 0.0)
            offsets = (first_row + places).to(tl.int64) * width + columns
            tl.store(output + offsets, activate(sums, activation), mask)
        for tap in tl.static_range(num_taps - 1):
            place = tl.full((1, 1), tap + 1 - num_taps, tl.int32) + num_rows
            kept = _conv_inputs(
                own_source, source_stride, history, has_history, place, is_column, width, num_taps
            )
            # Other threads may still be reading the entry that this replaces.
            tl.debug_barrier()
            tl.store(history + tap * width, kept, is_column)


@triton.jit
def _unit_length(head: tl.tensor) -> tl.tensor:
    return head * tl.rsqrt(tl.sum(head * head, 1) + 1e-6)[:, None]


@triton.jit
def _softplus(value: tl.tensor) -> tl.tensor:
    # Below this, 1 + small would lose most of its digits.
    small = tl.exp(-tl.abs(value))
    return tl.maximum(value, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def gated_delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    chunks: Chunks,
    output: tl.tensor,
    gates_stride: tl.tensor,
    output_scale: tl.tensor,
    num_key_heads: tl.constexpr,
    num_value_heads: tl.constexpr,
    key_dim: tl.constexpr,
    padded_key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    tile_values: tl.constexpr,
) -> None:
    """A program has some value dimensions of one head. A state is [slot, head, value, key]."""
    head, value_tile = tl.program_id(0) % num_value_heads, tl.program_id(0) // num_value_heads
    key_dims, value_dims = (
        tl.arange(0, padded_key_dim)[None, :],
        value_tile * tile_values + tl.arange(0, tile_values),
    )
    is_key, is_value = key_dims < key_dim, value_dims < value_dim
    keys_width: tl.constexpr = num_key_heads * key_dim
    values_width: tl.constexpr = num_value_heads * value_dim
    query_columns = head // (num_value_heads // num_key_heads) * key_dim + key_dims
    value_columns = head * value_dim + value_dims
    in_state, state_offsets = is_value[:, None] & is_key, value_columns[:, None] * key_dim + key_dims
    decay_rate, head_dt_bias = tl.load(decay_rates + head), tl.load(dt_bias + head)

    for chunk in range(tl.program_id(1), tl.load(chunks.count), tl.num_programs(1)):
        own_state = states + tl.load(chunks.state_slots + chunk).to(tl.int64) * (values_width * key_dim)
        state = tl.load(
            own_state + state_offsets, only_if(in_state, tl.load(chunks.first_positions + chunk) > 0), 0.0
        )
        first_row = tl.load(chunks.query_start_loc + chunk).to(tl.int64)
        for place in range(tl.load(chunks.query_start_loc + chunk + 1) - first_row):
            row = first_row + place
            heads = qkv + row * (2 * keys_width + values_width)
            query = _unit_length(tl.load(heads + query_columns, is_key, 0.0))
            key = _unit_length(tl.load(heads + keys_width + query_columns, is_key, 0.0))
            value = tl.load(heads + 2 * keys_width + value_columns, is_value, 0.0)
            own_gates = gates + row * gates_stride + head
            state *= tl.exp(-decay_rate * _softplus(tl.load(own_gates + num_value_heads) + head_dt_bias))
            deltas = (value - tl.sum(state * key, 1)) * sigmoid(tl.load(own_gates))
            state += deltas[:, None] * key
            tl.store(
                output + row * values_width + value_columns, tl.sum(state * query, 1) * output_scale, is_value
            )
            save_slot = tl.load(chunks.save_slots + row).to(tl.int64)
            if save_slot >= 0:
                tl.store(states + save_slot * (values_width * key_dim) + state_offsets, state, in_state)
        tl.store(own_state + state_offsets, state, in_state)
