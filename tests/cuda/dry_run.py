"""What the back end does for an absent GPU, as JSON: python -m tests.cuda.dry_run CAPABILITY SHAPE JOB ..."""

import json
import random
import sys
from array import array
from collections import Counter

import torch

from gpu_workers.backends.cuda import self_check
from gpu_workers.batch import Batch
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.sampling.interface import SamplerInput
from tests.cuda.absent_gpu import AbsentGpu
from tests.cuda.real_shapes import SHAPES


def batch_of(chunks, has_adapter=False, is_pending=False):
    """Each chunk is its first position, its rows and its rows of logits."""
    batch = Batch()
    for index, (first_position, num_rows, num_logits) in enumerate(chunks):
        table = range(blocks_for(first_position + num_rows))
        batch.add_chunk([-1 if is_pending else 5] * num_rows, first_position, table, num_logits)
        batch.window_tables.extend(table)
        batch.state_slots.append(index)
        batch.adapter_handles.extend([1] * has_adapter)
    return batch


def run_step(executor, batch):
    """With every option of the sampler."""
    costly = {"top_k": 40, "top_p": 0.9, "typical_p": 0.9, "num_top_logprobs": 5, "logit_bias": ((1, 1.0),)}
    costly |= {"history": array("i", range(99)), "grammar_bitmask": bytes(99), "temperature": 1.0}
    executor.forward(batch)
    executor.sample([SamplerInput(row, **costly) for row in range(len(batch.logits_indices))])


def load(gpu, shape, **changes):
    executor = gpu.load(shape, **changes)
    executor.adapters[1] = torch.ones(1)
    return executor


def compile_all(gpu, shape):
    """What ptxas says of each kernel that start-up compiles."""
    load(gpu, shape)
    return _compiled(gpu, gpu.launches)


def compile_self_check(gpu, shape):
    return _compiled(gpu, _self_check_launches(gpu, shape))


def _compiled(gpu, launches):
    return [gpu.compile(variant) for variant in {launch.variant: None for launch in launches} if variant]


def _self_check_launches(gpu, shape):
    executor, model = gpu.load_small_model(shape)
    executor.adapters[1] = torch.ones(1)
    return gpu.launches_of(
        lambda: [self_check.logits_in_chunks(executor, model, last) for last in ((), self_check.LAST_CHUNKS)]
    )


def unchecked_tilings(gpu, shape):
    """Those of the real model's matmuls that the self-check's do not take."""

    def tilings(launches):
        sizes = "tile_rows", "tile_columns", "tile_inputs"
        matmuls = (one for one in launches if one.name.endswith("_matmul"))
        return {(one.name, *(one.arguments[size] for size in sizes)) for one in matmuls}

    gpu.launches = []
    load(gpu, shape)
    return sorted(tilings(gpu.launches) - tilings(_self_check_launches(gpu, shape)))


def fusing_kernels(gpu, shape):
    """Those in which the compiler is free to fuse a multiply and an add."""
    gpu.launches = []
    load(gpu, shape)
    return sorted(
        {one.name for one in gpu.launches if one.variant and one.arguments.get("enable_fp_fusion", True)}
    )


def late_kernels(gpu, shape):
    """Those that steps of many sizes launch, and that start-up has not compiled."""
    executor, rng = load(gpu, shape), random.Random(0)
    known, late = {launch.variant for launch in gpu.launches}, set()
    for num_rows in [1025, 4096, *rng.sample(range(1025, 4096), 8)]:
        num_logits, has_adapter = rng.choice([0, 1, 16, 65, 300]), rng.random() < 0.5
        batch = batch_of([(rng.randrange(9), num_rows, num_logits)], has_adapter, is_pending=True)
        batch.copy_sources, batch.copy_targets = array("i", [1] * 16), array("i", [2] * 16)
        batch.state_copies = batch.window_copies = array("i", [1, 2])
        launches = gpu.launches_of(lambda: run_step(executor, batch))  # noqa: B023
        late |= {launch.name for launch in launches if launch.variant not in known}
    return sorted(late)


def step_costs(gpu, shape):
    """By kind of step, how often the host launches each thing or waits."""
    executor = load(gpu, shape)
    batches = {
        "one row": batch_of([(100, 1, 1)]),
        "decode": batch_of([(100, 1, 1)] * 256, is_pending=True),
        "mixed": batch_of([(100, 1, 1)] * 255 + [(0, 769, 1)], has_adapter=True, is_pending=True),
        "prefill": batch_of([(0, 1000, 1)] * 4),
    }
    work = {name: lambda batch=batch: run_step(executor, batch) for name, batch in batches.items()}
    work |= {"graph": executor.graphs[256, False].run, "graph with adapters": executor.graphs[256, True].run}
    return {name: Counter(launch.name for launch in gpu.launches_of(one)) for name, one in work.items()}


def busy_programs(gpu, shape):
    """In attention to 32,000 tokens, for one row and for a short turn; and in one row's narrowest matmul."""
    executor, counts = load(gpu, shape), {}
    executor._inputs._buffer = torch.zeros(executor._inputs._buffer.shape, dtype=torch.int32)
    (plan,) = executor._inputs._lay_out(executor._inputs._buffer.__getitem__).attention.values()
    for name, num_rows in ("short turn", 192), ("decode", 1):
        executor.forward(batch_of([(32_000 - num_rows, num_rows, 1)]))
        launches = gpu.launches_of(executor.graphs[num_rows, False].run)
        programs_per_item, items_at_once = next(one.grid for one in launches if one.name == "attend_segments")
        counts[name] = programs_per_item * min(items_at_once, int(plan.num_items))
    return counts | {"matmul": min(one.grid[0] for one in launches if one.name == "fused_matmul")}


def graph_differences(gpu, shape):
    """Launches whose grid or numbers change with the batch. A graph would replay them as they were."""
    executor, traces = load(gpu, shape), []
    for chunks in [], [(900, 1, 1)] * 50, [(0, 40, 0), (77, 9, 9)]:
        executor._inputs.fill(batch_of(chunks), [64] * len(chunks))
        launches = gpu.launches_of(executor.graphs[64, True].run)
        traces.append([(one.name, one.grid, _without_tensors(one.arguments)) for one in launches])
    return [first[0] for first, *others in zip(*traces, strict=True) if any(one != first for one in others)]


def _without_tensors(value):
    if isinstance(value, dict | tuple):
        return [*map(_without_tensors, value.values() if isinstance(value, dict) else value)]
    return (value.shape, value.storage_offset()) if torch.is_tensor(value) else value


if __name__ == "__main__":
    capability, name, *jobs = sys.argv[1:]
    gpu = AbsentGpu(int(capability))
    print(json.dumps({job: globals()[job](gpu, SHAPES[name]) for job in jobs}))
