"""Window blocks and recurrent states in the scheduler. The toy model checks what each row reads."""

import random

import pytest

from gpu_workers.backends.interface import CPU
from gpu_workers.kv_cache import sizing
from tests.gpu_workers.test_fair_shares import Key, play, tokens_by_tenant
from tests.support import checkpoints, toy_model
from tests.support.engine_runs import Run, lines_run, null_model
from tests.support.engines import load
from tokenline.runtime.settings import Settings

WINDOWS = {"sliding_window": 40, "num_window_blocks": 400}
STATES = {"num_state_slots": 40}
either_kind = pytest.mark.parametrize("side_cache", [WINDOWS, STATES], ids=["windows", "states"])


@pytest.fixture
def mostly_repeating(monkeypatch):
    """So that drafts are made, and some are accepted."""
    true_token = toy_model.next_token

    def next_token(context, chance):
        token, logprob = true_token(context, chance)
        return context[-4] if len(context) > 4 and logprob < -1 else token, logprob

    monkeypatch.setattr(toy_model, "next_token", next_token)


def rows_for(run, name, prompt, max_tokens=1, **options):
    before = run.num_rows
    run.submit(name, [prompt], max_tokens, **options)
    run.finish()
    return run.num_rows - before


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_requests_reads_the_right_window_blocks(seed, mostly_repeating):
    rng = random.Random(seed)
    play(seed, sliding_window=rng.choice([1, 5, 16, 17, 40]), num_window_blocks=rng.choice([7, 9, 15, 200]))


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_requests_reads_the_right_states(seed, mostly_repeating):
    play(seed, num_state_slots=random.Random(seed).choice([1, 2, 3, 6, 200]))


def test_a_sequence_holds_only_the_window_blocks_that_it_can_see():
    run = Run(sliding_window=40, num_window_blocks=7, max_num_batched_tokens=50)
    run.submit("long", [700], 200)
    run.steps_until_first_token("long")
    while run.worker.has_work:
        run.step()
        assert run.engine.scheduler.side_cache.pool.num_used_blocks <= 4
    assert len(run.tokens["long", 0]) == 200 and run.stats.preemptions == 0


def test_a_window_pool_too_small_for_one_window_limits_the_length():
    run = Run(sliding_window=400, num_window_blocks=10)
    run.submit("too long", [160], 1)
    run.submit("fits", [100], 60)
    run.finish()
    assert run.failures["too long"].code == "context_length_exceeded" and len(run.tokens["fits", 0]) == 60


@either_kind
def test_a_chats_next_turn_and_a_repeated_prompt_reuse_the_prefix(side_cache):
    run = Run(**side_cache)
    prompt = run.prompt(200)
    assert rows_for(run, "first", prompt) == 200
    assert rows_for(run, "again", prompt) == 8
    assert rows_for(run, "next turn", prompt + (9,) * 30) == 38


@either_kind
def test_many_samples_of_a_long_prompt_compute_it_about_once(side_cache):
    run = Run(**side_cache, max_num_batched_tokens=128, max_num_seqs=16)
    assert rows_for(run, "samples", run.prompt(1000), n=16) < 1000 + 128 + 16 * 16


def test_a_snapshot_is_taken_where_two_prompts_part():
    run = Run(**STATES)
    system = run.prompt(700)
    assert [rows_for(run, ending, system + (ending,) * 100) for ending in (1, 2, 3)] == [
        800,
        800 - 512,
        800 - 688,
    ]


@either_kind
def test_drafts_are_made_and_rolled_back(side_cache, mostly_repeating):
    tokens = []
    for num_drafts in (0, 8):
        run = Run(**side_cache, num_speculative_tokens=num_drafts, max_speculative_batch_tokens=24)
        rows_for(run, "r", (1, 2, 3, 4) * 9, 600, seed=1)
        tokens.append(run.tokens["r", 0])
    assert tokens[0] == tokens[1] and run.stats.draft_tokens > run.stats.accepted_draft_tokens > 100


@pytest.mark.parametrize(
    "side_cache", [WINDOWS | {"num_window_blocks": 100}, STATES], ids=["windows", "states"]
)
def test_a_key_that_fills_the_side_cache_gives_way_to_another(side_cache):
    run = Run(null_model, **side_cache)
    first, second = Key(run, "a", 100, [20], 300), Key(run, "b", 100, [20], 300)
    tokens_by_tenant(run, [first], 20)
    tokens = tokens_by_tenant(run, [first, second], 600)
    assert 0.4 < tokens["b"] / tokens.total() < 0.6


@pytest.mark.parametrize("variant", ["mistral", "gemma4", "qwen3_5", "lfm2"])
@pytest.mark.parametrize("available", [4_000_000, 40_000_000])
def test_both_pools_fit_in_the_caches_memory_and_hold_a_whole_context(
    variant, available, tmp_path, monkeypatch
):
    checkpoints.variant(tmp_path, variant)
    monkeypatch.setattr(sizing, "available_bytes", lambda: available)
    runner = load(tmp_path, kv_cache_tokens=None)
    config = runner.scheduler_config
    assert available / 4 < runner.ranks[0].kv_bytes <= available / 2
    assert config.max_sequence_tokens == 400 and config.num_window_blocks + config.num_state_slots > 10


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_long_prompt_starts_at_once_when_each_pool_has_room_for_it(tenant):
    run = Run(null_model, num_blocks=1000, num_state_slots=40)
    for stream in range(30):
        run.submit(stream, [20], 500)
    run.step(5)
    run.submit("long", [8000], 1, tenant=tenant)
    assert run.steps_until_first_token("long") < 25 and run.stats.preemptions == 0


def test_window_blocks_that_streams_share_count_once():
    run = Run(null_model, num_blocks=1000, sliding_window=1024, num_window_blocks=400)
    run.submit("samples", [1000], 40, n=64)
    run.finish()
    assert run.num_steps < 80


def test_a_busy_hybrid_keeps_the_snapshot_of_its_system_prompt():
    run = Run(null_model, **STATES)
    system = run.prompt(2000)
    for ending in (3, 4):
        rows_for(run, ending, system + (ending,) * 20)
    before = run.num_rows
    for ending in range(10, 110):
        run.submit(ending, [system + (ending,) * 30], 20 + ending % 7)
    run.finish()
    assert run.num_rows - before < 100 * (30 + 27)


@pytest.mark.parametrize("side_cache", [WINDOWS | {"num_window_blocks": 50}, {"num_state_slots": 4}])
def test_a_step_does_not_go_through_all_cached_blocks_when_none_is_a_resume_point(side_cache):
    run = Run(null_model, **side_cache)
    long = run.prompt(64_000)
    rows_for(run, "first", long)
    rows_for(run, "evicts the resume points", run.prompt(6000))
    run.submit("again", [long], 1)
    run.step(3)
    assert lines_run(run.step) < 20_000


def test_a_set_number_of_tokens_takes_only_the_side_cache_that_fits_and_is_of_use(monkeypatch):
    monkeypatch.setattr(sizing, "available_bytes", lambda: 24 * 10**9)

    def size(block_bytes, side, num_tokens):
        return sizing.choose_cache_size(block_bytes, 10**9, side, CPU, Settings(kv_cache_tokens=num_tokens))

    # The shapes of Gemma 3 27B and of Qwen3.5-0.8B.
    windows = sizing.SideCacheNeeds(6_800_000, 97, 50_000, 85, holds_tokens=True)
    assert size(1_300_000, windows, 131_072) == (8192, 198) and size(1_300_000, windows, 4096) == (256, 256)
    assert size(200_000, sizing.SideCacheNeeds(20_000_000, 1, 1024, 2048), 4096) == (256, 32)
