"""Small models whose every byte comes from an integer hash, so that no library's version can change them.

The fixtures in tests/release were recorded on these files. Add to them; never change what is here.
"""

import json
import math
import struct
import zlib
from pathlib import Path

import numpy

VOCABULARY = 311
EOS = 256
_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 90,
    "intermediate_size": 137,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
_GPT = {
    "vocab_size": VOCABULARY,
    "n_embd": 110,
    "n_head": 5,
    "n_layer": 2,
    "n_positions": 256,
    "n_inner": 201,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": _LLAMA | {"model_type": "llama"},
    "llama3": _LLAMA
    | {
        "model_type": "llama",
        "rope_theta": 5000.0,
        "rope_scaling": _LLAMA3_ROPE,
        "tie_word_embeddings": True,
    },
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 21},
    "qwen2": _LLAMA
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 35, "max_window_layers": 1},
    "qwen3": _LLAMA | {"model_type": "qwen3"},
    "gpt2": _GPT | {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gptj": _GPT | {"model_type": "gptj", "rotary_dim": 10},
}
# The config and the tensors' shapes of families that came later, as Transformers once wrote them.
_LISTED = json.loads(Path(__file__).with_suffix(".json").read_text())
CONFIGS |= {name: model["config"] for name, model in _LISTED.items()}
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(folder, name, **changes):
    config = CONFIGS[name] | {"eos_token_id": EOS} | changes
    shapes_of = {"gpt2": _gpt2_shapes, "gptj": _gptj_shapes}.get(name, _llama_shapes)
    shapes = _LISTED[name]["shapes"] if name in _LISTED else shapes_of(config)
    # GPT-2 is stored in float32 with more bits than bf16 keeps, as the real one is.
    bits = 16 if name == "gpt2" else 8
    tensors = {tensor: _values(tensor, shape, bits) for tensor, shape in shapes.items()}
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "chat_template": _CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(_byte_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "model.safetensors").write_bytes(_safetensors(tensors, "F32" if bits > 8 else "BF16"))
    return folder


def _values(name, shape, bits):
    """SplitMix64 of the tensor's name and each index, as multiples of a power of two in [-1/4, 1/4)."""
    state = numpy.arange(math.prod(shape), dtype=numpy.uint64) + numpy.uint64(zlib.crc32(name.encode()) << 32)
    state *= numpy.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        state = (state ^ state >> numpy.uint64(shift)) * numpy.uint64(factor)
    integers = (state >> numpy.uint64(64 - bits)).astype(numpy.int64) - (1 << bits - 1)
    is_norm_scale = len(shape) == 1 and name.endswith("weight")
    values = 1 + (integers >> bits - 6) / 128 if is_norm_scale else integers / (1 << bits + 1)
    return values.astype("<f4").reshape(shape)


def _safetensors(tensors, dtype):
    """Written here, since the model's fingerprint also covers the header's spelling."""
    header, body = {}, b""
    for name, values in tensors.items():
        stored = values if dtype == "F32" else (values.view("<u4") >> 16).astype("<u2")
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(body), len(body) + stored.nbytes],
        }
        body += stored.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + body


def _llama_shapes(config):
    hidden, mlp, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (mlp, hidden),
        "mlp.up_proj.weight": (mlp, hidden),
        "mlp.down_proj.weight": (hidden, mlp),
    }
    if config["model_type"] == "qwen2":
        layer |= {
            f"self_attn.{name}_proj.bias": (size,)
            for name, size in [("q", queries), ("k", keys), ("v", keys)]
        }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}
    shapes = {"model.embed_tokens.weight": (VOCABULARY, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCABULARY, hidden)
    return shapes | _in_each_layer("model.layers", config["num_hidden_layers"], layer)


def _gpt2_shapes(config):
    hidden, mlp = config["n_embd"], config["n_inner"]
    layer = _norm_shapes("ln_1", hidden) | _norm_shapes("ln_2", hidden)
    for name, inputs, outputs in [
        ("attn.c_attn", hidden, 3 * hidden),
        ("attn.c_proj", hidden, hidden),
        ("mlp.c_fc", hidden, mlp),
        ("mlp.c_proj", mlp, hidden),
    ]:
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
    shapes = {"wte.weight": (VOCABULARY, hidden), "wpe.weight": (config["n_positions"], hidden)}
    return shapes | _norm_shapes("ln_f", hidden) | _in_each_layer("h", config["n_layer"], layer)


def _gptj_shapes(config):
    hidden, mlp = config["n_embd"], config["n_inner"]
    layer = _norm_shapes("ln_1", hidden)
    layer |= {f"attn.{name}_proj.weight": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc_in.weight": (mlp, hidden), "mlp.fc_in.bias": (mlp,)}
    layer |= {"mlp.fc_out.weight": (hidden, mlp), "mlp.fc_out.bias": (hidden,)}
    shapes = {"transformer.wte.weight": (VOCABULARY, hidden)} | _norm_shapes("transformer.ln_f", hidden)
    shapes |= {"lm_head.weight": (VOCABULARY, hidden), "lm_head.bias": (VOCABULARY,)}
    return shapes | _in_each_layer("transformer.h", config["n_layer"], layer)


def _norm_shapes(name, width):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _in_each_layer(prefix, layers, shapes):
    return {f"{prefix}.{index}.{name}": shape for index in range(layers) for name, shape in shapes.items()}


def _byte_tokenizer():
    """Token n is byte n, then come the EOS and pairs of letters."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    pieces = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    merges = [[first, second] for first in "stnrhldcm" for second in "aeiouy"]
    pieces += ["<|end|>", *map("".join, merges)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": EOS, "content": "<|end|>", "special": True} | switches],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {piece: token for token, piece in enumerate(pieces)},
            "merges": merges,
        },
    }
