"""What a GGUF file's metadata makes of a model, and what is refused."""

import math

import numpy as np
import pytest

from gpu_workers.layers.rotary import LinearScaling, ProportionalScaling
from gpu_workers.models.registry import describe
from tests.support.gguf_files import write_gguf
from tokenline.errors import StartupError
from tokenline.runtime.gguf.config import config_from_gguf
from tokenline.runtime.gguf.header import read_gguf

KEYS = {
    "block_count": 6,
    "context_length": 400,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 100}
USUAL_YARN_FACTOR = 1 + 0.1 * math.log(4)
EXPERTS = {"expert_count": 4, "expert_used_count": 2}


@pytest.fixture
def model(tmp_path):
    def describe_file(architecture, keys, tensors=None, other_keys=None):
        keys = KEYS | keys
        metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | (other_keys or {})
        norms = {f"blk.{index}.attn_norm.weight": np.ones(64) for index in range(62)}
        tensors = {"token_embd.weight": np.ones((5, 64))} | norms | (tensors or {})
        path = write_gguf(tmp_path / "a.gguf", architecture, metadata, tensors)
        return describe(config_from_gguf(read_gguf(path)))

    return describe_file


def windows(architecture):
    return [layer.sliding_window for layer in architecture.attention_layers]


def test_what_a_file_leaves_out_is_as_in_llama_cpp(model):
    llama = model("llama", {})
    attention = llama.attention_layers[0]
    assert (attention.num_kv_heads, attention.head_dim, attention.rotary.theta) == (4, 16, 1e4)
    assert llama.tie_word_embeddings and llama.vocab_size == 5
    assert [layer.rotary is None for layer in model("smollm3", {}).attention_layers] == [0, 0, 0, 1, 0, 0]
    gpt_oss = model("gpt-oss", YARN | EXPERTS | {"expert_feed_forward_length": 8})
    assert not gpt_oss.attention_layers[0].rotary.scaling.truncate


def test_a_float32_is_read_as_the_number_that_the_config_had(model):
    assert model("llama", {}).final_norm.eps == 1e-5


def test_keys_that_change_nothing_are_accepted(model):
    keys = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "pooling_type": 1}
    keys |= {"attention.head_count_kv": [4] * 6, "rope.scaling.type": "none", "rope.scaling.factor": 2.0}
    assert model("qwen2", keys) == model("qwen2", {})


@pytest.mark.parametrize(
    ("architecture", "pattern", "expected"),
    [
        ("llama", None, [9, 9, 9, 9, 9, 9]),
        ("gemma3", None, [9, 9, 9, 9, 9, 0]),
        ("olmo2", None, [9, 9, 9, 0, 9, 9]),
        ("gemma3", 3, [9, 9, 0, 9, 9, 0]),
        ("gemma3", [False, True, True, False, False, True], [0, 9, 9, 0, 0, 9]),
    ],
)
def test_windows_follow_the_pattern(architecture, pattern, expected, model):
    keys = {"attention.sliding_window_pattern": pattern}
    assert windows(model(architecture, keys | {"attention.sliding_window": 9})) == expected
    assert windows(model(architecture, keys)) == [0] * 6


def test_gemma_3_27b_scales_its_scores_by_its_width(model):
    keys = {"attention.key_length": 64}
    assert model("gemma3", keys).attention_layers[0].scale == 1 / 8
    assert model("gemma3", keys | {"block_count": 62}).attention_layers[0].scale == 1 / 4


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_factor_with_no_type_is_linear(key, model):
    assert model("llama", {key: 4.0}).attention_layers[0].rotary.scaling == LinearScaling(4.0)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (YARN, USUAL_YARN_FACTOR),
        (YARN | {"rope.scaling.yarn_attn_factor": 1.5}, 1.5),
        (YARN | {"rope.scaling.yarn_attn_factor": 0.75}, 0.75 * USUAL_YARN_FACTOR),
        (YARN | {"rope.scaling.yarn_log_multiplier": 1.0}, 1.0),
        (YARN | {"rope.scaling.yarn_log_multiplier": 1.0, "rope.scaling.attn_factor": 2.0}, 2.0),
        ({"rope.scaling.attn_factor": 2.0}, 2.0),
    ],
)
def test_the_attention_factor(keys, expected, model):
    assert model("llama", keys).attention_layers[0].rotary.attention_factor == pytest.approx(expected)


def test_frequency_factors_hold_at_any_length(model):
    factors, plain = np.arange(1.0, 9), model("llama", {}).attention_layers[0].rotary.frequencies(400)
    llama = model("llama", {"rope.scaling.factor": 2.0}, {"rope_freqs.weight": factors})
    frequencies = llama.attention_layers[0].rotary.frequencies(400)
    np.testing.assert_allclose(frequencies.numpy(), plain.numpy() / factors / 2, rtol=1e-6)
    assert not llama.uses_long_rope_factors


def test_pairs_with_a_huge_factor_do_not_turn(model):
    # 15 / 22 * 22 is below 15 in floats.
    llama = model(
        "llama", {"attention.key_length": 44}, {"rope_freqs.weight": np.array([1] * 15 + [1e30] * 7)}
    )
    assert llama.attention_layers[0].rotary.scaling == ProportionalScaling(1.0, 15)


@pytest.mark.parametrize(
    ("architecture", "key", "value", "problem"),
    [
        ("llama", "attention.max_alibi_bias", 8.0, "is 8.0, which is not supported"),
        ("llama", "attention.clamp_kqv", 8.0, "not supported"),
        ("llama", "attention.value_length", 8, "not supported"),
        ("llama", "attention.head_count", [4, 4, 4, 2, 4, 4], "not supported"),
        ("llama", "attention.head_count", [4, 4], "has 2 entries"),
        ("llama", "attention.head_count", 0, "must not be 0"),
        ("llama", "attention.head_count", "4", "must be an integer"),
        ("llama", "attention.causal", False, "makes it an encoder"),
        ("llama", "attention.layer_norm_rms_epsilon", math.nan, "must be a number"),
        ("llama", "block_count", 4_000_000_000, "does not fit"),
        ("llama", "embedding_length", None, "lacks"),
        ("llama", "expert_group_count", 2, "not supported"),
        ("llama", "rope.dimension_count", 8, "not supported"),
        ("llama", "rope.freq_base", 0.0, "must be above 1"),
        ("llama", "rope.scaling.type", "dynamic", "not supported"),
        ("llama", "rope.scaling.type", "longrope", "no tensors of factors"),
        ("llama", "rope.scaling.yarn_beta_fast", 8.0, "not supported"),
        ("qwen2", "expert_count", 4, "not supported"),
        ("qwen3", "attention.sliding_window", 9, "not supported"),
        ("gemma3", "attn_logit_softcapping", 50.0, "not supported"),
        ("granite", "rope.scaling.finetuned", False, "not supported"),
        ("granitemoe", "expert_shared_feed_forward_length", 8, "not supported"),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(architecture, key, value, problem, model):
    with pytest.raises(StartupError, match=problem) as raised:
        model(architecture, {key: value})
    assert f"`{architecture}.{key}`" in str(raised.value) and "a.gguf" in str(raised.value)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "other_keys", "message"),
    [
        ("falcon", {}, {}, {}, "has the architecture 'falcon', which is not supported. These are: gemma3"),
        (
            "llama",
            {},
            {},
            {"general.type": "adapter"},
            "not a language model: its `general.type` is 'adapter'",
        ),
        ("llama", {}, {}, {"prism.hadamard.version": 1}, "has rotated weights"),
        ("llama", {}, {"token_embd.weight": None}, {}, "has no matrix token_embd.weight"),
        ("llama", {}, {"rope_freqs.weight": np.ones(7)}, {}, "rope_freqs.weight .* 8 positive numbers"),
        ("llama", {}, {"rope_freqs.weight": np.zeros(8)}, {}, "rope_freqs.weight .* 8 positive numbers"),
        ("llama", YARN, {"rope_freqs.weight": np.ones(8)}, {}, "'yarn' with rope_freqs.weight"),
        ("phi3", {}, {"rope_factors_long.weight": np.ones(8)}, {}, "with rope_factors_long.weight"),
        ("llama", EXPERTS | {"expert_gating_func": 2}, {}, {}, "`llama.expert_gating_func`"),
    ],
)
def test_other_files_are_refused(architecture, keys, tensors, other_keys, message, model):
    with pytest.raises(StartupError, match=message):
        model(architecture, keys, tensors, other_keys)


@pytest.mark.parametrize(
    ("architecture", "keys", "extra"),
    [
        ("qwen2", {}, {"use_parallel_residual": True}),
        ("qwen3moe", EXPERTS | {"expert_feed_forward_length": 8}, {"norm_top_k_prob": True}),
        ("gemma3", {"rope.freq_base": 1e6}, {"mm.tokens_per_image": 256, "vision.block_count": 27}),
    ],
)
def test_other_converters_keys_are_accepted(architecture, keys, extra, model):
    assert model(architecture, keys | extra) == model(architecture, keys)


GEMMA3 = {"attention.sliding_window": 9, "attention.layer_norm_rms_epsilon": 1e-6}


@pytest.mark.parametrize(
    ("common", "ollamas", "usual"),
    [
        (
            {"block_count": 26},
            {"rope.global.freq_base": 5e5, "rope.local.freq_base": 300.0, "final_logit_softcapping": 30.0},
            {"rope.freq_base": 5e5, "rope.freq_base_swa": 300.0},
        ),
        (
            {"rope.freq_base": 5e5, "final_logit_softcapping": 30.0},
            {"rope.local.freq_base": 300.0},
            {"rope.freq_base_swa": 300.0},
        ),
        (
            {"block_count": 34},
            {"attention.layer_norm_rms_epsilon": None, "vision.block_count": 27},
            {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        ),
    ],
)
def test_ollamas_gemma_3_is_the_usual_one(common, ollamas, usual, model):
    assert model("gemma3", GEMMA3 | common | ollamas) == model("gemma3", GEMMA3 | common | usual)


@pytest.mark.parametrize(("architecture", "keys"), [("gptoss", {}), ("mistral3", {"vision.block_count": 24})])
def test_ollamas_other_layouts_are_named(architecture, keys, model):
    with pytest.raises(StartupError, match=r"a\.gguf is in Ollama's own layout.* llama\.cpp"):
        model(architecture, keys)
