"""One runner stops in mid-work, as if killed, and another takes over the files of its cache."""

import random
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_workers import kv_adoption
from gpu_workers.backends.cpu import file_backing, kept_pool
from gpu_workers.backends.interface import CPU
from gpu_workers.kv_cache import sizing
from gpu_workers.kv_cache.block_pool import BlockPool
from gpu_workers.kv_cache.sizing import FileBackedMemory, SideCacheNeeds
from gpu_workers.loading import load_model
from tests.support import hashed_models
from tests.support.damage import DAMAGE, flip_bit
from tests.support.engines import assert_all_is_free, generate, job, load
from tokenline.runtime.kv_folders import KVFolders
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

# Plain, with a window in all layers or in some, and with each kind of recurrent state.
FAMILIES = ["llama", "mistral", "qwen2", "lfm2", "qwen3_5_moe"]


class Successors:
    """Runs jobs on one worker after another, each with the tokens that those before it made."""

    def __init__(self, model, folder, jobs, **settings):
        self.model, self.folder, self.jobs, self.settings = model, folder, jobs, settings
        self.tokens = defaultdict(list)

    def start(self, fingerprint="model", **settings):
        runner = load(self.model, **self.settings | settings)
        self.engine = runner.make_engine()
        self.engine.scheduler.adopt(runner.executor.cache.keep_in(self.folder, fingerprint, threads=2))
        self.stats = self.engine.scheduler.stats
        for index, one in enumerate(self.jobs):
            if len(tokens := self.tokens[index]) < one.max_tokens[0]:
                self.engine.add(str(index), one, {0: [token_id for token_id, _, _ in tokens]})
        return self

    def run(self, steps=100_000):
        while steps and self.engine.attempts:
            steps -= 1
            output = self.engine.step()
            assert not output.failures
            for token in output.tokens:
                self.tokens[int(token.attempt)].append((token.token_id, token.logprob, token.top_logprobs))
        return self

    def assert_ends_as_if_unbroken(self):
        self.run()
        assert_all_is_free(self.engine.scheduler)
        assert [self.tokens[index] for index in range(len(self.jobs))] == generate(
            load(self.model), self.jobs
        )[0]


def long_job(seed=0, length=200, max_tokens=60):
    return job(random.Random(seed).choices(range(250), k=length), max_tokens, seed=seed, top_logprobs=1)


@pytest.fixture
def interrupted(hashed_model, memory_folder):
    """After 239 tokens were computed, which fill 14 blocks."""
    return Successors(hashed_model, memory_folder, [long_job()], speculate=0).start().run(40)


def test_a_successor_computes_only_the_last_block_again(interrupted):
    interrupted.start().assert_ends_as_if_unbroken()
    assert interrupted.stats.adopted_tokens == interrupted.stats.cached_tokens == 14 * 16


def test_blocks_pass_through_a_successor_that_dies_at_once(interrupted):
    interrupted.start().start().assert_ends_as_if_unbroken()
    assert interrupted.stats.cached_tokens == 14 * 16


def test_blocks_are_only_for_the_same_fingerprint(interrupted):
    assert interrupted.start(fingerprint="other").stats.adopted_tokens == 0


def test_blocks_are_only_for_the_same_api_key(interrupted):
    interrupted.jobs = [replace(long_job(), tenant="other")]
    interrupted.start().assert_ends_as_if_unbroken()
    assert interrupted.stats.adopted_tokens and not interrupted.stats.cached_tokens


@pytest.mark.parametrize("name", ["blocks.units", "blocks.index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_only_time(interrupted, name, damage):
    DAMAGE[damage](interrupted.folder / name)
    interrupted.start().assert_ends_as_if_unbroken()


def test_one_wrong_bit_loses_one_block(interrupted):
    # The sixth block of the first head, where each has 2,048 bytes.
    flip_bit(interrupted.folder / "blocks.units", 5 * 2048 + 77)
    interrupted.start().assert_ends_as_if_unbroken()
    assert interrupted.stats.adopted_tokens == 13 * 16


@pytest.mark.parametrize("bytes_written", [0, 7, 16, 24, 32])
def test_a_death_in_the_middle_of_writing_a_record_loses_that_block(interrupted, bytes_written):
    index = interrupted.folder / "blocks.index"
    before = index.read_bytes()
    logged = interrupted.tokens[0][:]
    after = interrupted.start().run(1).folder.joinpath("blocks.index").read_bytes()
    # That step filled a block, whose record has 48 bytes. Its token never left the worker.
    end = 14 * 48 + bytes_written
    assert after[end:] != before[end:]
    index.write_bytes(after[:end] + bytes(len(after) - end))
    interrupted.tokens[0] = logged
    interrupted.start().assert_ends_as_if_unbroken()
    assert interrupted.stats.adopted_tokens == 14 * 16


def test_a_process_that_dies_while_it_verifies_leaves_nothing_to_die_of(interrupted, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("xxhash.xxh3_128", lambda _: 1 / 0)
        interrupted.start()
    assert interrupted.start().stats.adopted_tokens == 0


def test_a_smaller_cache_adopts_what_it_has_room_for(hashed_model, memory_folder):
    successors = Successors(hashed_model, memory_folder, [long_job(0), long_job(1)]).start().run(30)
    successors.start(kv_cache_tokens=20 * 16).assert_ends_as_if_unbroken()
    assert 0 < successors.stats.adopted_tokens <= 20 * 16


def test_what_the_dead_worker_was_using_is_evicted_last(hashed_model, memory_folder):
    # The oldest blocks are the running request's. Those of the others are newer, and of no more use.
    jobs = [long_job(0)]
    successors = Successors(hashed_model, memory_folder, jobs, kv_cache_tokens=42 * 16, speculate=0)
    successors.start().run(2)
    for index in (1, 2):
        successors.engine.add(str(index), long_job(index, max_tokens=1))
    successors.run(18)
    successors.jobs = []
    successors.start().engine.add("3", long_job(3, length=380, max_tokens=1))
    successors.run().jobs = jobs
    successors.start().assert_ends_as_if_unbroken()
    assert successors.stats.cached_tokens >= 13 * 16


def test_a_large_idle_prefix_cache_is_not_verified(hashed_model, memory_folder, monkeypatch):
    monkeypatch.setattr(kept_pool, "_IDLE_BYTES_PER_THREAD", 8192)
    jobs = [long_job(0), long_job(1, max_tokens=1)]
    successors = Successors(hashed_model, memory_folder, jobs, speculate=0).start().run(40)
    successors.start().assert_ends_as_if_unbroken()
    assert (successors.stats.cached_tokens, successors.stats.adopted_tokens) == (14 * 16, (14 + 2) * 16)


def test_a_full_folder_is_still_adopted_and_a_disk_is_warned_of(hashed_model, tmp_path, monkeypatch, caplog):
    def start():
        settings = Settings(str(hashed_model), threads=1, kv_cache_tokens=1024, kv_cache_dir=tmp_path)
        return load_model(ModelFiles.of(settings), settings, kv_folders=KVFolders(settings))

    generate(start(), [long_job(max_tokens=1)])
    (folder,) = tmp_path.iterdir()
    # A copy has no lock on it.
    shutil.copytree(folder, tmp_path / re.sub("-[0-9a-f]{16}-0$", f"-{'0' * 16}-0", folder.name))
    monkeypatch.setattr(kv_adoption, "free_bytes", lambda _: 0)
    assert len(start().kept_cache.adopted.blocks) == 12
    assert ("is not a tmpfs" in caplog.text) != file_backing.is_memory_backed(tmp_path)
    assert file_backing.is_memory_backed(Path("/dev/shm")) and not file_backing.is_memory_backed(
        Path("/proc")
    )


def test_when_the_folder_fills_the_rest_is_private(tmp_path, memory_folder, monkeypatch, caplog):
    # A slab is then 1.5 MiB.
    model = hashed_models.write_model(tmp_path, "llama", num_hidden_layers=24)
    successors = Successors(model, memory_folder, [long_job(length=900)])
    room = iter([1 << 30])
    monkeypatch.setattr(file_backing, "free_bytes", lambda _: next(room, 0))
    successors.start().run(10).start().assert_ends_as_if_unbroken()
    assert successors.stats.cached_tokens == 16 * 16
    assert "Part of the KV cache is in private memory" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_deaths_and_damage_gives_the_same_bits(family, seed, tmp_path, memory_folder):
    rng = random.Random(seed)
    prefix = rng.choices(range(250), k=70)
    # Repeats make draft tokens, and the small cache makes evictions.
    prompts = [
        prefix[: rng.randrange(70)] + rng.choices(range(3), k=rng.randrange(20, 150)) for _ in range(5)
    ]
    jobs = [job(prompt, 70, temperature=index % 2, seed=index) for index, prompt in enumerate(prompts)]
    model = hashed_models.write_model(tmp_path, family)
    successors = Successors(model, memory_folder, jobs, kv_cache_tokens=[512, 1024, 4096][seed])
    num_reused = 0
    for death in range(6):
        num_reused += successors.start().run(rng.randrange(1, 20)).stats.cached_tokens
        path = rng.choice(sorted(path for path in memory_folder.iterdir() if path.stat().st_size))
        if death % 2:
            DAMAGE[rng.choice(list(DAMAGE))](path)
    successors.start().assert_ends_as_if_unbroken()
    assert num_reused


@pytest.mark.parametrize(("family", "expected"), [("qwen2", 14), ("mistral", 14), ("lfm2", 12)])
def test_windows_and_states_are_adopted_too(family, expected, tmp_path, memory_folder):
    model = hashed_models.write_model(tmp_path, family)
    successors = Successors(model, memory_folder, [long_job()], speculate=0).start().run(40)
    successors.start().assert_ends_as_if_unbroken()
    assert successors.stats.cached_tokens == expected * 16


def test_a_block_that_is_evicted_before_its_step_is_not_sealed():
    pool = BlockPool(1)
    pool.cache_block(pool.allocate(), b"old")
    pool.free([0])
    pool.allocate()
    assert pool.take_newly_cached() == []


def test_mapped_weights_are_not_free_memory_and_a_successor_keeps_its_size(monkeypatch):
    def num_blocks(available, *in_files):
        monkeypatch.setattr(sizing, "available_bytes", lambda: available)
        size = sizing.choose_cache_size(
            1, 10**9, SideCacheNeeds(), CPU, Settings(), FileBackedMemory(*in_files)
        )
        return size.num_blocks

    assert num_blocks(1000, 400) == 300
    assert num_blocks(700, 400, 300, 300) == 300
    # Others have since taken the memory that it had yet to touch.
    assert num_blocks(500, 400, 300, 100) == 150
