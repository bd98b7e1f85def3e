"""Phi-3 and Phi-4: Llama with fused projections, and a rotary embedding that may cover part of a head."""

from dataclasses import replace

from gpu_workers.models.architecture import Architecture
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.weights.reader import WeightName

_QKV, _GATE_UP = "layers.{}.self_attn.qkv_proj", "layers.{}.mlp.gate_up_proj"


def describe(config: Config) -> Architecture:
    config.set_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096)
    config.set_defaults(rms_norm_eps=1e-5, partial_rotary_factor=1.0)
    attention, mlp = llama.attention(config, config.get("sliding_window")), llama.mlp(config)
    keys_start = attention.num_heads * attention.head_dim
    attention = replace(
        attention,
        q_proj=WeightName(_QKV),
        k_proj=WeightName(_QKV, offset=keys_start),
        v_proj=WeightName(_QKV, offset=keys_start + attention.num_kv_heads * attention.head_dim),
    )
    mlp = replace(
        mlp, gate_proj=WeightName(_GATE_UP), up_proj=WeightName(_GATE_UP, offset=mlp.intermediate_size)
    )
    return llama.model(config, [llama.layer(config, attention, mlp)] * config["num_hidden_layers"])
