"""Finding a local GGUF model, and the files that are made from its header."""

import shutil
import tempfile

import pytest

from tests.support import hashed_models
from tests.support.gguf_sources import split, write_model
from tokenline.errors import StartupError
from tokenline.runtime import file_digests
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.gguf import cache, small_files
from tokenline.runtime.gguf.choice import choose
from tokenline.runtime.model_files import ModelFiles

NAMES = [
    *("README.md", "mmproj-F16.gguf", "mmproj-m-Q8_0.gguf", "imatrix_unsloth.gguf", "mtp-m-Q4_0.gguf"),
    *(
        "m-Q4_K.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-UD-Q4_K_XL.gguf",
        "m-IQ4_XS.gguf",
        "m-Q5_K_S.gguf",
    ),
    *("m.q4_0.gguf", "m-Q4_0_4_8.gguf", "m_q2_k.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "Q5_1/model.gguf"),
    *("BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf"),
    *("m-q8_0-00001-of-00002.gguf", "m-q8_0-00002-of-00002.gguf", "m-q8_0.gguf"),
]


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(file_digests, "_SETTLED_NANOSECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    return write_model(tmp_path / "models/model-Q4_0.gguf")


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], small_files.small_files
    monkeypatch.setattr(small_files, "small_files", lambda *given: calls.append(given) or build(*given))
    return calls


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q4_0", "m.q4_0.gguf"),
        ("Q2_K", "m_q2_k.gguf"),
        ("Q5_1", "Q5_1/model.gguf"),
        ("bf16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q8_0", "m-q8_0.gguf"),
        ("b-Q6_K.gguf", "b-Q6_K.gguf"),
    ],
)
def test_a_type_picks_one_model(wanted, expected):
    assert choose(NAMES, wanted, "o/m") == expected


@pytest.mark.parametrize("wanted", ["F16", "Q5_K", "Q4_XS", "Q4.*"])
def test_a_type_that_is_not_there_lists_those_that_are(wanted):
    with pytest.raises(
        StartupError, match=r"Choose from BF16, IQ4_XS, .*a-Q6_K.gguf.* o/m:Q4_K_M$"
    ) as caught:
        choose(NAMES, wanted, "o/m")
    assert "mmproj" not in str(caught.value) and "imatrix" not in str(caught.value)


def test_a_type_of_two_models_lists_them():
    with pytest.raises(StartupError, match=r"could be any of a-Q6_K\.gguf, b-Q6_K\.gguf"):
        choose(NAMES, "Q6_K", "o/m")


def test_a_file_a_part_and_a_folder_name_the_same_model(path, tmp_path):
    folder = path.parent
    (folder / "mmproj-F16.gguf").touch()
    (folder / "config.json").write_text("{}")
    whole = ModelFiles(str(path))
    assert whole.weights() == ModelFiles(str(folder)).weights() == [path] and whole.has_chat_template()
    parts = split(path, folder / "model-Q8_0.gguf")
    with pytest.raises(StartupError, match=r"holds 2 GGUF models\. Choose from Q4_0, Q8_0"):
        ModelFiles(str(folder))
    for name in (str(parts[-1]), f"{folder}:q8_0"):
        files = ModelFiles(name)
        assert files.weights() == list(files.gguf.paths) == parts
        assert tokenizer_fingerprint(files) == tokenizer_fingerprint(whole)


def test_a_folder_with_safetensors_too_is_not_gguf(path):
    files = ModelFiles(str(hashed_models.write_model(path.parent, "llama")))
    assert files.gguf is None and files.weights()[0].suffix == ".safetensors"


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "clip"}, r"is a multimodal projector \(mmproj\)"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "imatrix"}, "is an importance matrix"),
        ({"tokenizer.ggml.pre": "new-bpe"}, "'new-bpe', which Tokenline does not know.* --tokenizer"),
        ({"tokenizer.ggml.eos_token_id": "2"}, "eos_token_id` is '2', not of type int"),
    ],
)
def test_a_file_that_cannot_be_served_is_named(path, metadata, message):
    with pytest.raises(StartupError, match=f"{path} .*{message}"):
        ModelFiles(str(write_model(path, metadata)))


@pytest.mark.parametrize("name", ["absent.gguf", "owner/absent.gguf", "/absent:Q4_0"])
def test_a_file_that_is_not_there_is_not_looked_for_on_the_hub(name):
    with pytest.raises(StartupError, match=r"absent.* does not exist"):
        ModelFiles(name)


@pytest.mark.parametrize("key", ["model", "pre", "tokens", "merges"])
def test_another_tokenizer_stands_in_for_one_that_cannot_be_used(path, tmp_path, key):
    write_model(path, {f"tokenizer.ggml.{key}": None})
    other = hashed_models.write_model(tmp_path / "other", "llama")
    files = ModelFiles(str(path), tokenizer=str(other))
    assert files.tokenizer_folder == other and files.config["eos_token_id"] == [2]
    with pytest.raises(StartupError, match="--tokenizer"):
        ModelFiles(str(path))


def test_sampling_defaults_are_kept_as_they_were_written(path, caplog):
    sampling = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.05, "mirostat": 2}
    write_model(path, {f"general.sampling.{key}": value for key, value in sampling.items()})
    expected = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert ModelFiles(str(path)).read_json("generation_config.json").items() >= expected.items()
    assert "`general.sampling.mirostat` in model-Q4_0.gguf has no effect" in caplog.text


def test_files_are_made_again_only_when_something_has_changed(path, builds, monkeypatch):
    folder = ModelFiles(str(path)).folder
    assert ModelFiles(str(path)).folder == folder and len(builds) == 1
    content = (folder / "tokenizer.json").read_bytes()
    (folder / "tokenizer.json").write_bytes(content[:-1])
    assert (ModelFiles(str(path)).folder / "tokenizer.json").read_bytes() == content
    monkeypatch.setattr(cache, "_code_digest", lambda: b"another release")
    assert ModelFiles(str(path)).folder == folder and len(builds) == 3
    write_model(path, {"tokenizer.chat_template": "another"})
    assert ModelFiles(str(path)).read_json("tokenizer_config.json")["chat_template"] == "another"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match="truncated"):
        ModelFiles(str(path))


def test_another_host_with_no_cache_folder_makes_the_same_bytes(path, tmp_path, cache_home, builds):
    fingerprint = tokenizer_fingerprint(ModelFiles(str(path)))
    shutil.rmtree(cache_home)
    cache_home.touch()
    moved = str(path.rename(tmp_path / "moved.gguf"))
    assert tokenizer_fingerprint(ModelFiles(moved)) == fingerprint
    root = ModelFiles(moved).folder.parent
    assert len(builds) == 2
    # Others could put a template there.
    root.chmod(0o777)
    with pytest.raises(StartupError, match="Set XDG_CACHE_HOME"):
        ModelFiles(moved)


@pytest.mark.parametrize(
    ("name", "beside"), [("a.gguf", "a.gguf.aria2"), ("sha256-12ab-partial", "sha256-12ab-partial-0")]
)
def test_an_unfinished_download_of_full_length_is_refused(path, name, beside):
    path.with_name(beside).touch()
    with pytest.raises(StartupError, match=f"{name} has not finished downloading"):
        ModelFiles(str(path.rename(path.with_name(name))))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("hf.co/o/m-GGUF:Q4_K_M", "o/m-GGUF:Q4_K_M"),
        ("https://huggingface.co/o/m", "o/m"),
        ("https://huggingface.co/o/m/resolve/main/Q8/a.gguf?download=true", "o/m:Q8/a.gguf"),
        ("https://huggingface.co/o/m/blob/v2/a.gguf", "o/m:a.gguf --revision v2"),
    ],
)
def test_a_link_to_the_hub_gets_the_name_to_use(name, meant):
    with pytest.raises(StartupError, match=f"--model {meant}$"):
        ModelFiles(name)


@pytest.mark.parametrize("name", ["~nobody-at-all/model.gguf", "~nobody-at-all/model", "~nobody-at-all:Q4_0"])
def test_the_home_of_an_unknown_user_is_a_path_that_does_not_exist(name):
    with pytest.raises(StartupError, match=r"~nobody-at-all.* does not exist"):
        ModelFiles(name)
