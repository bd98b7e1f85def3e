"""What routing promises beyond agreeing with Transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gpu_workers.test_families import TOKENS
from tests.support import checkpoints
from tests.support.engines import CPU_BACKENDS, all_logits, load


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        edit(name, tensor)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("backend", ["reference", *CPU_BACKENDS])
@pytest.mark.parametrize(("variant", "top_k"), [("qwen3_moe", 3), ("glm4_moe", 3)])
def test_ties_go_to_the_lower_ids_and_other_experts_do_not_count(backend, variant, top_k, tmp_path):
    checkpoints.variant(tmp_path, variant)
    edit_weights(tmp_path, lambda name, tensor: ".mlp.gate." in name and tensor.zero_())
    tied = all_logits(load(tmp_path, backend=backend), TOKENS)

    def spoil_experts_from(first):
        def spoil(name, tensor):
            if ".experts." in name and int(name.split(".")[5]) >= first:
                tensor.fill_(torch.nan)

        edit_weights(tmp_path, spoil)
        return all_logits(load(tmp_path, backend=backend), TOKENS)

    assert torch.equal(spoil_experts_from(top_k), tied)
    assert spoil_experts_from(top_k - 1).isnan().all()


def test_a_step_multiplies_by_each_expert_that_it_uses_once(tmp_path):
    def items_for(num_experts, tokens):
        family, sizes = checkpoints.VARIANTS["qwen3_moe"]
        model = checkpoints.random_model(family, sizes | {"num_experts": num_experts})
        runner = load(checkpoints.save(tmp_path / str(num_experts), model))
        all_logits(runner, tokens)
        return runner.executor.count_progress()

    # An item is one panel of one weight. An expert has 3 for its gate and up columns and 2 for down.
    assert items_for(60, [5]) == items_for(3, [5])
    assert items_for(5, TOKENS[:40]) - items_for(3, TOKENS[:40]) == 2 * 2 * (3 + 2)


def test_a_router_that_was_stored_in_float32_keeps_its_precision(tmp_path):
    checkpoints.variant(tmp_path, "mixtral")
    # In bf16 every expert would have the same row.
    edit_weights(tmp_path, lambda name, tensor: ".gate." in name and tensor.div_(256).add_(1))
    expected = all_logits(load(tmp_path, backend="reference"), TOKENS)
    assert (all_logits(load(tmp_path, backend="cpu-portable"), TOKENS) - expected).abs().amax(
        1
    ).median() < 0.06
