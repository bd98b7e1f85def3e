"""The tokenizers that are made from GGUF files, against `llama-tokenize` in the folder LLAMA_CPP_BIN.

With LLAMA_CPP_VOCABULARIES naming the folder `models` of llama.cpp's source, real vocabularies are tried too.
"""

import json
import os
import subprocess
import unicodedata
from itertools import zip_longest
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.support.gguf_sources import (
    USER_DEFINED,
    byte_level_vocabulary,
    ggml_keys,
    sentencepiece_vocabulary,
    texts,
    write_model,
    write_with_vocabulary,
)
from tokenline.runtime.gguf.header import read_gguf
from tokenline.runtime.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenline.runtime.gguf.tokenizer import tokenizer_json
from tokenline.runtime.gguf.vocabulary import GgufVocabulary

PROGRAMS = Path(os.environ["LLAMA_CPP_BIN"])
VOCABULARIES = os.environ.get("LLAMA_CPP_VOCABULARIES")
TEXTS = texts(1, 300)
# For these, llama.cpp tells upper from lower case only in ASCII, and older builds cut marks from letters.
BY_CASE = ("tekken", "tekken-num3", "gpt-4o", "llama4")


def tokenizer_of(path):
    return Tokenizer.from_str(json.dumps(tokenizer_json(GgufVocabulary(read_gguf(path).metadata, path))))


def compare(path, text, tmp_path):
    (tmp_path / "text").write_bytes(text.encode())
    command = [PROGRAMS / "llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "unknown pre-tokenizer type" in result.stderr or "unknown tokenizer" in result.stderr:
        pytest.skip("this llama.cpp is older than the name")
    assert result.returncode == 0, result.stderr
    tokenizer = tokenizer_of(path)
    ours, theirs = tokenizer.encode(text).ids, json.loads(result.stdout)
    first_difference = next((n for n, pair in enumerate(zip_longest(ours, theirs)) if pair[0] != pair[1]), 0)
    start = max(0, first_difference - 5)
    assert list(map(tokenizer.id_to_token, ours[start:][:20])) == list(
        map(tokenizer.id_to_token, theirs[start:][:20])
    )


# Older builds give Pixtral the pattern of Llama 3, though its tokenizer is Tekken.
@pytest.mark.parametrize("pre", [pre for pre in PRE_TOKENIZERS if pre != "pixtral"])
def test_every_pre_tokenizer(pre, tmp_path):
    path = write_with_vocabulary(tmp_path / "model.gguf", byte_level_vocabulary(pre))
    text = "<think>".join(TEXTS) + "<|im_end|>"
    compare(path, text.encode("ascii", "ignore").decode() if pre in BY_CASE else text, tmp_path)


@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False, "add_bos_token": False}])
@pytest.mark.parametrize("name", ["Llama", "Phi-3"])
def test_sentencepiece(keys, name, tmp_path):
    added = [("<think>", 4), ("<|endoftext|>", 3)]
    metadata = sentencepiece_vocabulary(added) | ggml_keys(**keys) | {"general.name": name}
    # Of the whitespace that Phi-3's tokens swallow, llama.cpp knows only that in ASCII.
    text = "<think>".join(TEXTS).replace("\u00a0", "") + "<|endoftext|> a"
    compare(write_with_vocabulary(tmp_path / "model.gguf", metadata), text, tmp_path)


def test_user_defined_runs_of_spaces(tmp_path):
    """As in Gemma's own SentencePiece model, where they have the best score."""
    metadata = sentencepiece_vocabulary() | ggml_keys(add_space_prefix=False)
    for token_id, text in enumerate(metadata["tokenizer.ggml.tokens"]):
        if text[1:] and not text.strip("▁"):
            metadata["tokenizer.ggml.token_type"][token_id] = USER_DEFINED
            metadata["tokenizer.ggml.scores"][token_id] = 1.0
    compare(write_with_vocabulary(tmp_path / "model.gguf", metadata), "".join(TEXTS), tmp_path)


@pytest.mark.skipif(not VOCABULARIES, reason="this test needs LLAMA_CPP_VOCABULARIES")
@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "gemma-4",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gpt-2",
        "mpt",
        "refact",
        "deepseek-coder",
    ],
)
def test_real_vocabularies(name, tmp_path):
    path = Path(VOCABULARIES, f"ggml-vocab-{name}.gguf")
    tokenizer = tokenizer_of(path)
    cases = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(cases, Path(f"{path}.out").read_text().splitlines(), strict=False):
        # Qwen's own tokenizer normalizes, and llama.cpp does not.
        if unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))
    compare(path, "a".join(TEXTS), tmp_path)


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_parts_as_llama_cpp_splits_them(options, tmp_path):
    whole = write_model(tmp_path / "whole.gguf")
    command = [PROGRAMS / "llama-gguf-split", "--split-max-tensors", "5", *options, whole, tmp_path / "part"]
    subprocess.run(command, check=True, capture_output=True)

    def contents(path):
        tensors = read_gguf(path).tensors
        return {name: one.path.read_bytes()[one.offset :][: one.num_bytes] for name, one in tensors.items()}

    assert contents(max(tmp_path.glob("part-*"))) == contents(whole)
