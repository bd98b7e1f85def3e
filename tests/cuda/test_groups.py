"""Groups in Triton's interpreter, with gloo in NCCL's place."""

import pytest
import torch
from torch import distributed

from gpu_workers.backends.cuda.backend import CudaBackend
from gpu_workers.backends.interface import CPU, BatchLimits
from gpu_workers.batch import Batch
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.models.decoder_loader import DecoderLoader
from gpu_workers.models.registry import describe
from gpu_workers.weights.checkpoint import Checkpoint
from tests.cuda.marks import some_of
from tests.gpu_workers.test_tensor_parallel import run_group  # noqa: F401
from tests.support import checkpoints
from tests.support.adapters import hashed_adapter
from tests.support.engines import generate, job, load

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("name", some_of(checkpoints.SMALLEST, "mistral"))
def test_a_group_gives_the_same_bits(name, run_group, tmp_path, unchecked):  # noqa: F811
    """One rank has no KV head, and only rank 0 knows the pending tokens."""
    checkpoints.save(tmp_path, checkpoints.random_model(*checkpoints.SMALLEST[name]))
    runner = load(tmp_path, device="cuda")
    jobs = [
        job(range(3, 22), 5, seed=1, top_logprobs=3),
        job([310], 2, hashed_adapter(runner, tmp_path / "lora"), temperature=0),
        job(range(200, 203), 2, beam_width=3),
        job(range(100, 104), 1, echo=True),
    ]
    assert run_group(tmp_path, 2, shared=False, jobs=jobs, device="cuda")[0] == generate(runner, jobs)[0]


def test_what_only_feeds_a_matmul_is_gathered_in_its_type(tmp_path, monkeypatch):
    family, sizes = checkpoints.SMALLEST["qwen3_5_moe"]
    sizes = sizes | {"hidden_size": 128, "num_key_value_heads": 2, "vocab_size": 384}
    model = checkpoints.random_model(
        family, sizes | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 512}
    )
    backend, sent = CudaBackend(CPU, torch.bfloat16), []
    checkpoint = Checkpoint([checkpoints.save(tmp_path, model) / "model.safetensors"])
    decoder = DecoderLoader(describe(model.config.to_dict()), checkpoint, backend, 0, 2).load()

    def all_gather(output, own, group):
        sent.append((own.shape[1], own.dtype))
        output.copy_(own.repeat(2, 1))

    monkeypatch.setattr(distributed, "all_gather_into_tensor", all_gather)
    limits, batch = BatchLimits(1, 1, 384, 16, 1, num_state_slots=1), Batch()
    batch.add_chunk([5], 0, [0], 1)
    batch.state_slots.append(0)
    backend.make_executor(decoder.forward, decoder.kv_cache_spec, limits, TensorParallelGroup(0, 2)).forward(
        batch
    )
    half, full = torch.bfloat16, torch.float32
    residual = 64, full
    after_mixer = [residual, (256, half), (128, half), residual]
    assert sent == [(128, full), (37, half), *after_mixer, (16, half), *after_mixer, (192, full)]
