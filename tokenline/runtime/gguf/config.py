"""Turns a GGUF file's metadata into the config.json that Transformers would have for the model."""

from typing import Any

from tokenline.errors import StartupError
from tokenline.runtime.gguf.families import FAMILIES
from tokenline.runtime.gguf.header import GgufHeader
from tokenline.runtime.gguf.hyperparameters import Hyperparameters
from tokenline.runtime.gguf.ollama import with_usual_keys

# Keys outside the architecture's own that say the weights were rotated, and the activations must be too.
_ROTATION_KEYS = "prism.hadamard."


def config_from_gguf(header: GgufHeader) -> dict[str, Any]:
    """Every key that it has is one that the family reads, so the model never needs the fallback."""
    header = with_usual_keys(header)
    architecture = _architecture(header)
    keys = Hyperparameters(header, architecture)
    if not keys.count("attention.causal", True):
        raise keys.invalid("attention.causal", "makes it an encoder, which cannot generate text")
    config = FAMILIES[architecture](keys)
    # One is for embeddings, and the other only says where the weights came from.
    keys.ignore("pooling_type", "tensor_data_layout")
    # Converters write these for models that have no experts, or no groups of them.
    for key in ("expert_count", "expert_used_count"):
        keys.require_unless_read(key, 0)
    for key in ("expert_group_count", "expert_group_used_count"):
        keys.require_unless_read(key, 0, 1)
    keys.check_all_read()
    return config


def _architecture(header: GgufHeader) -> str:
    path, metadata = header.paths[0], header.metadata
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model":
        raise StartupError(f"The GGUF file {path} is not a language model: its `general.type` is {kind!r}.")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        raise StartupError(
            f"The GGUF file {path} has the architecture {architecture!r:.80}, which is not supported. "
            f"These are: {', '.join(sorted(FAMILIES))}. The model's original weights may still load."
        )
    for key in metadata:
        if key.startswith(_ROTATION_KEYS):
            raise StartupError(
                f"The GGUF file {path} has rotated weights (`{key}`), which are not supported."
            )
    return architecture
