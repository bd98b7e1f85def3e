"""REPO:TYPE, from a hub on this machine."""

import shutil

import numpy as np
import pytest

from tests.support.gguf_sources import split, write_model
from tests.support.mock_hub import COMMIT, OLD_COMMIT, mock_hub, run_with

PRELUDE = """
import sys
from gateway.served_model import _local_fingerprint
from tokenline.errors import StartupError
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

def show(action):
    try:
        print(action())
    except StartupError as error:
        print(error)

def weights(name, **options):
    paths = ModelFiles(name, **options).weights()
    return " ".join(str(path).partition("snapshots/")[2] for path in paths if path.is_file())
"""
PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def hub(tmp_path):
    whole = write_model(tmp_path / "m.gguf", tensors={"rope_freqs.weight": np.linspace(1, 8, 16)})
    parts = split(whole, tmp_path / "parts.gguf")
    files = {name: part.read_bytes() for name, part in zip(PARTS, parts, strict=True)}
    files |= {"m-Q4_0.gguf": whole.read_bytes(), "mmproj-Q4_0.gguf": "x"}
    with mock_hub(tmp_path, files) as server:
        yield server


def show(hub, *expressions):
    result = run_with(hub, PRELUDE + "\n".join(f"show(lambda: {one})" for one in expressions))
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.parametrize("takes_ranges", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_stage_without_weights_reads_only_the_header(hub, tmp_path, takes_ranges):
    hub.takes_ranges = takes_ranges
    names = ["owner/model:Q8_0", str(tmp_path / "m.gguf")]
    remote, local = show(hub, *(f"tokenizer_fingerprint(ModelFiles({name!r}))" for name in names))
    assert remote == local and len(local) == 16 and not hub.fetched


def test_one_type_is_fetched_once_and_its_commit_is_kept_to(hub, tmp_path):
    start, expected = "weights('owner/model:q8_0')", " ".join(f"{COMMIT}/{part}" for part in PARTS)
    gateway = "_local_fingerprint(Settings(model='owner/model:q8_0'))"
    before, paths = show(hub, gateway, start)
    assert "not in the hub's cache" in before and paths == expected and hub.fetched == set(PARTS)
    hub.num_requests, hub.head = 0, OLD_COMMIT
    assert show(hub, start, "{'gguf', 'numpy'} & set(sys.modules)") == [expected, "set()"]
    # As if another program had filled the hub's cache.
    shutil.rmtree(tmp_path / "cache")
    paths, fingerprint = show(hub, start, gateway)
    assert paths == expected and len(fingerprint) == 33 and hub.num_requests == 0
    typo, paths = show(hub, "weights('owner/model:Q9')", start)
    assert "has no Q9" in typo and paths == expected


@pytest.mark.slow
def test_a_revision_is_fetched_once(hub):
    start = "weights('owner/model:Q4_0', revision='old')"
    assert show(hub, start) == [f"{OLD_COMMIT}/m-Q4_0.gguf"]
    hub.num_requests = 0
    assert show(hub, start) == [f"{OLD_COMMIT}/m-Q4_0.gguf"] and hub.num_requests == 0


def test_what_cannot_load_is_refused_before_its_weights_are_fetched(hub):
    del hub.files[PARTS[1]]
    hub.files["m-Q4_0.gguf"] = hub.files["m-Q4_0.gguf"][:-100]
    names = ["owner/model", "owner/model:Q8_0", "owner/model:Q4_0", "a/b/c:Q4_0"]
    no_type, no_part, truncated, bad_name = show(hub, *(f"weights({name!r})" for name in names))
    assert no_type == "owner/model holds GGUF files. Choose from Q4_0, Q8_0, as in --model owner/model:Q4_0"
    assert f"has no {PARTS[1]}" in no_part and "m-Q4_0.gguf is truncated" in truncated
    assert "no such folder or hub name" in bad_name and not hub.fetched


@pytest.mark.slow
def test_a_repository_with_a_config_and_only_gguf_weights_lists_the_types(hub):
    hub.files |= {"config.json": "{}", "tokenizer.json": "{}"}
    assert "Choose from Q4_0, Q8_0" in show(hub, "weights('owner/model')")[0]
