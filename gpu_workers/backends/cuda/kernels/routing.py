"""Picks each token's experts, and adds their outputs up.

A pair is a token with one of its experts. A token's pairs are next to each other, in order of expert id.
"""

import triton
import triton.language as tl

from gpu_workers.backends.cuda.kernels.arithmetic import sigmoid


@triton.jit
def _best(keys: tl.tensor, is_candidate: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's highest key, and its id. Ties go to the lower id."""
    best_key = tl.max(tl.where(is_candidate, keys, float("-inf")), 1)[:, None]
    return best_key, tl.min(tl.where(is_candidate & (keys == best_key), ids, 1 << 30), 1)[:, None]


@triton.jit
def _without_nan(keys: tl.tensor) -> tl.tensor:
    """So that a broken row still picks experts that exist."""
    return tl.where(keys == keys, keys, float("-inf"))


@triton.jit
def _in_best_groups(
    keys: tl.tensor,
    experts: tl.tensor,
    is_expert: tl.tensor,
    group_size: tl.constexpr,
    num_groups: tl.constexpr,
    top_k_groups: tl.constexpr,
) -> tl.tensor:
    groups, group_keys = experts // group_size, keys
    for group in range(num_groups):
        is_member = is_expert & (groups == group)
        group_key, best_expert = _best(keys, is_member, experts)
        if group_size > 1:
            second_key, _ = _best(keys, is_member & (experts != best_expert), experts)
            group_key += second_key
        group_keys = tl.where(is_member, _without_nan(group_key), group_keys)
    is_left = is_expert
    for _rank in range(top_k_groups):
        _, best_group = _best(group_keys, is_left, groups)
        is_left &= groups != best_group
    return is_expert & ~is_left


@triton.jit(do_not_specialize=["max_pairs_per_expert"])
def route_tokens(
    logits: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    pair_experts: tl.tensor,
    pair_weights: tl.tensor,
    expert_counts: tl.tensor,
    expert_pairs: tl.tensor,
    num_rows: tl.tensor,
    max_pairs_per_expert: tl.tensor,
    num_experts: tl.constexpr,
    padded_experts: tl.constexpr,
    top_k: tl.constexpr,
    scoring: tl.constexpr,
    renormalize: tl.constexpr,
    num_groups: tl.constexpr,
    top_k_groups: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    """Also lists each expert's pairs, in any order. `expert_counts` must be zero."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    experts = tl.broadcast_to(tl.arange(0, padded_experts)[None, :], (tile_rows, padded_experts))
    is_expert, is_row = experts < num_experts, rows < tl.load(num_rows)
    keys = tl.load(logits + rows * num_experts + experts, is_row & is_expert, 0.0)
    if scoring == "sigmoid":
        scores = sigmoid(keys)
    else:
        max_logit = tl.max(tl.where(is_expert, keys, float("-inf")), 1)[:, None]
        scores = tl.where(is_expert, tl.exp(keys - max_logit), 0.0)
        scores /= tl.sum(scores, 1)[:, None]
    if selection_bias is not None:
        keys = scores + tl.load(selection_bias + experts, is_expert, 0.0)
    keys = _without_nan(keys)

    is_allowed = is_expert
    if top_k_groups < num_groups:
        is_allowed = _in_best_groups(
            keys, experts, is_expert, num_experts // num_groups, num_groups, top_k_groups
        )
    is_left = is_allowed
    for _rank in range(top_k):
        _, best_expert = _best(keys, is_left, experts)
        is_left &= experts != best_expert
    is_chosen = is_allowed & ~is_left & is_row

    if renormalize:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1)[:, None] + 1e-20
    pairs = rows * top_k + tl.cumsum(is_chosen.to(tl.int32), 1) - 1
    tl.store(pair_experts + pairs, experts, is_chosen)
    tl.store(pair_weights + pairs, scores * tl.load(expert_scales + experts, is_expert, 0.0), is_chosen)
    places = tl.atomic_add(expert_counts + experts, 1, is_chosen, sem="relaxed")
    tl.store(expert_pairs + experts * max_pairs_per_expert + places, pairs, is_chosen)


@triton.jit
def combine_experts(
    pair_outputs: tl.tensor,
    pair_weights: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    residual_stride: tl.tensor,
    top_k: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    is_row = rows < tl.load(num_rows)
    mask = is_row & (columns < width)
    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    for choice in tl.static_range(top_k):
        pairs = rows * top_k + choice
        weights = tl.load(pair_weights + pairs, is_row, 0.0)
        sums += weights * tl.load(pair_outputs + pairs * width + columns, mask, 0.0)
    if residual is not None:
        sums += tl.load(residual + rows * residual_stride + columns, mask, 0.0)
    tl.store(output + rows * width + columns, sums, mask)
