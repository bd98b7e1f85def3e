import json

import pytest
import torch
import transformers

from gpu_workers import memory
from gpu_workers.backends.fallback import precision, probe
from gpu_workers.backends.fallback.executors import BatchedExecutor, SerialExecutor
from gpu_workers.backends.fallback.loader import load_fallback
from tests.support import checkpoints
from tests.support.engines import all_logits, generate, job, load
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

SIZES = {
    "vocab_size": 311,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
MORE = SIZES | {"intermediate_size": 72, "max_position_embeddings": 200}
TOKENS = list(range(5, 105))
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


ARCHITECTURES = [
    ("gpt_neox", MORE, BatchedExecutor),
    ("starcoder2", MORE | {"num_key_value_heads": 2, "sliding_window": 19}, BatchedExecutor),
    ("gemma2", MORE | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 19}, BatchedExecutor),
    ("olmoe", MORE | {"num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2}, BatchedExecutor),
    ("llama", MORE | {"rope_parameters": DYNAMIC_ROPE}, BatchedExecutor),
    ("bloom", SIZES, SerialExecutor),
    ("falcon", SIZES, SerialExecutor),
]


def set_bf16_instructions(monkeypatch, present):
    """PyTorch's kernels ask the processor themselves, so either dtype runs on any machine."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": present})


@pytest.fixture(autouse=True)
def float32_unless_asked(monkeypatch):
    set_bf16_instructions(monkeypatch, False)


@pytest.mark.parametrize(("family", "sizes", "kind"), ARCHITECTURES)
def test_other_architectures_match_transformers(family, sizes, kind, tmp_path, caplog):
    oracle = checkpoints.random_model(family, sizes)
    oracle.set_attn_implementation("eager")
    model = load(checkpoints.save(tmp_path, oracle))
    assert (
        isinstance(model.executor, kind)
        and not model.weights.deterministic
        and "not deterministic" in caplog.text
    )
    with torch.no_grad():
        assert (all_logits(model, TOKENS) - oracle(torch.tensor([TOKENS])).logits[0]).abs().max() < 1e-4

    jobs = [job(TOKENS[:40], 6, temperature=0), job(TOKENS[:21], 6, beam_width=2)]
    for one, output in zip(jobs, generate(model, jobs, max_num_batched_tokens=30)[0], strict=True):
        options = {"num_beams": one.sampling.beam_width, "max_new_tokens": 6, "eos_token_id": None}
        assert [token for token, _, _ in output] == oracle.generate(torch.tensor(one.prompts), **options)[
            0, -6:
        ].tolist()


@pytest.mark.parametrize("cause", ["instructions", "memory"])
@pytest.mark.parametrize(("family", "sizes", "kind"), ARCHITECTURES)
def test_other_architectures_run_in_bf16(family, sizes, kind, cause, tmp_path, monkeypatch, caplog):
    oracle = checkpoints.random_model(family, sizes)
    oracle.set_attn_implementation("eager")
    if cause == "instructions":
        set_bf16_instructions(monkeypatch, True)
    else:
        monkeypatch.setattr(precision, "total_memory", lambda: 5 * oracle.num_parameters())
    model = load(checkpoints.save(tmp_path, oracle))
    assert isinstance(model.executor, kind) and "in bfloat16" in caplog.text
    assert sum(weight.nbytes for weight in model.executor.model.parameters()) == model.weights.weight_bytes
    assert model.weights.weight_bytes == 2 * oracle.num_parameters()
    with torch.no_grad():
        errors = (all_logits(model, TOKENS) - oracle(torch.tensor([TOKENS])).logits[0]).abs().amax(1)
    # Rounding sends a few tokens, whose best experts nearly tie, to another.
    assert 1e-4 < (errors.median() if family == "olmoe" else errors.max()) < 0.08
    cache_bytes = sum(cache.nbytes for cache in model.executor.kv_caches())
    assert cache_bytes == model.weights.block_bytes * model.scheduler_config.num_blocks
    outputs, _ = generate(model, [job(TOKENS[:40], 6, seed=1), job(TOKENS[:21], 6, beam_width=2)])
    assert [len(output) for output in outputs] == [6, 6]


@pytest.mark.parametrize(
    ("total", "free", "num_workers", "expected"),
    [
        (8000, 8000, 1, torch.float32),
        (8000, 4000, 1, torch.float32),
        (7000, 7000, 1, torch.bfloat16),
        (8000, 8000, 2, torch.bfloat16),
        (8000, 3000, 1, torch.bfloat16),
    ],
)
def test_the_dtype_depends_on_free_memory_only_when_the_model_would_not_start(
    total, free, num_workers, expected, monkeypatch
):
    monkeypatch.setattr(precision, "total_memory", lambda: total)
    monkeypatch.setattr(memory, "available_bytes", lambda: free)
    assert precision.choose_dtype(1000, num_workers) == expected


def test_a_model_that_fits_only_in_bf16_runs_and_a_larger_one_is_refused(tmp_path, monkeypatch):
    oracle = checkpoints.random_model("gpt_neox", MORE)
    files, settings = ModelFiles(str(checkpoints.save(tmp_path, oracle))), Settings(threads=1)

    def load_with(free):
        monkeypatch.setattr(memory, "available_bytes", lambda: free)
        return load_fallback(
            files, settings, "", lambda size: memory.check_weights_fit(size, torch.device("cpu"), settings)
        )

    assert load_with(3 * oracle.num_parameters()).dtype == torch.bfloat16
    with pytest.raises(StartupError, match="for its weights"):
        load_with(oracle.num_parameters())


def test_in_bf16_a_feature_that_paged_attention_lacks_is_still_noticed(tmp_path, monkeypatch):
    set_bf16_instructions(monkeypatch, True)
    sizes = MORE | {
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
    }
    oracle = checkpoints.random_model("gpt_oss", sizes | {"rope_parameters": DYNAMIC_ROPE})
    for layer in oracle.model.layers:
        # Sinks this weak move the logits about as much as rounding does.
        layer.self_attn.sinks.data.fill_(-3)
    assert isinstance(load(checkpoints.save(tmp_path, oracle)).executor, SerialExecutor)


MAMBA = {"vocab_size": 311, "hidden_size": 16, "num_hidden_layers": 1}
HYBRID = checkpoints.VARIANTS["qwen3_5"][1] | {"hidden_act": "relu"}


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("mamba", MAMBA, r"`model_type`: 'mamba'.* layer `backbone.layers.0.mixer` is a MambaMixer"),
        ("qwen3_5_text", HYBRID, r"`hidden_act`: 'relu'.* `layer_types\[0\]` is 'linear_attention'"),
        ("jamba", MORE | {"num_key_value_heads": 2}, r"`model.layers.0.mamba` is a JambaMambaMixer"),
        ("falcon_h1", MORE | {"num_key_value_heads": 2}, r"`model.layers.0.mamba` is a FalconH1Mixer"),
        ("rwkv", MAMBA, r"`rwkv.blocks.0.attention` is a RwkvSelfAttention"),
    ],
)
def test_a_recurrent_model_is_refused_by_its_layer_before_its_weights_are_needed(
    family, sizes, message, tmp_path
):
    checkpoints.save(tmp_path, checkpoints.small_config(family, sizes))
    with pytest.raises(StartupError, match=message):
        load(tmp_path)
    with pytest.raises(StartupError, match="--tensor-parallel must be 1"):
        load(tmp_path, tensor_parallel=2)


@pytest.mark.parametrize("in_bf16", [False, True])
def test_a_recurrent_layer_of_an_unknown_kind_is_refused_by_the_probe(in_bf16, tmp_path, monkeypatch):
    set_bf16_instructions(monkeypatch, in_bf16)
    monkeypatch.setattr(probe, "check_layers", lambda *_: None)
    config = checkpoints.small_config("mamba", MAMBA)
    checkpoints.save(tmp_path, transformers.AutoModelForCausalLM.from_config(config))
    with pytest.raises(StartupError, match=r"layers \(MambaBlock\) is not just attention"):
        load(tmp_path)


def test_a_multimodal_model_with_a_feature_that_the_kernels_lack(tmp_path, caplog):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = checkpoints.small_config(*checkpoints.VARIANTS["gemma3"]).to_dict()
    text |= {"hidden_activation": "relu", "final_logit_softcapping": None}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    oracle = checkpoints.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model = load(checkpoints.save(tmp_path, oracle))
    assert "`text_config.hidden_activation`: 'relu'" in caplog.text and model.weights.vocab_size == 311
    with torch.no_grad():
        assert (all_logits(model, TOKENS) - oracle(torch.tensor([TOKENS])).logits[0]).abs().max() < 1e-4


def test_remote_code_runs_only_with_the_flag(tmp_path):
    checkpoints.variant(tmp_path, "llama")
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    expected = all_logits(load(tmp_path, backend="reference"), TOKENS)
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load(tmp_path)
    assert (all_logits(load(tmp_path, trust_remote_code=True), TOKENS) - expected).abs().max() < 1e-4


def test_overwriting_its_file_does_not_change_a_loaded_model(tmp_path):
    model = load(checkpoints.save(tmp_path, checkpoints.random_model("gpt_neox", MORE)))
    before = all_logits(model, TOKENS)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        size = file.seek(0, 2)
        file.seek(size // 2)
        file.write(bytes(size // 2))
    assert torch.equal(all_logits(model, TOKENS), before)
