"""Qwen3.5: Gated DeltaNet in most layers and gated attention in the rest, with an MLP or with experts."""

from dataclasses import replace

from gpu_workers.models.architecture import (
    Architecture,
    ExpertsConfig,
    FeedForwardConfig,
    GatedDeltaNetConfig,
    MLPConfig,
    RouterConfig,
)
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama
from gpu_workers.models.rope_config import rope_section
from gpu_workers.weights.reader import WeightName


def describe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=4)
    return _describe(config, llama.mlp(config))


def describe_moe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=2)
    activation, shared_size = (
        config.activation("hidden_act", "silu"),
        config["shared_expert_intermediate_size"],
    )
    experts = ExpertsConfig(
        router=RouterConfig(config["num_experts"], config.get("num_experts_per_tok", 8)),
        intermediate_size=config["moe_intermediate_size"],
        activation=activation,
        shared_expert=MLPConfig.named("layers.{}.mlp.shared_expert", shared_size, activation),
        shared_expert_gate=WeightName("layers.{}.mlp.shared_expert_gate"),
    )
    return _describe(config, experts)


def _describe(config: Config, feed_forward: FeedForwardConfig) -> Architecture:
    config.set_defaults(
        head_dim=256, max_position_embeddings=32768, partial_rotary_factor=0.25, zero_centred=True
    )
    # For text, all three of the multimodal rotary's axes have the same position. The layers that predict
    # several tokens are not used, and the state is always float32.
    rope_section(config).ignore("mrope_section", "mrope_interleaved")
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "swish", "silu")
    config.require("mlp_only_layers", [])
    delta_net = GatedDeltaNetConfig(
        prefix="layers.{}.linear_attn",
        num_key_heads=config.get("linear_num_key_heads", 16),
        num_value_heads=config.get("linear_num_value_heads", 32),
        key_dim=config.get("linear_key_head_dim", 128),
        value_dim=config.get("linear_value_head_dim", 128),
        conv_kernel_size=config.get("linear_conv_kernel_dim", 4),
        conv_activation=config.activation("hidden_act", "silu"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
    )
    if delta_net.num_value_heads % delta_net.num_key_heads:
        raise config.invalid("linear_num_key_heads", "must divide `linear_num_value_heads`")
    attention = replace(llama.attention(config, qk_norm=True), has_output_gate=True)
    known = linear, full = "linear_attention", "full_attention"
    interval = config.get("full_attention_interval", 4)
    usual = [linear if (index + 1) % interval else full for index in range(config["num_hidden_layers"])]
    mixers = [delta_net if kind == linear else attention for kind in config.layer_types(usual, known)]
    return llama.model(config, [llama.layer(config, mixer, feed_forward) for mixer in mixers])
