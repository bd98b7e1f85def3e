"""Finds a model's weights in a GGUF file. llama.cpp names each by its role, which an Architecture gives."""

import math

import numpy as np

from gpu_workers.models.architecture import (
    Architecture,
    AttentionConfig,
    ExpertsBesideMLPConfig,
    ExpertsConfig,
    GatedDeltaNetConfig,
    LayerConfig,
    MLPConfig,
    NormConfig,
    PerLayerInputConfig,
    ShortConvConfig,
)
from gpu_workers.weights.gguf.layout import Change, Layout, StoredMatrix, StoredTensor
from gpu_workers.weights.gguf.rows import Indices
from gpu_workers.weights.reader import WeightName
from tokenline.errors import StartupError
from tokenline.runtime.gguf.header import GgufHeader
from tokenline.runtime.gguf.ollama import VISION_TENSORS
from tokenline.runtime.gguf.rope import ROPE_TENSORS

# Their queries and keys are stored so that the rotary embedding pairs dimensions 2i and 2i + 1.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
# They call the norm before the feed-forward `post_attention_norm`, which in others is the mixer's own.
_NO_FFN_NORM = ("qwen35", "qwen35moe", "glm4moe", "gpt-oss")


def gguf_layout(header: GgufHeader, model: Architecture) -> Layout:
    _check_size(header, model)
    layout, width = Layout(unused=set(ROPE_TENSORS)), model.hidden_size
    architecture = header.metadata["general.architecture"]
    outer = _Scope(header, layout, width)
    outer.matrix(model.embed_tokens, "token_embd", model.vocab_size)
    if not model.tie_word_embeddings:
        outer.matrix(model.lm_head, "output", model.vocab_size)
    if model.embed_positions:
        # The server's limit may have shortened the model's.
        outer.matrix(
            model.embed_positions, "position_embd", header.metadata[f"{architecture}.context_length"]
        )
    # LFM2's has this name, though it comes last.
    outer.norm(model.final_norm, "token_embd_norm" if outer.has("token_embd_norm") else "output_norm")
    if inputs := model.per_layer_input:
        all_layers = len(model.layers) * inputs.size
        outer.matrix(
            WeightName("embed_tokens_per_layer"), "per_layer_token_embd", inputs.vocab_size, all_layers
        )
        outer.matrix(WeightName("per_layer_model_projection"), "per_layer_model_proj", all_layers)
        outer.tensor("per_layer_projection_norm.weight", "per_layer_proj_norm.weight", inputs.size)
    for index, layer in enumerate(model.layers):
        _layer(_Scope(header, layout, width, index), layer, architecture, model.per_layer_input)
    # The layers that predict several tokens.
    num_blocks = header.metadata[f"{architecture}.block_count"]
    later_blocks = tuple(f"blk.{index}." for index in range(len(model.layers), num_blocks))
    layout.unused.update(name for name in header.tensors if name.startswith(later_blocks))
    if architecture == "gemma3":
        layout.unused.update(name for name in header.tensors if name.startswith(VISION_TENSORS))
    return layout


def _check_size(header: GgufHeader, model: Architecture) -> None:
    """The layout of a damaged count could fill the memory. The reader names any smaller difference."""
    num_stored = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
    if model.num_parameters > 16 * num_stored:
        raise StartupError(
            f"The metadata of the GGUF file {header.paths[0]} describes {model.num_parameters:,} weights, "
            f"but its tensors hold {num_stored:,}."
        )


class _Scope:
    """Adds the weights of one layer, or those outside the layers."""

    def __init__(self, header: GgufHeader, layout: Layout, width: int, layer: int | None = None) -> None:
        self.width = width
        self._header = header
        self._layout = layout
        self._layer = layer
        self._prefix = "" if layer is None else f"blk.{layer}."

    def has(self, stem: str, ending: str = "weight") -> bool:
        return f"{self._prefix}{stem}.{ending}" in self._header.tensors

    def matrix(
        self,
        name: WeightName,
        stem: str,
        num_outputs: int,
        num_inputs: int | None = None,
        *,
        num_experts: int | None = None,
        first_row: int = 0,
        output_rows: Indices | None = None,
        input_columns: Indices | None = None,
        is_dense: bool = False,
    ) -> None:
        """The sizes are those of the whole tensor."""
        shape = (*([num_experts] if num_experts else []), num_outputs, num_inputs or self.width)
        self._layout.matrices[name.pattern.format(self._layer), name.offset] = StoredMatrix(
            self._prefix + stem, shape, first_row, output_rows, input_columns, is_dense
        )

    def fusable(self, fused_stem: str, parts: list[tuple[WeightName, str, Indices]]) -> None:
        """Matrices that a file may hold as one. Each has its own stem, and the row of each of its outputs."""
        total, start = sum(len(rows) for _, _, rows in parts), 0
        for name, stem, rows in parts:
            if self.has(fused_stem):
                self.matrix(name, fused_stem, total, first_row=start, output_rows=rows)
            else:
                self.matrix(name, stem, len(rows), output_rows=rows)
            start += len(rows)

    def tensor(
        self, name: str | None, stored: str, *shape: int, rows: Indices | None = None, change: Change = "none"
    ) -> None:
        if name:
            tensor = StoredTensor(self._prefix + stored, shape, rows, change)
            self._layout.tensors[name.format(self._layer)] = tensor

    def norm(self, config: NormConfig | None, stem: str, width: int | None = None) -> None:
        if config is None or config.name is None:
            return
        change: Change = "plus_one" if config.is_zero_centred else "none"
        self.tensor(f"{config.name}.weight", f"{stem}.weight", width or self.width, change=change)
        if self.has(stem, "bias"):
            self.tensor(f"{config.name}.bias", f"{stem}.bias", width or self.width)

    def conv(self, name: str, stem: str, num_taps: int, columns: Indices) -> None:
        self.tensor(f"{name}.weight", f"{stem}.weight", len(columns), num_taps, rows=columns)

    def unused(self, *stems: str) -> None:
        endings = ("weight", "bias", "scale")
        self._layout.unused.update(f"{self._prefix}{stem}.{ending}" for stem in stems for ending in endings)


def _layer(scope: _Scope, layer: LayerConfig, architecture: str, inputs: PerLayerInputConfig | None) -> None:
    scope.norm(layer.mixer_norm, "attn_norm")
    scope.norm(layer.post_mixer_norm, "post_attention_norm")
    scope.norm(layer.feed_forward_norm, "post_attention_norm" if architecture in _NO_FFN_NORM else "ffn_norm")
    scope.norm(layer.post_feed_forward_norm, "post_ffw_norm")
    scope.tensor(layer.output_scale, "layer_output_scale.weight", 1)
    match mixer := layer.mixer:
        case AttentionConfig():
            _attention(scope, mixer, architecture in _INTERLEAVED)
        case GatedDeltaNetConfig():
            _gated_delta_net(scope, mixer)
        case ShortConvConfig():
            scope.matrix(WeightName(f"{mixer.prefix}.in_proj"), "shortconv.in_proj", 3 * scope.width)
            scope.matrix(WeightName(f"{mixer.prefix}.out_proj"), "shortconv.out_proj", scope.width)
            scope.conv(f"{mixer.prefix}.conv", "shortconv.conv", mixer.kernel_size, np.arange(scope.width))
    match feed_forward := layer.feed_forward:
        case MLPConfig():
            _mlp(scope, feed_forward)
        case ExpertsConfig():
            _experts(scope, feed_forward)
        case ExpertsBesideMLPConfig():
            _mlp(scope, feed_forward.mlp)
            _experts(scope, feed_forward.experts)
            scope.norm(feed_forward.mlp_post_norm, "post_ffw_norm_1")
            scope.norm(feed_forward.experts_norm, "pre_ffw_norm_2")
            scope.norm(feed_forward.experts_post_norm, "post_ffw_norm_2")
    if inputs:
        scope.matrix(WeightName("layers.{}.per_layer_input_gate"), "inp_gate", inputs.size)
        scope.matrix(WeightName("layers.{}.per_layer_projection"), "proj", scope.width, inputs.size)
        scope.tensor("layers.{}.post_per_layer_input_norm.weight", "post_norm.weight", scope.width)


def _attention(scope: _Scope, config: AttentionConfig, is_interleaved: bool) -> None:
    q_width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def rotated_rows(width: int) -> Indices:
        rows = np.arange(width)
        return rows.reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).flatten() if is_interleaved else rows

    parts = [
        (config.q_proj, "attn_q", rotated_rows(q_width * (1 + config.has_output_gate))),
        (config.k_proj, "attn_k", rotated_rows(kv_width)),
    ]
    if config.v_proj != config.k_proj:
        parts.append((config.v_proj, "attn_v", np.arange(kv_width)))
    if config.kv_from_layer is None:
        scope.norm(config.k_norm, "attn_k_norm", kv_width if config.norms_span_heads else config.head_dim)
    else:
        # Gemma 4's checkpoints keep them for layers that read another's.
        scope.unused("attn_k", "attn_v", "attn_k_norm")
        parts = parts if scope.has("attn_qkv") else parts[:1]
    scope.fusable("attn_qkv", parts)
    scope.norm(config.q_norm, "attn_q_norm", q_width if config.norms_span_heads else config.head_dim)
    scope.matrix(config.o_proj, "attn_output", scope.width, q_width)
    scope.tensor(config.sinks, "attn_sinks.weight", config.num_heads)


def _gated_delta_net(scope: _Scope, config: GatedDeltaNetConfig) -> None:
    def name(part: str) -> WeightName:
        return WeightName(f"{config.prefix}.{part}")

    # Transformers keeps a key head's value heads together. The file has the first of each, then the second.
    heads = np.arange(config.num_value_heads).reshape(-1, config.num_key_heads).T.flatten()
    values = (heads[:, None] * config.value_dim + np.arange(config.value_dim)).flatten()
    qk_width = 2 * config.num_key_heads * config.key_dim
    qkv = np.concatenate([np.arange(qk_width), qk_width + values])
    scope.fusable(
        "attn_qkv_gate", [(name("in_proj_qkv"), "attn_qkv", qkv), (name("in_proj_z"), "attn_gate", values)]
    )
    scope.fusable(
        "ssm_beta_alpha", [(name("in_proj_b"), "ssm_beta", heads), (name("in_proj_a"), "ssm_alpha", heads)]
    )
    is_reordered = 1 < config.num_key_heads < config.num_value_heads
    scope.matrix(
        name("out_proj"), "ssm_out", scope.width, len(values), input_columns=values if is_reordered else None
    )
    scope.conv(f"{config.prefix}.conv1d", "ssm_conv1d", config.conv_kernel_size, qkv)
    scope.tensor(f"{config.prefix}.decay_rates", "ssm_a", len(heads), rows=heads, change="negated")
    scope.tensor(f"{config.prefix}.dt_bias", "ssm_dt.bias", len(heads), rows=heads)
    scope.tensor(f"{config.prefix}.norm.weight", "ssm_norm.weight", config.value_dim)


def _mlp(scope: _Scope, config: MLPConfig, suffix: str = "") -> None:
    size, gate_proj = config.intermediate_size, config.gate_proj
    if gate_proj and gate_proj.pattern == config.up_proj.pattern:
        # Phi-3's stay fused.
        for name in (gate_proj, config.up_proj):
            scope.matrix(name, f"ffn_up{suffix}", 2 * size, first_row=name.offset)
    else:
        scope.matrix(config.up_proj, f"ffn_up{suffix}", size)
        if gate_proj:
            scope.matrix(gate_proj, f"ffn_gate{suffix}", size)
    scope.matrix(config.down_proj, f"ffn_down{suffix}", scope.width, size)


def _experts(scope: _Scope, config: ExpertsConfig) -> None:
    """The loader finds no stack under Transformers' name, so it asks for each expert as an MLP."""
    router, size, width = config.router, config.intermediate_size, scope.width
    count = router.num_experts
    scope.matrix(router.proj, "ffn_gate_inp", count, is_dense=True)
    scope.tensor(router.selection_bias, "exp_probs_b.bias", count)
    scope.tensor(router.expert_scales, "ffn_down_exps.scale", count)
    scope.tensor(router.input_scale, "ffn_gate_inp.scale", width)
    for index in range(count):
        for part in ("gate", "up", "down"):
            name = WeightName(f"{config.prefix}.{index}.{part}_proj")
            rows, columns = (width, size) if part == "down" else (size, width)
            if scope.has("ffn_gate.0"):
                # Mixtral's early files have a tensor for each expert.
                scope.matrix(name, f"ffn_{part}.{index}", rows, columns)
            elif part != "down" and scope.has("ffn_gate_up_exps"):
                first_row = (2 * index + (part == "up")) * size
                scope.matrix(name, "ffn_gate_up_exps", 2 * size, num_experts=count, first_row=first_row)
            else:
                scope.matrix(
                    name, f"ffn_{part}_exps", rows, columns, num_experts=count, first_row=index * rows
                )
    if config.shared_expert:
        _mlp(scope, config.shared_expert, "_shexp")
    if config.shared_expert_gate:
        scope.matrix(config.shared_expert_gate, "ffn_gate_inp_shexp", 1, is_dense=True)
