"""Every key of a config is understood, or else named. Transformers says what a missing one means."""

import json
from copy import deepcopy

import pytest
import torch
import transformers

from gpu_workers.models.config import NeedsFallback
from gpu_workers.models.registry import FAMILIES, WRAPPERS, describe
from tests.support import checkpoints
from tokenline.errors import StartupError


def as_saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def as_transformers_reads(values):
    values = deepcopy(values)
    return transformers.AutoConfig.for_model(values.pop("model_type"), **values)


def small(variant, **changes):
    return as_saved(checkpoints.small_config(*checkpoints.VARIANTS[variant])) | changes


@pytest.mark.parametrize("model_type", [*FAMILIES, *WRAPPERS])
def test_transformers_default_config_is_understood(model_type, caplog):
    config = transformers.AutoConfig.for_model(model_type)
    architecture = describe(as_saved(config))
    assert len(architecture.layers) == config.get_text_config().num_hidden_layers
    assert describe(json.loads(config.to_json_string(use_diff=True))) == architecture
    assert not [record for record in caplog.records if record.name.startswith("gpu_workers")]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_missing_key_is_named_or_takes_transformers_default(model_type):
    whole = as_saved(transformers.AutoConfig.for_model(model_type))
    for key in whole.keys() - {"model_type"}:
        values = {name: value for name, value in whole.items() if name != key}
        try:
            architecture = describe(values)
        except StartupError as error:
            assert f"lacks `{key}`" in str(error)
        else:
            assert architecture == describe(as_saved(as_transformers_reads(values))), key


@pytest.mark.parametrize("variant", checkpoints.VARIANTS)
def test_a_config_with_every_feature_on_is_understood(variant, caplog):
    check_is_understood(small(variant), caplog, tolerance=0.2)


def check_is_understood(values, caplog, tolerance):
    """`tolerance` is for the count of parameters, which leaves out norms, biases and learned positions."""
    architecture, config = describe(values), as_transformers_reads(values)
    assert architecture == describe(as_saved(config))
    assert not [record for record in caplog.records if record.name.startswith("gpu_workers")]
    with torch.device("meta"):
        num_parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert architecture.num_parameters == pytest.approx(num_parameters, rel=tolerance)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("llama", {"model_type": "gemma2"}, "`model_type`: 'gemma2'"),
        ("llama", {"hidden_act": "relu"}, "`hidden_act`: 'relu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "`rope_scaling.type`: 'dynamic'"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 9}}}, "`per_layer_config`"),
        ("mixtral", {"num_experts": 4}, "`num_experts`: 4"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "`output_gate_type`: 'sigmoid'"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "`attn_logit_softcapping`: 50.0"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 3}}}, "`per_layer_config.2.sliding_window`"),
        ("olmo3", {"layer_types": ["full_attention"] * 2 + ["chunked_attention"]}, r"`layer_types\[2\]`"),
    ],
)
def test_the_key_that_needs_the_fallback_is_named(variant, changes, message):
    with pytest.raises(NeedsFallback, match=message):
        describe(small(variant, **changes))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "`use_bidirectional_attention` .* encoder"),
        ("gemma4", {"num_kv_shared_layers": 3}, "`num_kv_shared_layers`"),
        ("lfm2", {"layer_types": ["conv"]}, "`layer_types` .* 1 entries"),
        ("llama", {"num_key_value_heads": 2}, "`num_key_value_heads` .* must divide"),
        ("llama", {"vocab_size": None}, "lacks `vocab_size`"),
    ],
)
def test_the_key_that_cannot_be_served_is_named(variant, changes, message):
    with pytest.raises(StartupError, match=message):
        describe(small(variant, **changes))


def test_a_key_that_a_later_transformers_adds_is_not_passed_over(monkeypatch):
    values = small("llama")
    monkeypatch.setattr(transformers.LlamaConfig, "clip_qkv", 0, raising=False)
    assert describe(values | {"clip_qkv": 0}) == describe(values)
    with pytest.raises(NeedsFallback, match="`clip_qkv`: 8"):
        describe(values | {"clip_qkv": 8})


def test_a_key_that_transformers_ignores_too_is_named_in_the_log(caplog):
    assert describe(small("llama", my_note="hello")) == describe(small("llama"))
    assert "no effect on a llama model: my_note" in caplog.text


def test_keys_of_other_heads_and_aliases_that_agree_keep_a_model_on_the_kernels():
    assert describe(small("llama", num_labels=3, name_or_path="a", problem_type="b")) == describe(
        small("llama")
    )
    assert describe(small("mixtral", num_experts=5)) == describe(small("mixtral"))


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 300}
    assert describe(small("qwen3", rope_scaling=yarn)).max_model_len == 1200
