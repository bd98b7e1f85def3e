"""Turns a GGUF file's metadata into the config.json that Transformers would have for the model."""

from typing import Any

from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import GgufHeader


def config_from_gguf(header: GgufHeader) -> dict[str, Any]:
    metadata = header.metadata
    architecture = metadata.get("general.architecture")
    if architecture != "llama":
        raise StartupError(
            f"{header.paths[0]} has the architecture {architecture!r}, which is not supported."
        )
    num_heads = metadata["llama.attention.head_count"]
    return {
        "model_type": "llama",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": metadata["llama.embedding_length"],
        "intermediate_size": metadata["llama.feed_forward_length"],
        "num_hidden_layers": metadata["llama.block_count"],
        "num_attention_heads": num_heads,
        "num_key_value_heads": metadata.get("llama.attention.head_count_kv", num_heads),
        "head_dim": metadata.get("llama.attention.key_length"),
        "max_position_embeddings": metadata["llama.context_length"],
        "rms_norm_eps": metadata["llama.attention.layer_norm_rms_epsilon"],
        "rope_theta": metadata.get("llama.rope.freq_base", 10000.0),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
