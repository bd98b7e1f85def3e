"""The real worker loop, engine and scheduler around a hash in place of a model. It starts without torch.

python -m tests.support.toy_worker takes a worker's flags. Its --model is hashed_models' "llama", whose
tokenizer has a token for each byte.
"""

import argparse
import os
import socket
import zlib
from collections import Counter
from pathlib import Path

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.kv_cache.spec import BLOCK_SIZE, blocks_for
from gpu_workers.sampling.interface import NO_TOKEN, SamplerOutput
from gpu_workers.worker_loop import ModelInfo, run_worker_loop
from tests.support import step_gate
from tokenline.protocol.messages import RankStatus
from tokenline.runtime.fingerprints import format_1_fingerprint, tokenizer_fingerprint, weights_fingerprint
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import run_stage

MAX_MODEL_LEN = 32768
# No token can be sampled after this one.
BROKEN_TOKEN = 1
# Kills the worker that computes it.
CRASHING_TOKEN = 2
# What it writes unless a bias or a grammar says otherwise. So it never ends a reply by itself.
_LETTERS = list(b"abcdefghijklmnopqrstuvwxyz ")


class HashModel:
    """Each cache slot holds a hash of the sequence so far, so a token depends on all before it."""

    def __init__(self, vocab_size):
        self._vocab_size = vocab_size
        self._slots = {}

    def execute_model(self, batch, sampler_inputs):
        if CRASHING_TOKEN in batch.input_ids:
            os._exit(1)
        for source, target in batch.blocks_to_copy():
            self._slots |= {(target, slot): self._slots.get((source, slot)) for slot in range(BLOCK_SIZE)}
        states = [state for chunk in batch.chunks() for state in self._compute(batch, chunk)]
        return [self._sample(states[batch.logits_indices[params.row]], params) for params in sampler_inputs]

    def _compute(self, batch, chunk):
        def slot(position):
            return batch.block_tables[chunk.block_table_start + position // BLOCK_SIZE], position % BLOCK_SIZE

        state = self._slots[slot(chunk.first_position - 1)] if chunk.first_position else 0
        for offset, token in enumerate(batch.input_ids[chunk.first_row : chunk.first_row + chunk.num_rows]):
            is_broken = state is None or token == BROKEN_TOKEN
            state = None if is_broken else zlib.crc32(token.to_bytes(4), state)
            self._slots[slot(chunk.first_position + offset)] = state
            yield state

    def _sample(self, state, params):
        if state is None:
            return SamplerOutput(NO_TOKEN, 0.0, [])

        def logprob(token):
            return -(zlib.crc32(token.to_bytes(4), state) % 4001) / 512

        biases = Counter()
        for token, bias in params.logit_bias:
            biases[token] += bias
        tokens = {*_LETTERS, *biases}
        if params.grammar_bitmask is not None:
            allowed = int.from_bytes(params.grammar_bitmask, "little")
            tokens = {token for token in range(self._vocab_size) if allowed >> token & 1}
        scores = {token: logprob(token) + biases[token] for token in sorted(tokens) if biases[token] > -1e9}
        ranked = sorted(scores, key=scores.get, reverse=True)
        if params.num_beam_candidates:
            candidates = [(token, scores[token]) for token in ranked[: params.num_beam_candidates]]
            return SamplerOutput(0, 0.0, candidates)
        if not ranked:
            return SamplerOutput(NO_TOKEN, 0.0, [])
        likely = [token for token in ranked if scores[token] > scores[ranked[0]] - 8]
        token = params.forced_token
        if token == NO_TOKEN:
            token = likely[int(params.uniform * len(likely))]
        top_logprobs = [(other, logprob(other)) for other in ranked[: params.num_top_logprobs]]
        rank = 1 + (ranked.index(token) if token in ranked else len(ranked))
        return SamplerOutput(token, logprob(token), top_logprobs, rank)


def main(stage):
    if stage.flags.spare:
        stage.wait_as_spare()
    settings = stage.settings
    files = ModelFiles.of(settings)
    vocab_size = files.config["vocab_size"]
    config = SchedulerConfig(
        num_blocks=blocks_for(settings.kv_cache_tokens or 1 << 20),
        max_model_len=MAX_MODEL_LEN,
        max_num_batched_tokens=settings.max_batch_tokens or 512,
        max_num_seqs=settings.max_batch_size,
        max_prefill_tokens=settings.max_prefill_tokens or 32,
        num_speculative_tokens=settings.speculate,
        max_speculative_batch_tokens=12,
    )
    engine = Engine(config, HashModel(vocab_size).execute_model, Grammars(files, vocab_size).matcher)
    model = ModelInfo(
        backend="toy",
        numerics=f"toy-{settings.backend}",
        deterministic=True,
        ranks=(RankStatus(0, os.getpid(), socket.gethostname(), weight_bytes=0, kv_bytes=0),),
        tokenizer_fingerprint=tokenizer_fingerprint(files),
        weights_fingerprint=weights_fingerprint(files.weights()),
        format_1_fingerprint=format_1_fingerprint(files, "bfloat16"),
    )
    gate = step_gate.StepGate(Path(os.environ[step_gate.VARIABLE]))
    run_worker_loop(stage, step_gate.GatedWorker(engine, gate, lambda: None), model, lambda: None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    run_stage("worker", main, parser)
