"""PEFT on Transformers in float32 is the oracle for adapters."""

import random

import peft
import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.adapters import checked, loaded
from tests.support.engines import CPU_BACKENDS, all_logits, load
from tokenline.errors import ModelLoadFailed

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
# Past the original context of LongRoPE, by which Transformers picks its factors.
TOKENS = random.Random(0).choices(range(311), k=70)
QUICK = ("llama3", "gpt2", "gptj", "phi3", "gemma4-moe", "qwen3_5_moe", "lfm2")


def train(model, folder, save=None, **config):
    """Saves a random adapter that is exact in bf16. Returns the logits before it, and with it."""
    with torch.no_grad():
        before = model(torch.tensor([TOKENS])).logits[0]
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 5, "lora_alpha": 7} | config)).eval()
        torch.manual_seed(1)
        for name, tensor in adapted.named_parameters():
            if "lora_" in name:
                tensor.copy_((torch.randn_like(tensor) * 0.08).bfloat16())
        adapted.save_pretrained(folder, **{"save_embedding_layers": False} | (save or {}))
        return before, adapted(torch.tensor([TOKENS])).logits[0]


def logits_with(model_folder, adapter_folder, backend="reference", **settings):
    runner = load(model_folder, backend=backend, weight_store=False, **settings)
    return all_logits(runner, TOKENS, adapter_handle=loaded(runner, checked(runner, adapter_folder)))


def every_module(model):
    kinds = torch.nn.Linear, torch.nn.Embedding, transformers.pytorch_utils.Conv1D
    return [name for name, one in model.named_modules() if isinstance(one, kinds) and "wpe" not in name]


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in checkpoints.VARIANTS],
)
def test_every_linear_and_embedding_of_each_family_matches(variant, tmp_path, monkeypatch):
    # For a model with experts PEFT would turn an MLP's names into those of the routed experts' parameters.
    monkeypatch.setattr(
        "peft.utils.transformers_weight_conversion.convert_peft_config_for_transformers",
        lambda *_, **__: None,
    )
    model = checkpoints.variant(tmp_path, variant)
    before, expected = train(model, tmp_path / "lora", target_modules=every_module(model))
    assert (expected - before).abs().amax(1).median() > 0.6
    assert (logits_with(tmp_path, tmp_path / "lora") - expected).abs().max() < 2e-4
    for backend in CPU_BACKENDS[:2]:
        errors = (logits_with(tmp_path, tmp_path / "lora", backend) - expected).abs().amax(1)
        # Rounding to bf16 sends a few tokens to another expert, and some families magnify it.
        is_sensitive = variant.startswith(("gemma4", "qwen3_5"))
        assert errors.median() < (0.5 if variant == "gemma4-moe" else 0.2 if is_sensitive else 0.06), backend


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "use_rslora": True, "task_type": "CAUSAL_LM"},
        {"target_modules": r".*\.[02]\..*(k|up)_proj", "init_lora_weights": "gaussian", "lora_dropout": 0.5},
        {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
        {
            "target_modules": ["o_proj"],
            "layers_to_transform": [1, 2],
            "exclude_modules": ["2.self_attn.o_proj"],
        },
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            # `proj` matches nothing, since a key matches from a dot on. The first key that matches wins.
            "rank_pattern": {
                "^model.layers.1.self_attn.q_proj": 33,
                "proj": 2,
                "q_proj": 1,
                r"0\.mlp\..*": 18,
            },
            "alpha_pattern": {"(k|v)_proj": 20, "layers.2.mlp.down_proj": 0.5, "v_proj": 1},
        },
    ],
)
def test_a_config_means_what_it_does_to_peft(config, tmp_path):
    _, expected = train(checkpoints.variant(tmp_path, "llama"), tmp_path / "lora", **config)
    assert (logits_with(tmp_path, tmp_path / "lora") - expected).abs().max() < 2e-4
    assert (logits_with(tmp_path, tmp_path / "lora", "cpu") - expected).abs().max() < 0.08


def test_a_pickle_is_the_same_adapter(tmp_path):
    for name, is_safe in ("safe", True), ("pickle", False):
        model = checkpoints.variant(tmp_path, "llama")
        train(model, tmp_path / name, {"safe_serialization": is_safe}, target_modules="all-linear")
    assert (tmp_path / "pickle" / "adapter_model.bin").exists()
    runner = load(tmp_path, weight_store=False)
    assert checked(runner, tmp_path / "safe").id == checked(runner, tmp_path / "pickle").id


def test_an_adapter_of_a_multimodal_model_runs_on_its_language_model(tmp_path, caplog):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = checkpoints.small_config(*checkpoints.VARIANTS["gemma3"]).to_dict()
    text |= {"pad_token_id": 0, "final_logit_softcapping": None}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    model = checkpoints.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    checkpoints.save(tmp_path, model)
    _, expected = train(model, tmp_path / "lora", target_modules=["q_proj", "down_proj"])
    assert (logits_with(tmp_path, tmp_path / "lora") - expected).abs().max() < 2e-4
    assert "for images or audio, such as model.vision_tower" in caplog.text


@pytest.mark.parametrize(
    ("variant", "config", "save", "named"),
    [
        ("llama", {"use_dora": True}, {}, "`use_dora`"),
        ("llama", {"modules_to_save": ["norm"]}, {}, "`modules_to_save`"),
        ("llama", {"bias": "lora_only"}, {}, "`bias`"),
        ("llama", {"lora_bias": True}, {}, "`lora_bias`"),
        ("llama", {"trainable_token_indices": [0]}, {}, "`trainable_token_indices`"),
        ("llama", {"init_lora_weights": "pissa"}, {}, '`init_lora_weights` is "pissa"'),
        ("llama", {}, {"save_embedding_layers": True}, "save_embedding_layers=False"),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"]}, {}, "`target_parameters`"),
    ],
)
def test_what_else_peft_saves_is_refused_by_name(variant, config, save, named, tmp_path):
    train(
        checkpoints.variant(tmp_path, variant), tmp_path / "lora", save, target_modules=["q_proj"], **config
    )
    with pytest.raises(ModelLoadFailed, match=named):
        checked(load(tmp_path, weight_store=False), tmp_path / "lora")
