"""Who gets slots, blocks and prefill tokens: between tenants, and between one tenant's requests."""

import random
from collections import Counter
from itertools import count

import pytest

from tests.support.engine_runs import Run, lines_run, null_model
from tokenline.protocol.messages import Abort, Throttle, Welcome

MODES = [{}, {}, {"n": 2}, {"n": 9}, {"echo": True}, {"beam_width": 3, "n": 2}, {"stop_token_ids": (0,)}]


def check_accounts(run):
    scheduler = run.engine.scheduler
    held = {name: set() for name in scheduler.tenants.by_name}
    for attempt in run.engine.attempts.values():
        for sequence in attempt.running:
            held[attempt.job.tenant].update(sequence.block_table)
    assert {name: len(blocks) for name, blocks in held.items()} == {
        name: tenant.num_kv_blocks for name, tenant in scheduler.tenants.by_name.items()
    }
    assert sum(map(len, held.values())) == scheduler.block_pool.num_used_blocks
    for tenant in scheduler.tenants.by_name.values():
        running = [sequence for attempt in tenant.running for sequence in attempt.running]
        assert tenant.num_side_blocks == sum(sequence.num_side_blocks for sequence in running)
    if side_cache := scheduler.side_cache:
        assert side_cache.pool.num_free_blocks >= side_cache.num_free >= 0


def random_request(rng, stems):
    prompts = [
        rng.choice(stems)[: rng.randint(1, 70)] + [rng.randrange(50)] * rng.randint(0, 9)
        for _ in range(rng.choice([1, 1, 3]))
    ]
    options = {"tenant": rng.choice("abc"), "priority": rng.randrange(3), "background": rng.random() < 0.3}
    return prompts, rng.randint(1, 30), options | {"seed": rng.randrange(3)} | rng.choice(MODES)


def play(seed, overlap=False, **side_cache):
    rng = random.Random(seed)
    budget = rng.choice([1, 2, 5, 16, 33, 70, 200])
    run = Run(
        num_blocks=rng.choice([7, 8, 12, 24, 200]),
        max_num_batched_tokens=budget,
        max_num_seqs=rng.randint(1, min(rng.choice([4, 40]), budget)),
        max_prefill_tokens=rng.choice([1, 8, 999]),
        max_context_tokens_per_request=rng.choice([50, 9999]),
        num_speculative_tokens=rng.choice([0, 4]),
        max_speculative_batch_tokens=12,
        overlap=overlap,
        **side_cache,
    )
    stems = [rng.choices(range(50), k=70) for _ in range(2)]
    requests, aborted, throttled = {}, set(), set()
    while len(requests) < 10 or run.worker.has_work:
        assert run.num_steps < 50_000, "something never ends"
        if len(requests) < 10 and rng.random() < 0.3:
            name = str(len(requests))
            prompts, max_tokens, options = requests[name] = random_request(rng, stems)
            run.submit(name, prompts, max_tokens, **options)
        if run.worker.has_work and rng.random() < 0.05:
            name, on = rng.choice(list(run.worker.detokenizers)), rng.random() < 0.7
            run.worker.receive(Throttle(name, on))
            throttled = throttled | {name} if on else throttled - {name}
        if rng.random() < 0.05:
            run.worker.receive(Welcome(1))
            throttled = set()
        if run.worker.has_work and rng.random() < 0.005:
            aborted.add(name := rng.choice(list(run.worker.detokenizers)))
            run.worker.receive(Abort(name, rng.choice([None, 0, 1, 5])))
        had_work, rows_before = run.worker.has_work, run.num_rows
        with_tokens = run.step().keys()
        # With overlap, a call can end a step that began before a throttle did, and launch no other.
        if not overlap:
            assert not throttled & with_tokens
            assert run.num_rows > rows_before or throttled or not had_work, "a step was wasted"
        assert throttled or not had_work or not run.worker.has_work or not run.worker.is_blocked
        check_accounts(run)
    run.finish()
    assert not run.failures
    for name, (prompts, max_tokens, options) in requests.items():
        alone = Run()
        alone.submit(name, prompts, max_tokens, **options)
        alone.finish()
        for choice, expected in alone.tokens.items():
            got = run.tokens[choice]
            assert got == (expected[: len(got)] if name in aborted else expected)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_tenants_priorities_and_throttles_ends_with_the_solo_tokens(seed):
    play(seed)


@pytest.mark.slow
def test_many_more_mixes():
    for seed in range(40, 300):
        play(seed)


class Key:
    """Keeps a number of like requests open."""

    def __init__(self, run, tenant, clients, prompts, max_tokens, **options):
        self._run, self._clients, self._serials = run, clients, count()
        self._submit = lambda name: run.submit(name, prompts, max_tokens, tenant=tenant, **options)
        self._tenant = tenant
        self._open = []

    def refill(self):
        self._open = [name for name in self._open if name in self._run.worker.detokenizers]
        while len(self._open) < self._clients:
            self._open.append(f"{self._tenant} {id(self)} {next(self._serials)}")
            self._submit(self._open[-1])


def tokens_by_tenant(run, keys, num_steps):
    tokens = Counter()
    for _ in range(num_steps):
        for key in keys:
            key.refill()
        for name, number in run.step().items():
            tokens[name.split()[0]] += number
    return tokens


def share_of(tenant, tokens):
    return tokens[tenant] / tokens.total()


@pytest.mark.parametrize("num_blocks", [10**4, 100], ids=["slots", "blocks"])
@pytest.mark.parametrize("priority", [0, -1000])
def test_two_busy_keys_each_get_half(num_blocks, priority):
    run = Run(null_model, num_blocks=num_blocks, max_num_seqs=64)
    many = Key(run, "many", 2, [5], 60, n=128, priority=priority)
    tokens_by_tenant(run, [many], 20)
    tokens = tokens_by_tenant(run, [many, Key(run, "single", 100, [5], 60)], 400)
    assert 0.42 < share_of("single", tokens) < 0.58
    assert run.num_rows < 1.5 * sum(map(len, run.tokens.values())), "too much was computed twice"


def test_a_key_that_asks_for_little_gets_all_of_it_and_the_rest_is_used():
    run = Run(null_model, max_num_seqs=32)
    keys = [Key(run, "a", 99, [5], 999), Key(run, "b", 1, [5], 999, n=99), Key(run, "small", 2, [5], 999)]
    tokens_by_tenant(run, keys[:1], 3)
    tokens_by_tenant(run, keys, 3)
    assert tokens_by_tenant(run, keys, 10) == {"a": 150, "b": 150, "small": 20}


def test_more_keys_than_slots_take_turns():
    run = Run(null_model, max_num_seqs=2)
    tokens = tokens_by_tenant(run, [Key(run, name, 3, [5], 999) for name in "abcde"], 100)
    assert all(36 <= tokens[name] <= 44 for name in "abcde")


@pytest.mark.parametrize("budget", [1, 7, 64])
def test_keys_share_prefill_tokens(budget):
    run = Run(null_model, max_num_batched_tokens=budget, max_num_seqs=budget)
    keys = [Key(run, "long", 2, [20 * budget], 1, priority=-1000), Key(run, "short", 30, [budget], 1)]
    tokens = tokens_by_tenant(run, keys, 405)
    assert tokens["long"] == 10 and 190 <= tokens["short"] <= 210


def test_streams_that_fill_a_step_leave_half_of_it_for_another_keys_prompt():
    run = Run(null_model, max_num_batched_tokens=32, max_num_seqs=32)
    tokens_by_tenant(run, [Key(run, "streams", 32, [1], 999)], 3)
    run.submit("prompt", [1600], 1, tenant="other")
    assert run.steps_until_first_token("prompt") == 100


@pytest.mark.parametrize("num_blocks", [10**4, 100], ids=["slots", "blocks"])
def test_background_work_gives_way_to_other_keys_and_shares_what_is_left(num_blocks):
    run = Run(null_model, num_blocks=num_blocks, max_num_seqs=32)
    keys = [
        Key(run, "a", 1, [5], 60, n=128, background=True, priority=-1000),
        Key(run, "b", 60, [5], 60, background=True, priority=10),
    ]
    assert 0.42 < share_of("a", tokens_by_tenant(run, keys, 300)) < 0.58
    keys.append(Key(run, "interactive", 60, [5], 60, priority=1000))
    tokens_by_tenant(run, keys, 40)
    assert share_of("interactive", tokens_by_tenant(run, keys, 200)) > 0.97


def test_background_prefill_waits_for_another_keys():
    run = Run(null_model, max_num_batched_tokens=64)
    run.submit("background", [640], 1, tenant="a", background=True, priority=-5)
    run.submit("interactive", [640], 1, tenant="b")
    assert run.steps_until_first_token("interactive") == run.steps_until_first_token("background") == 10


@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize(
    ("limits", "big", "n"),
    [
        ({}, [[5, 5]], 128),
        ({}, [[5] * 8], 128),
        ({}, [[5]] * 12, 32),
        ({"max_num_batched_tokens": 256}, [[5, 5]], 128),
        ({"num_blocks": 300}, [[5, 5]], 128),
        ({"num_blocks": 85}, [[300] * 50], 1),
    ],
    ids=["slots", "and a queue", "several", "tokens", "blocks", "blocks of long prompts"],
)
def test_large_requests_do_not_lock_out_a_newcomer(limits, big, n, tenant):
    run = Run(null_model, **limits)
    for index, prompts in enumerate(big):
        run.submit(f"big {index}", prompts, 900, n=n)
    run.step(20)
    run.submit("newcomer", [100], 40, tenant=tenant)
    assert run.steps_until_first_token("newcomer") <= 2
    assert run.step(39)["newcomer"] == 39


def test_every_sequence_of_a_request_that_gives_up_slots_goes_on():
    run = Run(null_model, max_num_seqs=8)
    run.submit("big", [5], 999, n=8)
    run.step()
    run.submit("newcomer", [5], 999)
    run.step(80)
    assert [len(run.tokens["big", choice]) for choice in range(8)] == [71] * 8
    assert run.stats.preemptions == 0
    assert (run.engine.scheduler.num_running, run.engine.scheduler.num_waiting) == (8, 1)


def test_a_list_of_prompts_takes_turns_at_prefill_with_a_newcomer():
    run = Run(null_model, max_num_batched_tokens=64)
    run.submit("list", [640] * 100, 1)
    run.step()
    run.submit("newcomer", [640], 1)
    assert run.steps_until_first_token("newcomer") <= 30


def test_a_list_of_prompts_to_score_fills_its_steps_and_lets_a_newcomer_in():
    run = Run(null_model)
    run.submit("list", [200] * 1024, 0, echo=True)
    assert run.step(10)["list"] > 3500 and run.engine.scheduler.num_running <= 4
    run.submit("newcomer", [200], 1)
    assert run.steps_until_first_token("newcomer") <= 3


@pytest.mark.parametrize("seed", range(10))
def test_prompt_logprobs_stay_within_the_rows_of_a_step(seed):
    rng = random.Random(seed)
    run = Run(null_model, max_num_batched_tokens=rng.choice([200, 999]), max_num_seqs=rng.choice([2, 9, 60]))
    for index in range(30):
        lengths = [rng.choice([1, 9, 150, 700]) for _ in range(rng.randint(1, 4))]
        options = {"echo": rng.random() < 0.6, "n": rng.choice([1, 5]), "background": rng.random() < 0.3}
        run.submit(index, lengths, rng.randint(1, 9), tenant=rng.choice("abc"), **options)
        run.step(rng.randrange(3))
    run.finish()


@pytest.mark.parametrize("limits", [{"max_num_seqs": 64}, {"num_blocks": 100}], ids=["slots", "blocks"])
@pytest.mark.parametrize("n", [1, 2])
def test_ordinary_requests_are_first_come_first_served(limits, n):
    run, rng = Run(null_model, **limits), random.Random(0)
    for index in range(200):
        run.submit(index, [rng.randint(20, 30)], rng.randint(5, 40), n=n)
    run.finish()
    steps = [run.first_token_step[index] for index in range(200)]
    assert steps == sorted(steps)


def test_a_sequence_larger_than_its_share_is_not_kept_out_for_ever():
    run = Run(null_model, num_blocks=100)
    keys = [Key(run, "a", 10, [20], 37), Key(run, "b", 10, [20], 23)]
    tokens_by_tenant(run, keys, 10)
    run.submit("giant", [1300], 50, tenant="giant")
    tokens = tokens_by_tenant(run, keys, 300)
    assert tokens["giant"] == 50 and tokens["a"] > 1000 < tokens["b"]


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_short_request_passes_long_prompts(tenant):
    run = Run(null_model)
    run.submit("long", [30_000], 1)
    run.submit("also long", [30_000], 1)
    run.step()
    run.submit("short", [4], 1, tenant=tenant)
    assert run.steps_until_first_token("short") == 1


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    run = Run(null_model)
    history = run.prompt(20_000)
    run.submit("first turn", [history], 1)
    run.finish()
    run.submit("long", [30_000], 1)
    run.step()
    run.submit("second turn", [(*history, 1, 2, 3)], 1)
    assert run.steps_until_first_token("second turn") == 1


@pytest.mark.parametrize("budget", [3, 64])
def test_short_requests_do_not_starve_a_long_prompt(budget):
    run = Run(null_model, max_num_batched_tokens=budget, max_num_seqs=budget)
    run.submit("long", [100 * budget], 1)
    tokens = tokens_by_tenant(run, [Key(run, "", 50, [4], 1)], 300)
    assert "long" in run.first_token_step and tokens.total() > 20 * budget


def test_prompts_of_like_size_are_not_interleaved():
    run, lengths = Run(null_model, max_num_batched_tokens=100), [1000, 900, 700, 1100, 600]
    for index, length in enumerate(lengths):
        run.submit(index, [length], 1)
    run.finish()
    assert run.first_token_step == {0: 10, 1: 19, 2: 26, 3: 37, 4: 43}


def test_a_prompt_that_passes_another_still_shares_their_prefix():
    run = Run(max_num_batched_tokens=64)
    stem = run.prompt(1000)
    run.submit("long", [stem], 1)
    run.submit("short", [stem[:400]], 1)
    run.finish()
    assert run.first_token_step["short"] < 10 and run.num_rows <= 1000 + 16


def test_a_step_does_the_same_work_however_long_the_tenants_queues():
    def lines(waiting):
        run = Run(null_model, max_num_seqs=8, num_blocks=12)
        for index in range(waiting):
            options = {"tenant": "ab"[index % 2], "priority": index // 20, "background": index % 3 == 0}
            run.submit(str(index), [20], 9, n=1 + index % 5, **options)
        return lines_run(lambda: run.step(20))

    assert lines(3000) < 1.05 * lines(60)


@pytest.mark.parametrize(("stream", "large", "short"), ["bac", "bab", "baa", "aaa"])
def test_a_prompt_that_waits_for_blocks_is_passed_and_starts_no_later_for_it(stream, large, short):
    def step_of_large_prompt(with_short_requests):
        run = Run(null_model, num_blocks=256)
        run.submit("stream", [400], 900, tenant=stream)
        run.step(5)
        run.submit("large", [3800], 10, tenant=large)
        run.step(400)
        while "large" not in run.first_token_step:
            assert run.num_steps < 2000
            if with_short_requests and run.num_steps < 850:
                name = run.num_steps
                run.submit(name, [100], 300, tenant=short)
                assert run.steps_until_first_token(name) == 1
            run.step(50)
        run.finish()
        return run.first_token_step["large"]

    assert step_of_large_prompt(True) <= step_of_large_prompt(False) + 1
