"""Ollama has a converter of its own for some models, whose files differ from llama.cpp's."""

from dataclasses import replace

from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import GgufHeader

# Gemma 3's vision tower and its projector, which llama.cpp keeps in another file.
VISION_TENSORS = ("v.", "mm.")
_VISION_KEYS = ("gemma3.vision.", "gemma3.mm.")
_RENAMED_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
# What Gemma 3's multimodal sizes all have, and Ollama's files of them do not state.
_MULTIMODAL_GEMMA3 = {
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "gemma3.rope.freq_base": 1e6,
    "gemma3.rope.scaling.factor": 8.0,
}
_GEMMA3_1B_LAYERS = 26


def with_usual_keys(header: GgufHeader) -> GgufHeader:
    """The header as llama.cpp's converter would have written it."""
    architecture = header.metadata.get("general.architecture")
    has_vision = f"{architecture}.vision.block_count" in header.metadata
    if architecture == "gptoss" or (has_vision and architecture != "gemma3"):
        raise StartupError(
            f"The GGUF file {header.paths[0]} is in Ollama's own layout for {architecture!r:.80}, which is "
            "not supported. Use a file of this model that was made for llama.cpp."
        )
    metadata = {
        _RENAMED_KEYS.get(key, key): value
        for key, value in header.metadata.items()
        if not key.startswith(_VISION_KEYS)
    }
    if has_vision and "gemma3.rope.freq_base" not in metadata:
        metadata = _MULTIMODAL_GEMMA3 | metadata
    is_1b = metadata.get("gemma3.block_count") == _GEMMA3_1B_LAYERS
    if is_1b and "gemma3.rope.global.freq_base" in header.metadata:
        # The file states a cap that the model does not have, and that Ollama does not apply.
        metadata.pop("gemma3.final_logit_softcapping", None)
    return replace(header, metadata=metadata)
