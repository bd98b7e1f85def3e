"""Writes small GGUF files, with the `gguf` package."""

import itertools
import string

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from tokenizers import pre_tokenizers

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BLOCK_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
)
FLOAT_TYPES = ("F32", "F16", "BF16")
# The package cannot quantize to these. Where a block has its float16 factors.
_HALF_OFFSETS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    "IQ2_XXS": (0,),
}


def tokenizer_metadata(vocab_size):
    """Byte-level BPE as in GPT-2, with 1 as its BOS and 2 as its EOS."""
    special, letters = ["<unk>", "<s>", "</s>"], string.ascii_letters
    pairs = list(itertools.islice(itertools.product(letters, letters), vocab_size - 259))
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    assert len(tokens) == vocab_size
    kinds = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": list(map(" ".join, pairs)),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_gguf(path, architecture, metadata, tensors):
    """A tensor is a float32 array, or its bytes and the name of its type. A value of None is left out."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=GGMLQuantizationType[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite(source, path, metadata=None, tensors=None, dequantize=False):
    """A copy with some keys and tensors replaced. The package reads it, and dequantizes it if asked."""
    reader = gguf.GGUFReader(source)
    old_metadata = {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    old_tensors = {
        one.name: gguf.dequantize(one.data, one.tensor_type)
        if dequantize
        else (one.data.view(np.uint8), one.tensor_type.name)
        for one in reader.tensors
    }
    new_metadata = old_metadata | (metadata or {})
    architecture = new_metadata.pop("general.architecture")
    return write_gguf(path, architecture, new_metadata, old_tensors | (tensors or {}))


def random_tensor(rng, shape, type_name, deviation=0.05):
    """As `write_gguf` takes it. Its values are spread by about `deviation`."""
    ggml_type = GGMLQuantizationType[type_name]
    if type_name not in (*_HALF_OFFSETS, "NVFP4"):
        values = rng.normal(0, deviation, shape).astype(np.float32)
        return gguf.quantize(values, ggml_type).view(np.uint8), type_name
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    assert shape[-1] % block_size == 0
    blocks = rng.integers(0, 256, (np.prod(shape) // block_size, block_bytes), np.uint8)
    if type_name == "NVFP4":
        blocks[:, :4] = rng.integers(4, 16, (len(blocks), 4))
    else:
        _set_halves(rng, blocks, ggml_type, deviation)
    return blocks.reshape(*shape[:-1], -1), type_name


def _set_halves(rng, blocks, ggml_type, deviation):
    offsets = _HALF_OFFSETS[ggml_type.name]

    def values_with(*factors):
        for offset, factor in zip(offsets, factors, strict=False):
            column = np.broadcast_to(factor, (len(blocks), 1)).astype(np.float16)
            blocks[:, offset : offset + 2] = column.view(np.uint8)
        return gguf.dequantize(blocks, ggml_type)

    # Minimums as large as centre the values on zero.
    ratio = -values_with(1, 0).mean() / values_with(0, 1).mean() if len(offsets) == 2 else 0
    scales = deviation / values_with(1, ratio).std() * rng.uniform(0.5, 1.5, (len(blocks), 1))
    values_with(scales, scales * ratio)


def write_llama(
    path,
    default_type="Q4_0",
    types=None,
    *,
    vocab_size=311,
    hidden_size=256,
    intermediate_size=512,
    num_layers=2,
    num_heads=8,
    num_kv_heads=4,
    context=400,
    tied=False,
    num_experts=0,
):
    """A random Llama, or Mixtral, with a tokenizer and a chat template.

    `types` has the matrices that are not of `default_type`, by role ("attn_v") or name ("blk.1.ffn_down").
    """
    rng, types, kv_width = np.random.default_rng(0), types or {}, hidden_size // num_heads * num_kv_heads
    stack, suffix = ((num_experts,), "_exps") if num_experts else ((), "")
    layer_shapes = {
        "attn_q": (hidden_size, hidden_size),
        "attn_k": (kv_width, hidden_size),
        "attn_v": (kv_width, hidden_size),
        "attn_output": (hidden_size, hidden_size),
        f"ffn_gate{suffix}": (*stack, intermediate_size, hidden_size),
        f"ffn_up{suffix}": (*stack, intermediate_size, hidden_size),
        f"ffn_down{suffix}": (*stack, hidden_size, intermediate_size),
    }
    shapes = dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (vocab_size, hidden_size))
    tensors = {"output_norm.weight": rng.normal(1, 0.1, hidden_size)}
    for index in range(num_layers):
        shapes |= {f"blk.{index}.{role}": shape for role, shape in layer_shapes.items()}
        for role in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{index}.{role}.weight"] = rng.normal(1, 0.1, hidden_size)
        if num_experts:
            tensors[f"blk.{index}.ffn_gate_inp.weight"] = rng.normal(0, 0.1, (num_experts, hidden_size))
    for name, shape in shapes.items():
        type_name = types.get(name, types.get(name.rpartition(".")[2], default_type))
        tensors[f"{name}.weight"] = random_tensor(rng, shape, type_name)
    metadata = {
        "llama.block_count": num_layers,
        "llama.context_length": context,
        "llama.embedding_length": hidden_size,
        "llama.feed_forward_length": intermediate_size,
        "llama.attention.head_count": num_heads,
        "llama.attention.head_count_kv": num_kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000.0,
        "llama.expert_count": num_experts,
        "llama.expert_used_count": min(2, num_experts),
    }
    return write_gguf(path, "llama", metadata | tokenizer_metadata(vocab_size), tensors)
