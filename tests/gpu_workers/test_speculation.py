import random
from array import array

import pytest

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.ngram_proposer import propose
from gpu_workers.engine.scheduler import SchedulerConfig
from tests.support import checkpoints, toy_model
from tests.support.engines import generate, job, load, run_to_end


def slow_proposal(tokens, most):
    for length in (24, 12, 6, 3):
        for after in reversed(range(length, len(tokens))):
            if tokens[after - length : after] == tokens[-length:]:
                return (tokens[after:] * 24)[: min(most, length)]
    return []


def test_a_draft_follows_the_last_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(500):
        # These ids also match each other at offsets that are no whole token.
        stem = rng.choices([0, 1, 256, 65536], k=rng.randint(1, 30))
        tokens = [token if rng.random() < 0.95 else 7 for token in (stem * 9)[: rng.randint(1, 90)]]
        most = rng.randint(0, 30)
        assert propose(array("i", tokens), most, 0) == slow_proposal(tokens, most)


@pytest.mark.parametrize("seed", range(80))
def test_speculation_changes_no_token_in_any_schedule(seed, monkeypatch):
    true_token = toy_model.next_token

    def mostly_repeating(context, chance):
        token, logprob = true_token(context, chance)
        return context[-4] if len(context) > 4 and logprob < -1 else token, logprob

    monkeypatch.setattr(toy_model, "next_token", mostly_repeating)
    rng = random.Random(seed)
    modes = [{}, {"temperature": 0}, {"echo": True}, {"stop_token_ids": (0,)}, {"n": 2}]
    stem = rng.choices(range(1, 9), k=4) * 10
    jobs = [job(stem[: rng.randint(9, 40)], rng.randint(30, 60), seed=3, **mode) for mode in modes * 2]
    room = rng.randint(8, 40), 1000, rng.randint(8, 60), rng.randint(1, 4)

    def run(num_drafts):
        engine = Engine(
            SchedulerConfig(*room, num_speculative_tokens=num_drafts, max_speculative_batch_tokens=24),
            toy_model.ToyRunner(),
            None,
        )
        outputs = []
        for _ in range(2):
            for index, one in enumerate(jobs):
                engine.add(str(index), one)
            outputs.append(run_to_end(engine))
            # These are read from the blocks that draft tokens went into.
            for index, one in enumerate(jobs[:2]):
                reply = [token.token_id for token in outputs[-1][str(index), 0]]
                engine.add(f"again {index}", job([*one.prompts[0], *reply], 3))
            outputs.append(run_to_end(engine))
        return outputs, engine.scheduler.stats

    outputs, stats = run(rng.randint(1, 16))
    assert outputs == run(0)[0] and 0 < stats.accepted_draft_tokens < stats.draft_tokens


@pytest.mark.slow
def test_a_real_model_copies_in_few_steps_with_the_same_bits():
    model = load(checkpoints.SMOL, threads=2)
    line = random.Random(0).choices(range(1000, 9000), k=12)
    styles = [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 0, "frequency_penalty": 0.6, "repetition_penalty": 1.05},
        {"temperature": 0, "banned_sequences": (tuple(line[5:8]),)},
        {"temperature": 0, "stop_token_ids": (line[7],), "min_tokens": 12},
    ]
    for index, style in enumerate(styles):
        one = [job(line * 4, 30, top_logprobs=2, **style)]
        speculated, stats = generate(model, one)
        assert speculated == generate(model, one, num_speculative_tokens=0)[0]
        assert stats.accepted_draft_tokens >= (25 if index == 0 else 5)


def test_a_busy_worker_drafts_nothing_and_rejected_drafts_die_down():
    def drafted(jobs):
        engine = Engine(
            SchedulerConfig(999, 1000, 512, 64, num_speculative_tokens=8, max_speculative_batch_tokens=8),
            toy_model.ToyRunner(),
            None,
        )
        for index in range(jobs):
            engine.add(str(index), job([1, 2, 3] * 9, 200, seed=index))
        run_to_end(engine)
        return engine.scheduler.stats.draft_tokens

    assert drafted(8) == 0 and 0 < drafted(1) <= 12
