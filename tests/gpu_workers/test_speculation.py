import random
from array import array

import pytest

from gpu_workers.engine import Engine
from gpu_workers.scheduler import SchedulerLimits
from gpu_workers.speculation import guess
from tests.support import checkpoints, toy_model
from tests.support.engines import drain, generate, job, load


def slow_guess(tokens, most):
    for length in (24, 12, 6, 3):
        for after in reversed(range(length, len(tokens))):
            if tokens[after - length : after] == tokens[-length:]:
                return (tokens[after:] * 24)[: min(most, length)]
    return []


def test_a_guess_follows_the_last_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(500):
        # These ids also match each other at offsets that are no whole token.
        stem = rng.choices([0, 1, 256, 65536], k=rng.randint(1, 30))
        tokens = [token if rng.random() < 0.95 else 7 for token in (stem * 9)[: rng.randint(1, 90)]]
        most = rng.randint(0, 30)
        assert guess(array("i", tokens), most, 0) == slow_guess(tokens, most)


@pytest.mark.parametrize("seed", range(80))
def test_guessing_changes_no_token_in_any_schedule(seed, monkeypatch):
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

    def run(guesses):
        engine = Engine(SchedulerLimits(*room, guesses=guesses, spare_rows=24), toy_model.ToyRunner(), None)
        outputs = []
        for _ in range(2):
            for index, one in enumerate(jobs):
                engine.add(str(index), one)
            outputs.append(drain(engine))
            # These are read from the blocks that guesses went into.
            for index, one in enumerate(jobs[:2]):
                reply = [token.token_id for token in outputs[-1][str(index), 0]]
                engine.add(f"again {index}", job([*one.prompts[0], *reply], 3))
            outputs.append(drain(engine))
        return outputs, engine.scheduler

    outputs, scheduler = run(rng.randint(1, 16))
    assert outputs == run(0)[0] and 0 < scheduler.right_guesses < scheduler.guessed_tokens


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
        guessed, scheduler = generate(model, one)
        assert guessed == generate(model, one, guesses=0)[0]
        assert scheduler.right_guesses >= (25 if index == 0 else 5)


def test_a_busy_worker_guesses_nothing_and_wrong_guesses_die_down():
    def guessed(jobs):
        engine = Engine(
            SchedulerLimits(999, 1000, 512, 64, guesses=8, spare_rows=8), toy_model.ToyRunner(), None
        )
        for index in range(jobs):
            engine.add(str(index), job([1, 2, 3] * 9, 200, seed=index))
        drain(engine)
        return engine.scheduler.guessed_tokens

    assert guessed(8) == 0 and 0 < guessed(1) <= 12
