"""Reads and packs the parts of a checkpoint that one rank needs."""

from dataclasses import dataclass, replace

import torch

from gpu_workers.distributed.shards import split_evenly
from gpu_workers.layers import weight as weights
from gpu_workers.layers.lora import LoraTargets, ModuleOutputs, Origin, select_origin
from gpu_workers.layers.operations import FusedLinear, Linear, Norm, PackedLinear, WeightPacker
from gpu_workers.models.architecture import NormConfig
from gpu_workers.weights.quantization import round_trip, vocabulary_dtype
from gpu_workers.weights.reader import WeightName, WeightReader

# Back ends pad outputs to panels of about this many columns, so finer shards would gain nothing.
_SHARD_UNIT = 64


@dataclass(frozen=True)
class ShardReader:
    checkpoint: WeightReader
    packer: WeightPacker
    rank: int
    num_ranks: int
    hidden_size: int
    lora_targets: LoraTargets
    # What `{}` stands for in names.
    layer_index: int = 0

    def for_layer(self, index: int) -> "ShardReader":
        return replace(self, layer_index=index)

    def split_columns(self, total: int) -> list[range]:
        # The first ranks have the extra heads, so the last get the extra columns.
        return split_evenly(total, self.num_ranks, _SHARD_UNIT, extras_last=True)

    def has(self, tensor_name: str) -> bool:
        return self.checkpoint.has(tensor_name.format(self.layer_index))

    def linear(self, name: WeightName, outputs: range, num_inputs: int | None = None) -> Linear:
        """Its inputs are the hidden states, unless `num_inputs` says otherwise."""
        linear = self.checkpoint.read_linear(name, self.layer_index, outputs, num_inputs or self.hidden_size)
        return replace(linear, origin=self.origin(name, outputs))

    def origin(self, name: WeightName, outputs: range) -> Origin:
        module = name.pattern.format(self.layer_index)
        rows = range(name.offset + outputs.start, name.offset + outputs.stop)
        return (ModuleOutputs(module, rows),) if module in self.lora_targets.by_module else ()

    def output_linear(self, name: WeightName, num_inputs: int, scale: float = 1.0) -> FusedLinear:
        """One that gives this rank's columns of the residual stream."""
        outputs = self.split_columns(self.hidden_size)[self.rank]
        return FusedLinear(self.linear(name, outputs, num_inputs), scale=scale)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.read_tensor(name.format(self.layer_index), shape).to(self.packer.device)

    def norm(self, config: NormConfig, width: int | None = None) -> Norm:
        width = width or self.hidden_size
        if config.name is None:
            return Norm(torch.ones(width, device=self.packer.device), None, config.eps, config.is_layer_norm)
        weight, bias_name = self.tensor(f"{config.name}.weight", width), f"{config.name}.bias"
        bias = self.tensor(bias_name, width) if self.has(bias_name) else None
        return Norm(weight + 1 if config.is_zero_centred else weight, bias, config.eps, config.is_layer_norm)

    def optional_norm(self, config: NormConfig | None, width: int | None = None) -> Norm | None:
        return None if config is None else self.norm(config, width)

    def pack(self, linear: Linear, norm: Norm | None = None) -> PackedLinear:
        return self.packer.pack(FusedLinear(linear, norm))

    def pack_table(self, entries: Linear) -> PackedLinear:
        return self.packer.pack(FusedLinear(entries, is_vocabulary=True))


def rounding_error(linear: FusedLinear, dtype: torch.dtype) -> FusedLinear | None:
    """What holding it in `dtype` loses, if it was stored more finely than in bf16."""
    weight = linear.proj.weight
    # A router is held in bf16 under any quantization.
    dtype = vocabulary_dtype(dtype) if linear.is_vocabulary or dtype.is_floating_point else torch.bfloat16
    if (
        not isinstance(weight, torch.Tensor)
        or dtype == torch.float32
        or weight.dtype in (dtype, torch.bfloat16)
    ):
        return None
    return replace(linear, proj=Linear(weight - round_trip(weight, dtype)))


def select_outputs(linear: Linear, outputs: torch.Tensor) -> Linear:
    origin = select_origin(linear.origin, torch.arange(len(linear.weight))[outputs].tolist())
    return Linear(linear.weight[outputs], None if linear.bias is None else linear.bias[outputs], origin)


def concatenate(parts: list[Linear]) -> Linear:
    weight = weights.concatenate([part.weight for part in parts])
    origin = tuple(outputs for part in parts for outputs in part.origin)
    if all(part.bias is None for part in parts):
        return Linear(weight, None, origin)
    biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
    return Linear(weight, torch.cat(biases), origin)
