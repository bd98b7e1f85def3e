"""Drives an engine with no pipeline around it."""

from collections import defaultdict
from dataclasses import replace

import torch

from gpu_workers.backends.cpu.paths import available_paths, numerics_of
from gpu_workers.batch import Batch
from gpu_workers.engine.engine import Engine
from gpu_workers.kv_cache.spec import blocks_for
from gpu_workers.loading import load_model
from tests.support.adapters import BlockingLoader
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

EVERY_CPU_PATH = available_paths()
_FASTEST_BY_NUMERICS = {numerics_of(path): path for path in reversed(EVERY_CPU_PATH)}
# The other paths have the bits of one of these, which tests/release/test_golden_bits.py checks.
CPU_PATHS = [path for path in EVERY_CPU_PATH if path in (*_FASTEST_BY_NUMERICS.values(), "portable")]
CPU_BACKENDS = [f"cpu-{path}" for path in CPU_PATHS]


def load(model, **settings):
    settings = Settings(model=str(model), **{"kv_cache_tokens": 4096, "threads": 1, **settings})
    return load_model(ModelFiles(settings.model), settings)


def job(prompt, max_tokens, adapter=None, **sampling):
    return Job((tuple(prompt),), (max_tokens,), SamplingParams(**sampling), adapter=adapter)


def assert_all_is_free(scheduler):
    assert scheduler.block_pool.num_used_blocks == 0
    if side_cache := scheduler.side_cache:
        side_cache.begin_step()
        assert side_cache.pool.num_used_blocks == 0 and side_cache.num_free == side_cache.num_usable


def run_to_end(engine):
    """The tokens of each (attempt, choice)."""
    tokens = defaultdict(list)
    for _ in range(100_000):
        if not engine.attempts:
            assert_all_is_free(engine.scheduler)
            return tokens
        output = engine.step()
        assert not output.failures
        for token in output.tokens:
            tokens[token.attempt, token.seq_group].append(token)
        for step in output.beam_steps:
            for token in step.tokens:
                tokens[step.attempt, token.choice].append(token)
    raise AssertionError("the engine does not finish")


def generate(runner, jobs, **scheduler_config):
    """Each job's tokens, logprobs and top logprobs, on an empty cache; and the scheduler's stats."""
    config = replace(runner.scheduler_config, **scheduler_config)
    engine = Engine(
        config,
        runner.execute_model,
        runner.grammars.matcher,
        BlockingLoader(runner.adapter_loader),
        runner.async_model,
    )
    return run_jobs(engine, jobs), engine.scheduler.stats


def run_jobs(engine, jobs):
    for index, one in enumerate(jobs):
        engine.add(str(index), one)
    tokens = run_to_end(engine)
    return [
        [(token.token_id, token.logprob, token.top_logprobs) for token in tokens[str(index), 0]]
        for index in range(len(jobs))
    ]


def all_logits(runner, tokens, chunk=48, adapter_handle=0):
    """Of every position, through the paged cache in scattered blocks."""
    block_table = [7 * index % 61 for index in range(blocks_for(len(tokens)))]
    parts = []
    for start in range(0, len(tokens), chunk):
        batch, piece = Batch(), tokens[start : start + chunk]
        batch.add_chunk(piece, start, block_table, num_logits=len(piece))
        if runner.scheduler_config.num_window_blocks:
            batch.window_tables.extend(block // 2 + 31 * (block % 2) for block in block_table)
        if runner.scheduler_config.num_state_slots:
            batch.state_slots.append(3)
        if adapter_handle:
            batch.adapter_handles.append(adapter_handle)
        runner.forward(batch)
        parts.append(runner.executor.logits().clone())
    return torch.cat(parts)
