"""Matches an adapter's modules with a model's. Each must find its own."""

from gpu_workers.layers.lora import LoraModule, LoraTarget, LoraTargets, LoraWeights
from tokenline.errors import ModelLoadFailed


def match_modules(weights: LoraWeights, targets: LoraTargets, max_rank: int | None = None) -> LoraWeights:
    """Under the model's own names."""
    matched = {}
    for saved_name, module in weights.items():
        name = f"{saved_name}."
        for old, new in targets.renames.items():
            name = name.replace(old, new)
        name = name.removesuffix(".")
        if name in matched:
            raise ModelLoadFailed(f"it has weights for {name} under two names.")
        _check_shape(saved_name, module, targets.by_module.get(name))
        if max_rank and module.rank > max_rank:
            raise ModelLoadFailed(
                f"{saved_name} has the rank {module.rank}, and --max-lora-rank is {max_rank}."
            )
        matched[name] = module
    return matched


def _check_shape(name: str, module: LoraModule, target: LoraTarget | None) -> None:
    if target is None and "experts" in name.split("."):
        raise ModelLoadFailed(f"it changes {name}: there is no support for LoRA on routed experts.")
    if target is None or target.is_embedding != module.is_embedding:
        kind = "token embedding" if module.is_embedding else "linear layer"
        raise ModelLoadFailed(f"it changes {name}, and the model has no {kind} of that name.")
    num_outputs, num_inputs = len(module.b), module.a.shape[1]
    if (num_outputs, num_inputs) != (target.num_outputs, target.num_inputs):
        raise ModelLoadFailed(
            f"its {name} has {num_inputs} inputs and {num_outputs} outputs, and the model's has "
            f"{target.num_inputs} and {target.num_outputs}. It was made for another model."
        )
