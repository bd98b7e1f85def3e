"""Turns what PEFT saved into an A, a B and a scale for each module. It knows nothing of the model."""

import logging
import re
from collections import defaultdict

import torch

from gpu_workers.layers.lora import LoraModule, LoraWeights
from gpu_workers.lora import peft_files
from gpu_workers.lora.peft_config import PeftConfig
from gpu_workers.weights.tensor_files import without_outer_modules
from tokenline.errors import ModelLoadFailed

logger = logging.getLogger(__name__)

# A model's own `state_dict` also has the adapter's name, which `save_pretrained` removes.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.{1,300})\.lora_(?P<embedding>embedding_)?(?P<half>[AB])"
    r"(?:\.default)?(?(embedding)|\.weight)"
)
# Text never goes through these parts of a multimodal model.
_OTHER_MODALITIES = (
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
    "multi_modal_projector.",
    "vision_tower.",
    "visual.",
)
_VOCABULARY_MODULES = ("embed_tokens", "lm_head", "wte")


def read_adapter(source: str, revision: str | None) -> LoraWeights:
    folder = peft_files.find_folder(source, revision)
    versions = peft_files.file_versions(folder)
    config = PeftConfig(peft_files.read_config(folder))
    tensors = peft_files.read_tensors(folder)
    if peft_files.file_versions(folder) != versions:
        raise ModelLoadFailed("its files changed while they were being read.")
    modules, unused = {}, []
    for (saved_name, is_embedding), halves in _pair_up(tensors).items():
        name = without_outer_modules(saved_name)
        if name.startswith(_OTHER_MODALITIES):
            unused.append(saved_name)
        elif name in modules:
            raise ModelLoadFailed(f"it has weights for {name} under two names.")
        else:
            modules[name] = _module(saved_name, halves, is_embedding, config)
    if not modules:
        raise ModelLoadFailed("it has no LoRA weights for a language model.")
    if config.ties_weights and modules.keys() & _VOCABULARY_MODULES:
        raise ModelLoadFailed("it sets `ensure_weight_tying`: there is no support for tied adapters.")
    if unused:
        logger.warning(
            "The adapter %s has %d modules for images or audio, such as %s. Text does not use them.",
            source,
            len(unused),
            unused[0],
        )
    return modules


def _pair_up(tensors: dict[str, torch.Tensor]) -> dict[tuple[str, bool], dict[str, torch.Tensor]]:
    """By module, and whether it is an embedding."""
    pairs: defaultdict[tuple[str, bool], dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if not match:
            raise ModelLoadFailed(f"its tensor {key:.200} {_what_else_it_is(key)}.")
        halves = pairs[match["module"], bool(match["embedding"])]
        if match["half"] in halves:
            raise ModelLoadFailed(f"it has the tensor {key} under two names.")
        halves[match["half"]] = tensor
    return pairs


def _what_else_it_is(key: str) -> str:
    if "lora_magnitude_vector" in key:
        return "is DoRA's, for which there is no support"
    if key.endswith(".bias"):
        return "is a trained bias, for which there is no support"
    if key.removesuffix(".weight").removesuffix(".base_layer").endswith(_VOCABULARY_MODULES):
        return (
            "is a whole weight, which cannot take the place of the model's. If training left it unchanged, "
            "save the adapter with `save_embedding_layers=False`"
        )
    return "is neither a `lora_A` nor a `lora_B`. An adapter cannot replace the model's own weights"


def _module(name: str, halves: dict[str, torch.Tensor], is_embedding: bool, config: PeftConfig) -> LoraModule:
    if len(halves) < 2:
        raise ModelLoadFailed(f"{name} has no `lora_{'B' if 'A' in halves else 'A'}`.")
    if not config.targets(name):
        raise ModelLoadFailed(
            f"it has weights for {name}, which its `target_modules`, `exclude_modules` or "
            "`layers_to_transform` leave out."
        )
    a, b, rank = halves["A"], halves["B"], config.rank_of(name)
    if a.dim() != 2 or b.dim() != 2 or (len(a), b.shape[1]) != (rank, rank):
        raise ModelLoadFailed(
            f"{name} has the shapes {list(a.shape)} and {list(b.shape)}, which are not those of a linear "
            f"layer with the rank {rank} that `r` and `rank_pattern` give it."
        )
    # The largest float32 values have no bf16.
    if not (a.bfloat16().isfinite().all() and b.bfloat16().isfinite().all()):
        raise ModelLoadFailed(f"{name} has values that are not finite.")
    return LoraModule(a, b, config.scale_of(name), is_embedding)
