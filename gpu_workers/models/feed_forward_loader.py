"""Loads a layer's MLP or experts."""

from dataclasses import replace

import torch

from gpu_workers.layers.decoder_layer import ExpertsBesideMLP
from gpu_workers.layers.experts import MixtureOfExperts
from gpu_workers.layers.mlp import MLP
from gpu_workers.layers.operations import FusedLinear, Norm, RouterSpec
from gpu_workers.models.architecture import (
    ExpertsBesideMLPConfig,
    ExpertsConfig,
    FeedForwardConfig,
    MLPConfig,
    RouterConfig,
)
from gpu_workers.models.shard_reader import ShardReader, rounding_error
from gpu_workers.weights.reader import WeightName
from tokenline.errors import StartupError


def load_feed_forward(
    reader: ShardReader, config: FeedForwardConfig, norm: Norm | None, scale: float
) -> MLP | MixtureOfExperts | ExpertsBesideMLP:
    """`norm` is of its input, and `scale` multiplies its output."""
    match config:
        case MLPConfig():
            return _load_mlp(reader, config, norm, scale)
        case ExpertsConfig():
            return _load_experts(reader, config, norm, scale)
        case ExpertsBesideMLPConfig():
            return ExpertsBesideMLP(
                mlp=_load_mlp(reader, config.mlp, norm, scale),
                mlp_post_norm=reader.norm(config.mlp_post_norm),
                experts=_load_experts(reader, config.experts, reader.norm(config.experts_norm), scale),
                experts_post_norm=reader.norm(config.experts_post_norm),
            )


def _load_mlp(reader: ShardReader, config: MLPConfig, norm: Norm | None, scale: float) -> MLP:
    return MLP(
        gate_up_proj=reader.packer.pack(_read_gate_up(reader, config, norm)),
        down_proj=reader.packer.pack(reader.output_linear(config.down_proj, config.intermediate_size, scale)),
        intermediate_shards=reader.split_columns(config.intermediate_size),
    )


def _read_gate_up(reader: ShardReader, config: MLPConfig, norm: Norm | None) -> FusedLinear:
    columns = reader.split_columns(config.intermediate_size)[reader.rank]
    up_proj = reader.linear(config.up_proj, columns)
    if config.gate_proj is None:
        return FusedLinear(up_proj, norm, config.activation)
    return FusedLinear(reader.linear(config.gate_proj, columns), norm, config.activation, up_proj)


def _load_experts(
    reader: ShardReader, config: ExpertsConfig, norm: Norm | None, scale: float
) -> MixtureOfExperts:
    packer, top_k = reader.packer, config.router.top_k
    router_spec = _router_spec(reader, config.router, scale)
    experts = [_expert(reader, config, index) for index in range(config.router.num_experts)]
    gate_ups = (
        replace(_read_gate_up(reader, one, norm), clamped_swiglu=config.clamped_swiglu) for one in experts
    )
    downs = (reader.output_linear(one.down_proj, one.intermediate_size) for one in experts)
    router = _read_router(reader, config.router, norm)
    router_error = rounding_error(router, torch.bfloat16 if packer.dtype == torch.int8 else packer.dtype)
    shared_gate = config.shared_expert_gate and reader.linear(config.shared_expert_gate, range(1))
    return MixtureOfExperts(
        router=packer.pack_router(router),
        router_rounding_error=router_error and packer.pack_router(router_error),
        router_spec=router_spec,
        gate_up_proj=packer.pack_experts(gate_ups, top_k),
        down_proj=packer.pack_experts(downs, top_k),
        intermediate_shards=reader.split_columns(config.intermediate_size),
        shared_expert=_load_mlp(reader, config.shared_expert, norm, scale) if config.shared_expert else None,
        shared_expert_gate=shared_gate and reader.pack(shared_gate, norm),
    )


def _expert(reader: ShardReader, config: ExpertsConfig, index: int) -> MLPConfig:
    """Where the checkpoint has one expert's weights."""
    prefix, size = config.prefix, config.intermediate_size
    if not reader.has(f"{prefix}.gate_up_proj"):
        return MLPConfig.named(f"{prefix}.{index}", size, config.activation)
    gate_proj = WeightName(f"{prefix}.gate_up_proj", transposed=config.is_interleaved, expert=index)
    down_proj = replace(gate_proj, pattern=f"{prefix}.down_proj")
    if config.is_interleaved:
        gate_proj = replace(gate_proj, stride=2)
    up_proj = replace(gate_proj, offset=1 if config.is_interleaved else size)
    return MLPConfig(size, config.activation, gate_proj, up_proj, down_proj)


def _read_router(reader: ShardReader, config: RouterConfig, norm: Norm | None) -> FusedLinear:
    if norm and config.input_scale:
        norm = replace(
            norm, weight=reader.tensor(config.input_scale, reader.hidden_size) * reader.hidden_size**-0.5
        )
    return FusedLinear(reader.linear(config.proj, range(config.num_experts)), norm)


def _router_spec(reader: ShardReader, config: RouterConfig, scale: float) -> RouterSpec:
    num_experts = config.num_experts
    group_size, num_left_over = divmod(num_experts, max(1, config.num_groups))
    has_valid_groups = not num_left_over and 0 < config.top_k_groups <= config.num_groups
    if not (has_valid_groups and 0 < config.top_k <= group_size * config.top_k_groups):
        raise StartupError(
            f"The model's config.json routes a token to {config.top_k} of {num_experts} experts, "
            f"in {config.top_k_groups} of {config.num_groups} equal groups, which cannot be done."
        )
    expert_scales = torch.full((num_experts,), config.scale * scale, device=reader.packer.device)
    if config.expert_scales:
        expert_scales *= reader.tensor(config.expert_scales, num_experts)
    return RouterSpec(
        num_experts=num_experts,
        top_k=config.top_k,
        scoring=config.scoring,
        renormalize=config.renormalize,
        expert_scales=expert_scales,
        selection_bias=reader.tensor(config.selection_bias, num_experts) if config.selection_bias else None,
        num_groups=config.num_groups,
        top_k_groups=config.top_k_groups,
    )
