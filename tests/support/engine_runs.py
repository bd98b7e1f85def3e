"""Drives a worker with the toy model, and checks after every step what must always hold."""

import sys
from collections import Counter, defaultdict
from itertools import count

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.sampling.interface import SamplerOutput
from gpu_workers.worker import Worker
from tests.support.toy_model import ToyRunner
from tokenline.protocol.messages import Assignment, StepOutput
from tokenline.protocol.request import Job, SamplingParams
from tokenline.protocol.token_ids import pack_token_ids


def null_model(batch, sampler_inputs):
    """For runs too large for the toy model. It always writes token 1."""
    candidates = [(token, -token / 8) for token in range(1, 300)]
    return [SamplerOutput(1, 0.0, candidates[: params.num_beam_candidates]) for params in sampler_inputs]


def lines_run(work):
    lines = count()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return next(lines)


class Run:
    def __init__(self, model=None, compile_grammar=None, adapter_loader=None, overlap=False, **limits):
        defaults = {"num_blocks": 10**5, "max_model_len": 10**6, "max_num_batched_tokens": 512}
        self.config = SchedulerConfig(**{**defaults, "max_num_seqs": 256, **limits})
        self._model = model or ToyRunner(self.config.sliding_window)
        self.engine = Engine(
            self.config, self._execute_model, compile_grammar, adapter_loader, self if overlap else None
        )
        self.worker = Worker(self.engine)
        self.stats = self.engine.scheduler.stats
        self.num_steps = 0
        self.num_rows = 0
        # By attempt and choice.
        self.tokens = defaultdict(list)
        self.first_token_step = {}
        self.failures = {}
        self._serials = count()

    def prompt(self, length):
        """One that shares no block with another."""
        serial = next(self._serials)
        return ((100 + serial % 150, 100 + serial // 150 % 150) + (7,) * length)[:length]

    def submit(self, name, prompts, max_tokens, *, tenant="", priority=0, background=False, **options):
        """`prompts` are lengths or token ids. `options` are `grammar`, `adapter`, `logged` and sampling's."""
        grammar, logged = options.pop("grammar", None), options.pop("logged", {})
        adapter = options.pop("adapter", None)
        prompts = tuple(self.prompt(one) if isinstance(one, int) else tuple(one) for one in prompts)
        job = Job(
            prompts,
            (max_tokens,) * len(prompts),
            SamplingParams(**options),
            grammar,
            tenant=tenant,
            adapter=adapter,
        )
        unfinished = {index: pack_token_ids(logged.get(index, ())) for index in job.fresh_seq_groups()}
        self.worker.receive(Assignment(name, name, job, priority, unfinished, 2, "", "", background))
        return job

    def step(self, num_steps=1):
        """Returns how many tokens each attempt got."""
        counts = Counter()
        for _ in range(num_steps):
            self.num_steps += 1
            self.worker.step()
            for _, message in self.worker.outbox:
                if isinstance(message, StepOutput):
                    counts.update(self._record(message))
                else:
                    self.failures[message.attempt] = message.error
            self.worker.outbox.clear()
        for name in counts:
            self.first_token_step.setdefault(name, self.num_steps)
        return counts

    def steps_until_first_token(self, name, limit=10_000):
        for steps in range(1, limit + 1):
            if self.step()[name]:
                return steps
        raise AssertionError(f"{name} got no token in {limit} steps")

    def finish(self, limit=100_000):
        for _ in range(limit):
            if not self.worker.has_work:
                assert self.engine.scheduler.block_pool.num_used_blocks == 0 and not self.worker.progress
                return
            self.step()
        raise AssertionError("the engine does not finish")

    def _record(self, output):
        for name, seq_group, token in zip(output.attempts, output.seq_groups, output.token_ids, strict=True):
            self.tokens[name, seq_group].append(token)
            yield name
        for beam_step in output.beams:
            for token in beam_step.tokens:
                self.tokens[beam_step.attempt, token.choice].append(token.token_id)
            yield from [beam_step.attempt] * len(beam_step.beams)

    def forward(self, batch):
        self._check_batch(batch)
        self._model.forward(batch)

    def launch_sampling(self, sampler_inputs):
        self.last_sampler_inputs = sampler_inputs
        return self._model.launch_sampling(sampler_inputs)

    def _execute_model(self, batch, sampler_inputs):
        self._check_batch(batch)
        self.last_sampler_inputs = sampler_inputs
        return self._model(batch, sampler_inputs)

    def _check_batch(self, batch):
        assert len(batch.input_ids) <= self.config.max_num_batched_tokens
        assert len(batch.first_positions) <= self.config.max_num_seqs
        assert len(batch.logits_indices) <= self.config.max_num_logits
        self.num_rows += len(batch.input_ids)
        self.last_batch = batch
