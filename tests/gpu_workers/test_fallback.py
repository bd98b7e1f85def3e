import json

import pytest
import torch

from gpu_workers.backends.fallback.executors import BatchedExecutor, SerialExecutor
from tests.support import checkpoints
from tests.support.engines import all_logits, generate, job, load
from tokenline.errors import StartupError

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


@pytest.mark.parametrize(
    ("family", "sizes", "kind"),
    [
        ("gpt_neox", MORE, BatchedExecutor),
        ("starcoder2", MORE | {"num_key_value_heads": 2, "sliding_window": 19}, BatchedExecutor),
        ("gemma2", MORE | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 19}, BatchedExecutor),
        (
            "olmoe",
            MORE | {"num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2},
            BatchedExecutor,
        ),
        ("llama", MORE | {"rope_parameters": DYNAMIC_ROPE}, BatchedExecutor),
        ("bloom", SIZES, SerialExecutor),
        ("falcon", SIZES, SerialExecutor),
    ],
)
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


def test_what_the_fallback_cannot_do_is_refused(tmp_path):
    checkpoints.save(
        tmp_path,
        checkpoints.random_model("mamba", {"vocab_size": 311, "hidden_size": 16, "num_hidden_layers": 1}),
    )
    with pytest.raises(StartupError, match="not just attention"):
        load(tmp_path)
    with pytest.raises(StartupError, match="--tensor-parallel must be 1"):
        load(tmp_path, tensor_parallel=2)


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
