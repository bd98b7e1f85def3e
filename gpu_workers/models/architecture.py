"""The description of a model that the decoder is built from. Each family fills one in from config.json."""

from dataclasses import dataclass
from typing import Any

from gpu_workers.layers.operations import Activation
from gpu_workers.layers.rotary import ROPE_TYPES, RotaryEmbedding
from gpu_workers.weights.checkpoint import WeightName

Config = dict[str, Any]


class NeedsFallback(Exception):
    """The config asks for something that the kernels lack, so the model runs on Transformers' modules."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"Tokenline has no kernels of its own for {feature}.")


@dataclass(frozen=True)
class WeightNames:
    """Where the checkpoint has each weight. The fields have Llama's names."""

    embed_tokens: WeightName
    input_layernorm: WeightName
    q_proj: WeightName
    k_proj: WeightName
    v_proj: WeightName
    o_proj: WeightName
    # None when attention and the MLP both read the layer's input, through one norm.
    post_attention_layernorm: WeightName | None
    # None when the MLP has no gate.
    gate_proj: WeightName | None
    up_proj: WeightName
    down_proj: WeightName
    final_norm: WeightName
    lm_head: WeightName = WeightName("lm_head")
    embed_positions: WeightName | None = None
    q_norm: WeightName | None = None
    k_norm: WeightName | None = None


@dataclass(frozen=True)
class Architecture:
    weight_names: WeightNames
    vocab_size: int
    max_model_len: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    # For each layer. A window of 0 is full attention.
    sliding_windows: tuple[int, ...]
    attention_scales: tuple[float, ...]
    activation: Activation
    norm_eps: float
    # Otherwise RMS norm.
    uses_layer_norm: bool
    rotary: RotaryEmbedding | None
    tie_word_embeddings: bool

    @property
    def num_layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def num_layer_parameters(self) -> int:
        """In the matrices of all layers."""
        attention_columns = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        mlp_columns = (3 if self.weight_names.gate_proj else 2) * self.intermediate_size
        return self.num_layers * self.hidden_size * (attention_columns + mlp_columns)

    @property
    def num_parameters(self) -> int:
        vocab_tables = 1 if self.tie_word_embeddings else 2
        return self.num_layer_parameters + vocab_tables * self.vocab_size * self.hidden_size


def activation_named(name: str) -> Activation:
    if name in ("silu", "swish"):
        return "silu"
    if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        return "gelu_tanh"
    raise NeedsFallback(f"the activation {name}")


def rotary_from_config(config: Config, head_dim: int) -> RotaryEmbedding:
    """Reads both the older keys (rope_theta, rope_scaling) and the newer rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    parameters = {"rope_theta": config.get("rope_theta", 10000.0), **given}
    rope_type = parameters.setdefault("rope_type", given.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise NeedsFallback(f"rope scaling of type {rope_type}")
    return RotaryEmbedding(head_dim, parameters)
