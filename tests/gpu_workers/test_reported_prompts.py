"""What the engine reports of a prompt: how much of it was cached, and its scores."""

import pytest

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from tests.support.toy_model import ToyRunner
from tokenline.protocol.request import Job, SamplingParams

PROMPT = tuple(range(1, 71))


def make_engine(num_blocks=100, max_num_batched_tokens=24):
    config = SchedulerConfig(
        num_blocks=num_blocks,
        max_model_len=999,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=8,
    )
    return Engine(config, ToyRunner(), None)


def run(engine, prompts, max_tokens=2, unfinished=None, **sampling):
    """The cached tokens, and the tokens in the log's order."""
    engine.add("a", Job(prompts, (max_tokens,) * len(prompts), SamplingParams(**sampling)), unfinished)
    num_cached, tokens = 0, []
    while engine.attempts:
        output = engine.step()
        num_cached = output.cached_tokens.get("a", num_cached)
        tokens += output.tokens
    return num_cached, sorted(tokens)


@pytest.mark.parametrize("max_num_batched_tokens", [24, 512])
@pytest.mark.parametrize("mode", [{}, {"n": 4}, {"best_of": 3}, {"beam_width": 3}], ids=str)
def test_cached_tokens_are_counted_once_for_each_prompt(mode, max_num_batched_tokens):
    engine = make_engine(max_num_batched_tokens=max_num_batched_tokens)
    assert run(engine, (PROMPT,), **mode)[0] == 0
    assert run(engine, (PROMPT,), **mode)[0] == 64
    assert run(engine, (PROMPT, (*PROMPT[:40], 7), (7, 7)), **mode)[0] == 64 + 32


def test_a_scored_prompt_has_no_cached_tokens_though_its_other_choices_find_some():
    engine = make_engine()
    run(engine, (PROMPT,))
    assert run(engine, (PROMPT,), n=2, prompt_logprobs=0)[0] == 0


def test_a_preempted_sequence_does_not_count_its_own_blocks():
    engine = make_engine(num_blocks=14)
    assert run(engine, (PROMPT,), max_tokens=90, n=3)[0] == 0
    assert engine.scheduler.stats.preemptions


def test_a_prompt_is_scored_once_and_recovery_goes_on_from_any_token():
    options = {"n": 2, "prompt_logprobs": 1, "max_tokens": 3}
    _, tokens = run(make_engine(), (PROMPT,), **options)
    first, second = ([token for token in tokens if token.seq_group == group] for group in (0, 1))
    assert (len(first), len(second)) == (73, 3)
    for cut in (1, 33, 70, 71):
        unfinished = {0: [token.token_id for token in first[:cut]], 1: [second[0].token_id]}
        assert run(make_engine(), (PROMPT,), unfinished=unfinished, **options)[1] == first[cut:] + second[1:]
