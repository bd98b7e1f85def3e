"""GLM-4.5 and later: experts chosen by sigmoid scores with a bias, beside a shared one."""

from gpu_workers.models.architecture import Architecture, ExpertsConfig, MLPConfig, RouterConfig
from gpu_workers.models.config import Config
from gpu_workers.models.families import llama


def describe(config: Config) -> Architecture:
    config.set_defaults(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5)
    config.set_defaults(partial_rotary_factor=0.5)
    # The layers that predict several tokens are not used.
    config.ignore("num_nextn_predict_layers", "num_mtp_layers")
    attention, mlp = llama.attention(config, qk_norm=config.get("use_qk_norm", False)), llama.mlp(config)
    router = RouterConfig(
        num_experts=config.get("n_routed_experts", 128),
        top_k=config.get("num_experts_per_tok", 8),
        scoring="sigmoid",
        renormalize=config.get("norm_topk_prob", True),
        num_groups=config.get("n_group", 1),
        top_k_groups=config.get("topk_group", 1),
        scale=config.get("routed_scaling_factor", 1.0),
        selection_bias="layers.{}.mlp.gate.e_score_correction_bias",
    )
    size = config.get("moe_intermediate_size", 1408)
    shared_size = size * config.get("n_shared_experts", 1)
    shared_expert = MLPConfig.named("layers.{}.mlp.shared_experts", shared_size, mlp.activation)
    experts = ExpertsConfig(
        router, size, mlp.activation, shared_expert=shared_expert if shared_size else None
    )
    num_dense = config.get("first_k_dense_replace", 1)
    feed_forwards = [mlp if index < num_dense else experts for index in range(config["num_hidden_layers"])]
    return llama.model(config, [llama.layer(config, attention, one) for one in feed_forwards])
