"""The description of a model, as a list of layers. Each family fills one in from config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpu_workers.layers.operations import Activation, ClampedSwiGLU
from gpu_workers.layers.rotary import LongRopeScaling, QueryScaling, RotaryEmbedding
from gpu_workers.weights.reader import WeightName


@dataclass(frozen=True)
class NormConfig:
    # As a WeightName's pattern. None for a norm with no weight.
    name: str | None
    eps: float
    # Otherwise it is an RMS norm.
    is_layer_norm: bool = False
    # Its weight is stored less one, as in Gemma 3.
    is_zero_centred: bool = False


@dataclass(frozen=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary: RotaryEmbedding | None
    # 0 is full attention.
    sliding_window: int = 0
    q_proj: WeightName = WeightName("layers.{}.self_attn.q_proj")
    k_proj: WeightName = WeightName("layers.{}.self_attn.k_proj")
    v_proj: WeightName = WeightName("layers.{}.self_attn.v_proj")
    o_proj: WeightName = WeightName("layers.{}.self_attn.o_proj")
    # Of each head; or with `norms_span_heads`, the first two are of all heads together.
    q_norm: NormConfig | None = None
    k_norm: NormConfig | None = None
    v_norm: NormConfig | None = None
    norms_span_heads: bool = False
    # In q_proj each query head is followed by the gate of its output.
    has_output_gate: bool = False
    # The name of a tensor with a sink logit for each head.
    sinks: str | None = None
    query_scaling: QueryScaling | None = None
    # The earlier layer whose keys and values it reads. It then has none of its own.
    kv_from_layer: int | None = None

    def num_parameters(self, hidden_size: int) -> int:
        num_kv_heads = self.num_kv_heads if self.kv_from_layer is None else 0
        return hidden_size * self.head_dim * ((2 + self.has_output_gate) * self.num_heads + 2 * num_kv_heads)


@dataclass(frozen=True)
class GatedDeltaNetConfig:
    # Of its module, whose parts have Qwen3.5's names.
    prefix: str
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    conv_activation: Activation
    norm_eps: float

    def num_parameters(self, hidden_size: int) -> int:
        return hidden_size * (
            2 * self.num_key_heads * self.key_dim + self.num_value_heads * (3 * self.value_dim + 2)
        )


@dataclass(frozen=True)
class ShortConvConfig:
    # Of its module, whose parts have LFM2's names.
    prefix: str
    kernel_size: int

    def num_parameters(self, hidden_size: int) -> int:
        return 4 * hidden_size**2


@dataclass(frozen=True)
class MLPConfig:
    intermediate_size: int
    activation: Activation
    # None when it has no gate.
    gate_proj: WeightName | None = WeightName("layers.{}.mlp.gate_proj")
    up_proj: WeightName = WeightName("layers.{}.mlp.up_proj")
    down_proj: WeightName = WeightName("layers.{}.mlp.down_proj")

    @classmethod
    def named(cls, prefix: str, intermediate_size: int, activation: Activation) -> "MLPConfig":
        names = [WeightName(f"{prefix}.{part}") for part in ("gate_proj", "up_proj", "down_proj")]
        return cls(intermediate_size, activation, *names)

    def num_parameters(self, hidden_size: int, only_active: bool = False) -> int:
        return (3 if self.gate_proj else 2) * self.intermediate_size * hidden_size


@dataclass(frozen=True)
class RouterConfig:
    """The fields without comments are those of a RouterSpec."""

    num_experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    num_groups: int = 1
    top_k_groups: int = 1
    proj: WeightName = WeightName("layers.{}.mlp.gate")
    # Multiplies every expert's weight.
    scale: float = 1.0
    # Names of tensors with a value for each expert.
    selection_bias: str | None = None
    expert_scales: str | None = None
    # As in Gemma 4: the name of the weight of a norm of its own, whose output has length 1.
    input_scale: str | None = None


@dataclass(frozen=True)
class ExpertsConfig:
    router: RouterConfig
    intermediate_size: int
    activation: Activation
    # Under it is either `gate_up_proj` and `down_proj`, which stack all experts, or an MLP for each.
    prefix: str = "layers.{}.mlp.experts"
    # As in gpt-oss: the stacks are [expert, inputs, outputs], and gate and up columns alternate.
    is_interleaved: bool = False
    clamped_swiglu: ClampedSwiGLU | None = None
    shared_expert: MLPConfig | None = None
    shared_expert_gate: WeightName | None = None

    def num_parameters(self, hidden_size: int, only_active: bool = False) -> int:
        num_experts = self.router.top_k if only_active else self.router.num_experts
        shared = self.shared_expert.num_parameters(hidden_size) if self.shared_expert else 0
        return hidden_size * (self.router.num_experts + 3 * num_experts * self.intermediate_size) + shared


@dataclass(frozen=True)
class ExpertsBesideMLPConfig:
    """The layer's `feed_forward_norm` is the MLP's."""

    mlp: MLPConfig
    mlp_post_norm: NormConfig
    experts_norm: NormConfig
    experts: ExpertsConfig
    experts_post_norm: NormConfig

    def num_parameters(self, hidden_size: int, only_active: bool = False) -> int:
        return self.mlp.num_parameters(hidden_size) + self.experts.num_parameters(hidden_size, only_active)


MixerConfig = AttentionConfig | GatedDeltaNetConfig | ShortConvConfig
FeedForwardConfig = MLPConfig | ExpertsConfig | ExpertsBesideMLPConfig


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    feed_forward: FeedForwardConfig
    # Of each half's input, and of its output before that is added to the residual stream.
    mixer_norm: NormConfig | None
    feed_forward_norm: NormConfig | None
    post_mixer_norm: NormConfig | None = None
    post_feed_forward_norm: NormConfig | None = None
    # Multiplies each half's output.
    residual_scale: float = 1.0
    # As in GPT-J: the feed-forward reads the layer's input, and not the mixer's output.
    parallel_residual: bool = False
    # The name of a tensor with one value, which multiplies the layer's output.
    output_scale: str | None = None


@dataclass(frozen=True)
class PerLayerInputConfig:
    """Its weights have Gemma 4's names."""

    vocab_size: int
    # Of each layer's input.
    size: int
    activation: Activation
    norm_eps: float


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    max_model_len: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig
    tie_word_embeddings: bool
    embed_tokens: WeightName = WeightName("embed_tokens")
    embed_positions: WeightName | None = None
    embedding_scale: float = 1.0
    per_layer_input: PerLayerInputConfig | None = None
    lm_head: WeightName = WeightName("lm_head")
    logits_scale: float = 1.0
    logits_softcap: float | None = None
    # Other spellings that checkpoints have for parts of its weights' names.
    renames: Mapping[str, str] = field(default_factory=dict)
    # The registry fills this in: the language model's `model_type`.
    family: str = ""

    @property
    def attention_layers(self) -> list[AttentionConfig]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def uses_long_rope_factors(self) -> bool:
        scalings = [layer.rotary.scaling for layer in self.attention_layers if layer.rotary]
        return any(isinstance(one, LongRopeScaling) and one.is_long(self.max_model_len) for one in scalings)

    @property
    def num_active_parameters(self) -> int:
        """In the layers' matrices that one token goes through."""
        return self._num_layer_parameters(only_active=True)

    @property
    def num_parameters(self) -> int:
        vocab_tables = 1 if self.tie_word_embeddings else 2
        total = (
            self._num_layer_parameters(only_active=False) + vocab_tables * self.vocab_size * self.hidden_size
        )
        if inputs := self.per_layer_input:
            total += len(self.layers) * inputs.size * (inputs.vocab_size + 3 * self.hidden_size)
        return total

    def _num_layer_parameters(self, only_active: bool) -> int:
        width = self.hidden_size
        return sum(
            layer.mixer.num_parameters(width) + layer.feed_forward.num_parameters(width, only_active)
            for layer in self.layers
        )
