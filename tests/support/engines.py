"""Drives an engine with no pipeline around it."""

from array import array
from collections import defaultdict
from dataclasses import replace

import torch

from gpu_workers.backends.cpu.backend import available_paths
from gpu_workers.batch import Batch
from gpu_workers.block_pool import blocks_for
from gpu_workers.engine import Engine
from gpu_workers.loading import load_model
from tokenline.model_files import ModelFiles
from tokenline.request import Job, Sampling
from tokenline.settings import Settings

CPU_BACKENDS = [f"cpu-{path}" for path in available_paths()]


def load(model, **settings):
    settings = Settings(model=str(model), **{"kv_cache_tokens": 4096, "threads": 1, **settings})
    return load_model(ModelFiles(settings.model), settings)


def job(prompt, max_tokens, **sampling):
    return Job((tuple(prompt),), (max_tokens,), Sampling(**sampling))


def drain(engine):
    """The tokens of each (owner, choice)."""
    outputs = defaultdict(list)
    for _ in range(100_000):
        if not engine.owners:
            assert engine.scheduler.pool.used == 0
            return outputs
        result = engine.step()
        assert not result.failures
        for token in result.tokens:
            outputs[token.owner, token.lane].append(token)
        for step in result.beams:
            for token in step.tokens:
                outputs[step.attempt, token.choice].append(token)
    raise AssertionError("the engine does not finish")


def generate(model, jobs, **limits):
    """Each job's tokens, logprobs and alternatives, on an empty cache."""
    engine = Engine(replace(model.limits, **limits), model.run, model.grammars.matcher)
    return run_jobs(engine, jobs), engine.scheduler


def run_jobs(engine, jobs):
    for index, one in enumerate(jobs):
        engine.add(str(index), one)
    outputs = drain(engine)
    return [[(t.token_id, t.logprob, t.top_logprobs) for t in outputs[str(i), 0]] for i in range(len(jobs))]


def all_logits(model, tokens, chunk=48):
    """Of every position, through the paged cache in scattered blocks."""
    table = array("i", [7 * index % 61 for index in range(blocks_for(len(tokens)))])
    parts = []
    for start in range(0, len(tokens), chunk):
        own = array("i", tokens[start : start + chunk])
        model.forward(Batch(own, array("i", [0, len(own), start, 0]), table, array("i", range(len(own)))))
        parts.append(model.executor.logits().clone())
    return torch.cat(parts)
