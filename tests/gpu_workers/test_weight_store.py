import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

from gpu_workers import loading
from gpu_workers.weights import packed_file
from gpu_workers.weights.store import WeightStore
from tests.support import hashed_models, quantized_models
from tests.support.damage import DAMAGE, flip_bit
from tests.support.engines import generate, job
from tests.support.waiting import wait_until
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

MB = 1 << 20
A, B, C = (digit * 32 for digit in "abc")


def load(model, folder, **settings):
    settings = Settings(str(model), threads=1, kv_cache_tokens=1024, weight_store_dir=folder, **settings)
    return loading.load_model(ModelFiles.of(settings), settings, None, folder and WeightStore(settings))


def reply(runner):
    return generate(runner, [job(range(3, 60), 8, top_logprobs=2, seed=1)])[0]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def megabytes(count=1):
    return [torch.arange(count * MB // 4, dtype=torch.int32)]


def must_not_pack(*_):
    raise AssertionError("the weights were packed again")


def assert_maps_what_it_packed(model, folder, monkeypatch, **settings):
    private = load(model, None, **settings)
    first = load(model, folder, **settings)
    monkeypatch.setattr(loading, "open_checkpoint", must_not_pack)
    second = load(model, folder, **settings)
    assert reply(private) == reply(first) == reply(second)
    assert private.ranks == first.ranks == second.ranks and private.fingerprint == second.fingerprint


@pytest.mark.parametrize("family", hashed_models.CONFIGS)
def test_a_second_start_reads_no_checkpoint_and_has_the_same_bits(family, tmp_path, monkeypatch):
    model = hashed_models.write_model(tmp_path / "model", family)
    assert_maps_what_it_packed(model, tmp_path / "store", monkeypatch)


@pytest.mark.parametrize("name", quantized_models.parameters())
def test_quantized_files_are_stored(name, tmp_path, monkeypatch):
    assert_maps_what_it_packed(quantized_models.write(tmp_path, name), tmp_path / "store", monkeypatch)


def test_whatever_changes_the_packed_weights_has_an_entry_of_its_own(tmp_path):
    model, folder = hashed_models.write_model(tmp_path / "model", "llama"), tmp_path / "store"

    def assert_is_new(**settings):
        before = len(list(folder.glob("*")))
        assert reply(load(model, folder, **settings)) == reply(load(model, None, **settings))
        assert len(names_in(folder)) == before + 1

    for settings in [{"max_total_tokens": 100}, {}, {"quantize": "int8"}, {"quantize": "int4"}]:
        assert_is_new(**settings)
    weights = model / "model.safetensors"
    times = weights.stat().st_atime_ns, weights.stat().st_mtime_ns
    flip_bit(weights, weights.stat().st_size - 2)
    os.utime(weights, ns=times)
    assert_is_new()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert_is_new()


def test_a_copy_of_a_model_finds_its_entry(hashed_model, tmp_path, monkeypatch):
    load(hashed_model, tmp_path / "store")
    monkeypatch.setattr(loading, "open_checkpoint", must_not_pack)
    assert load(shutil.copytree(hashed_model, tmp_path / "copy"), tmp_path / "store").weights.mapped_bytes


def test_weights_that_change_while_they_are_packed_are_not_stored(tmp_path, monkeypatch):
    model, open_checkpoint = hashed_models.write_model(tmp_path / "model", "llama"), loading.open_checkpoint

    def change_and_open(*arguments):
        weights = model / "model.safetensors"
        flip_bit(weights, weights.stat().st_size - 2)
        os.utime(weights, (0, 0))
        return open_checkpoint(*arguments)

    monkeypatch.setattr(loading, "open_checkpoint", change_and_open)
    with pytest.raises(RuntimeError, match="changed while"):
        load(model, tmp_path / "store")
    assert names_in(tmp_path / "store") == []


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_packed_again(damage, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(packed_file, "_PIECE_BYTES", 300_000)
    store, packed = WeightStore(Settings(weight_store_dir=tmp_path)), []

    def pack():
        packed.append(True)
        return megabytes()

    store.get(A, pack)
    DAMAGE[damage](tmp_path / f"{A}.packed")
    assert torch.equal(store.get(A, pack).model[0], megabytes()[0])
    assert store.get(A, pack).mapped_bytes and len(packed) == 2
    assert ("is damaged" in caplog.text) == (damage != "removed")


def test_an_entry_is_of_no_use_under_another_key(tmp_path):
    store = WeightStore(Settings(weight_store_dir=tmp_path))
    store.get(A, lambda: "a")
    shutil.copy(tmp_path / f"{A}.packed", tmp_path / f"{B}.packed")
    assert store.get(B, lambda: "b").model == "b"


@pytest.mark.parametrize("foreign", [os.getcwd, Settings, pickle.Pickler])
def test_an_entry_can_name_no_code(foreign, tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        packed_file.PackedFileWriter(foreign).write(file, A)
        file.flush()
        with pytest.raises(packed_file.DamagedFile):
            packed_file.map_packed_file(file, A, threads=1)


def test_the_least_recently_used_entry_makes_room_unless_it_is_mapped(tmp_path, caplog):
    store = WeightStore(Settings(weight_store_dir=tmp_path, weight_store_size=5 * MB // 2))
    (tmp_path / "notes.partial").write_bytes(bytes(3 * MB))
    for age, key in enumerate([B, A]):
        store.get(key, megabytes)
        os.utime(tmp_path / f"{key}.packed", (age, age))
    store.get(B, must_not_pack)
    gc.collect()
    mapped = [store.get(C, megabytes)]
    assert names_in(tmp_path) == [f"{B}.packed", f"{C}.packed", "notes.partial"]
    mapped.append(store.get(B, must_not_pack))
    private = store.get(A, megabytes)
    assert not private.mapped_bytes and torch.equal(private.model[0], megabytes()[0])
    assert names_in(tmp_path) == [f"{B}.packed", f"{C}.packed", "notes.partial"]
    assert "--weight-store-size" in caplog.text


def test_a_lower_bound_holds_from_the_next_start_and_spares_other_files(tmp_path):
    (tmp_path / f"{C}.folder").mkdir()
    (tmp_path / f"{C}.lock").touch()
    for key in (A, B):
        WeightStore(Settings(weight_store_dir=tmp_path)).get(key, megabytes)
    gc.collect()
    WeightStore(Settings(weight_store_dir=tmp_path, weight_store_size=MB)).get(A, must_not_pack)
    assert names_in(tmp_path) == [f"{A}.packed", f"{C}.folder", f"{C}.lock"]


def test_an_entry_that_can_never_fit_evicts_nothing(tmp_path):
    store = WeightStore(Settings(weight_store_dir=tmp_path, weight_store_size=2 * MB))
    store.get(A, megabytes)
    assert not store.get(B, lambda: megabytes(3)).mapped_bytes
    assert names_in(tmp_path) == [f"{A}.packed"]


def test_a_folder_that_cannot_be_used_costs_only_a_warning(hashed_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert reply(load(hashed_model, tmp_path / "file" / "store")) == reply(load(hashed_model, None))
    assert "each start will pack them again" in caplog.text


def test_of_workers_that_start_together_one_packs(tmp_path):
    store = WeightStore(Settings(weight_store_dir=tmp_path))
    is_packing, may_finish = threading.Event(), threading.Event()

    def pack_slowly():
        is_packing.set()
        may_finish.wait()
        return megabytes()

    def num_at_the_lock():
        with suppress(FileNotFoundError):
            return sum(file.path.endswith(f"{A}.packing-lock") for file in psutil.Process().open_files())

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(store.get, A, pack_slowly)
        is_packing.wait()
        second = pool.submit(store.get, A, must_not_pack)
        wait_until(lambda: second.done() or num_at_the_lock() == 2)
        may_finish.set()
    assert first.result().mapped_bytes == second.result().mapped_bytes > MB


KILLED_WRITER = """
import os, sys, torch
from pathlib import Path
from gpu_workers.weights import packed_file, store
from tokenline.runtime.settings import Settings

flush = packed_file._PieceWriter.flush
packed_file._PieceWriter.flush = lambda writer: (flush(writer), os.kill(os.getpid(), 9))
store.WeightStore(Settings(weight_store_dir=Path(sys.argv[1]))).get(sys.argv[2], lambda: torch.ones(9 << 20))
"""


def test_a_writer_that_is_killed_leaves_no_entry_and_the_next_cleans_up(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path, A]).returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".packing-lock", ".partial"]
    assert WeightStore(Settings(weight_store_dir=tmp_path)).get(A, lambda: "whole").model == "whole"
    assert names_in(tmp_path) == [f"{A}.packed"]
