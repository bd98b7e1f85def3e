import hashlib
import os
import tracemalloc
from datetime import date
from pathlib import Path

import pytest

from tests.support import hashed_models
from tests.support.waiting import wait_until
from tokenline.errors import StartupError
from tokenline.runtime import file_digests
from tokenline.runtime.file_digests import FileVersion, file_digest
from tokenline.runtime.fingerprints import (
    TemplateFingerprint,
    format_1_fingerprint,
    tokenizer_fingerprint,
    weights_fingerprint,
)
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

SIZE = 16 << 20
# Between the first two pages that are sampled.
UNSAMPLED_OFFSET = 5000


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def weights(tmp_path, cache, monkeypatch):
    """Old enough to be cached."""
    monkeypatch.setattr(file_digests, "_SETTLED_NANOSECONDS", 0)
    path = tmp_path / "pytorch_model.bin"
    path.write_bytes(bytes(SIZE))
    return path


def bytes_read_by(work):
    def total():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = total()
    work()
    return total() - before


def test_only_the_first_start_reads_the_weights(weights):
    assert bytes_read_by(lambda: weights_fingerprint([weights])) >= SIZE
    assert bytes_read_by(lambda: weights_fingerprint([weights])) < SIZE / 8
    assert file_digest(weights) == hashlib.sha256(bytes(SIZE)).hexdigest()


def test_one_byte_rewritten_in_place_is_noticed_even_with_the_time_put_back(weights):
    before, version = weights_fingerprint([weights]), FileVersion.of(weights)

    def rewrite():
        with weights.open("r+b") as file:
            file.seek(UNSAMPLED_OFFSET)
            file.write(b"\1")
        os.utime(weights, ns=(version.modified, version.modified))
        return FileVersion.of(weights).changed != version.changed

    wait_until(rewrite)
    assert weights_fingerprint([weights]) != before


def test_a_file_that_could_change_within_one_tick_is_not_cached(weights, cache, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLED_NANOSECONDS", 10**12)
    file_digest(weights)
    assert not cache.exists()


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: b"\xff" * 9999, lambda entry: b"0" * 64 + entry[64:]]
)
def test_a_damaged_cache_is_written_again(weights, cache, damage):
    expected = file_digest(weights)
    (entry,) = cache.glob("tokenline/digests/*")
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert file_digest(weights) == expected and entry.read_bytes() == intact


def test_a_cache_that_cannot_be_written_does_no_harm(weights, cache):
    cache.write_text("a file, where a folder should be")
    assert file_digest(weights) == hashlib.sha256(bytes(SIZE)).hexdigest()


def test_hashing_holds_little_of_a_file_at_a_time(weights):
    tracemalloc.start()
    try:
        file_digest(weights)
        assert tracemalloc.get_traced_memory()[1] < SIZE / 4
    finally:
        tracemalloc.stop()


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"Cannot read .*gone\.safetensors"):
        weights_fingerprint([tmp_path / "gone.safetensors"])


def test_added_tokens_and_named_templates_count_except_in_format_1(tmp_path):
    files = ModelFiles(str(hashed_models.write_model(tmp_path, "llama")))
    template = tmp_path / "additional_chat_templates" / "tool_use.jinja"
    template.parent.mkdir()
    seen = {tokenizer_fingerprint(files)}
    for change in [
        lambda: (tmp_path / "added_tokens.json").write_text("{}"),
        lambda: template.write_text("a"),
        lambda: template.write_text("b"),
        lambda: template.rename(template.with_name("rag.jinja")),
    ]:
        change()
        seen.add(tokenizer_fingerprint(files))
    # The tokenizer has a template of its own, so the processor's is not used.
    (tmp_path / "chat_template.json").write_text("{}")
    assert len(seen) == 5 and tokenizer_fingerprint(files) in seen
    # As in tests/release/format_1.json.
    assert format_1_fingerprint(files, "bfloat16") == "4cf7433d556ab5bc-7586271aa35e7d1d-bfloat16"


def test_the_template_fingerprint_has_each_setting_and_the_date_that_a_template_reads(tmp_path):
    files = ModelFiles(str(hashed_models.write_model(tmp_path / "model", "llama")))
    monday, tuesday = date(2025, 1, 6), date(2025, 1, 7)
    dated = tmp_path / "dated.jinja"
    dated.write_text("{{ strftime_now('%A') }}")

    def fingerprint(today=monday, **settings):
        return TemplateFingerprint(files, Settings(**settings)).on(today)

    different = [
        fingerprint(),
        fingerprint(chat_template=dated),
        fingerprint(tuesday, chat_template=dated),
        fingerprint(default_chat_template_kwargs='{"enable_thinking": false}'),
        fingerprint(tool_call_parser="hermes"),
        fingerprint(reasoning_parser="think"),
    ]
    assert len(set(different)) == len(different)
    assert fingerprint(tuesday, port=1) == fingerprint()
    assert fingerprint(tuesday, chat_template=dated, template_date=monday) == fingerprint(chat_template=dated)


def test_another_grammar_library_gives_another_fingerprint(hashed_model, monkeypatch):
    def fingerprint(llguidance):
        versions = {"llguidance": llguidance}
        monkeypatch.setattr("tokenline.runtime.fingerprints.version", lambda name: versions.get(name, "1"))
        return TemplateFingerprint(ModelFiles(str(hashed_model)), Settings()).on(date.today())

    assert fingerprint("1.9") == fingerprint("1.9") != fingerprint("2.0")
