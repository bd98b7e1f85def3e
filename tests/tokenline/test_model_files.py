"""Which files are fetched, from a hub on this machine."""

import json

import pytest

from tests.support.mock_hub import OLD_COMMIT, mock_hub, run_with
from tokenline.errors import StartupError
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles

SMALL_FILES = {"config.json": "{}", "tokenizer.json": "{}", "tokenizer_config.json": "{}"}
PRINT_WEIGHTS = (
    "from tokenline.runtime.model_files import ModelFiles\n"
    "print(*(path.name for path in ModelFiles('owner/model').weights()))"
)


def index(*shards):
    return json.dumps({"weight_map": {f"tensor{number}": shard for number, shard in enumerate(shards)}})


SHARDS = {"model.safetensors.index.json": index("a.safetensors", "b.safetensors")}
SHARDS |= {"a.safetensors": "a", "b.safetensors": "b"}
PICKLED_SHARDS = {"pytorch_model.bin.index.json": index("a.bin", "b.bin"), "a.bin": "c", "b.bin": "d"}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path, SMALL_FILES) as server:
        yield server


def start(hub, code=PRINT_WEIGHTS, **environment):
    return run_with(hub, code, **environment)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (SHARDS | {"consolidated.safetensors": "x", "pytorch_model.bin": "y"}, "a.safetensors b.safetensors"),
        (SHARDS | {"model.safetensors": "x"}, "model.safetensors"),
        (PICKLED_SHARDS | {"pytorch_model.bin": "x"}, "pytorch_model.bin"),
        (PICKLED_SHARDS | {"training_args.bin": "x"}, "a.bin b.bin"),
    ],
)
def test_only_the_weights_that_transformers_would_load_are_fetched_and_only_once(hub, files, expected):
    hub.files |= files
    assert start(hub).stdout.strip() == expected
    assert {name for name in hub.fetched if not name.endswith(".json")} == set(expected.split())
    hub.num_requests = 0
    assert start(hub).stdout.strip() == expected and hub.num_requests == 0


def test_a_revision_and_another_tokenizer_are_fetched_once(hub):
    hub.files |= {"model.safetensors": "x"}
    start(hub)
    code = (
        "from tokenline.runtime.model_files import ModelFiles\n"
        "files = ModelFiles('owner/model', revision='old', tokenizer='owner/tokens')\n"
        "print(files.weights()[0].parent.name, files.tokenizer_folder.parents[1].name)"
    )
    expected = [OLD_COMMIT, "models--owner--tokens"]
    assert start(hub, code).stdout.split() == expected
    hub.num_requests = 0
    assert start(hub, code).stdout.split() == expected and hub.num_requests == 0


def test_templates_and_tokens_are_fetched_even_into_a_cache_that_has_the_rest(hub, tmp_path):
    extras = ["additional_chat_templates/tool_use.jinja", "added_tokens.json", "chat_template.json"]
    hub.files |= SHARDS | dict.fromkeys([*extras, "processor_config.json"], "{}")
    start(hub)
    assert hub.fetched == set(hub.files)
    template = next(tmp_path.rglob("tool_use.jinja"))
    template.unlink()
    assert start(hub, HF_HUB_OFFLINE="1").stdout.split() == ["a.safetensors", "b.safetensors"]
    assert start(hub).returncode == 0 and template.exists()


def test_a_cache_that_lacks_only_unused_files_needs_no_hub(hub, tmp_path):
    unused = ["added_tokens.json", "chat_template.json"]
    hub.files |= SHARDS | dict.fromkeys(unused, "{}")
    hub.files["tokenizer_config.json"] = '{"added_tokens_decoder": {}, "chat_template": "a"}'
    start(hub)
    folder = next(tmp_path.rglob("tokenizer.json")).parent
    fingerprint, hub.num_requests = tokenizer_fingerprint(ModelFiles(str(folder))), 0
    for name in unused:
        (folder / name).unlink()
    assert start(hub).returncode == 0 and hub.num_requests == 0
    assert tokenizer_fingerprint(ModelFiles(str(folder))) == fingerprint


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"consolidated.safetensors": "x"}, "has no weights: it needs model.safetensors or"),
        ({"model.safetensors.index.json": index("a.safetensors")}, "has no a.safetensors, which model"),
        ({"model.safetensors.index.json": '{"weight_map": []}'}, "has no `weight_map`"),
        ({"pytorch_model.bin.index.json": index("../a.bin")}, "not a file of the model"),
        ({"config.json": '{"transformers_weights": "own.safetensors"}', **SHARDS}, "needs own.safetensors"),
    ],
)
def test_a_folder_without_its_weights_says_what_it_lacks(files, message, tmp_path):
    for name, text in (SMALL_FILES | files).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=message):
        ModelFiles(str(tmp_path)).weights()
