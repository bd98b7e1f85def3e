"""The tokenizer that is made from a GGUF file. tests/llama_cpp also compares it with llama.cpp's."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from detokenizer.vocabulary import Vocabulary
from tests.support.gguf_sources import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_level_vocabulary,
    ggml_keys,
    sentencepiece_vocabulary,
    texts,
    write_with_vocabulary,
)
from tokenizer_workers.input_processor import InputProcessor
from tokenizer_workers.loading import load_tokenizer
from tokenline.errors import StartupError
from tokenline.runtime.gguf.tokenizer import tokenizer_json
from tokenline.runtime.gguf.vocabulary import GgufVocabulary
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body

TOKENS = "tokenizer.ggml.tokens"


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def built(metadata):
    return Tokenizer.from_str(json.dumps(tokenizer_json(GgufVocabulary(metadata, Path("model.gguf")))))


def files_of(metadata, tmp_path):
    return ModelFiles(str(write_with_vocabulary(tmp_path / "model.gguf", metadata)))


def pieces(tokenizer, text):
    return [tokenizer.id_to_token(token_id) for token_id in tokenizer.encode(text).ids]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_it_is_the_source_models_tokenizer(model, pre, tmp_path):
    source = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    added, ids = source.get_added_tokens_decoder(), range(source.get_vocab_size())
    metadata = ggml_keys(
        model="gpt2",
        pre=pre,
        tokens=list(map(source.id_to_token, ids)),
        token_type=[CONTROL if token_id in added else NORMAL for token_id in ids],
        merges=list(map(" ".join, json.loads(source.to_str())["model"]["merges"])),
        bos_token_id=min(added),
        eos_token_id=min(added),
    )
    tokenizer = load_tokenizer(files_of(metadata, tmp_path), False)
    for text in texts(1, 1000):
        text += f"<|endoftext|>{text}"
        assert tokenizer.encode(text) == source.encode(text).ids


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "camelCase|'|LL| | 12345|./|\n|नमस|्|त|े"),
        ("smollm", "camelCase|'|LL|  |1|2|3|4|5|./|\n|नमस|्|त|े"),
        ("llama-bpe", "camelCase|'LL| | |123|45|./\n|नमस|्त|े"),
        ("qwen2", "camelCase|'LL| | |1|2|3|4|5|./\n|नमस|्त|े"),
        ("qwen35", "camelCase|'LL| | |1|2|3|4|5|./\n|नमस्ते"),
        ("tekken", "camel|Case|'LL| | |1|2|3|4|5|./\n|नमस्ते"),
        ("tekken-num3", "camel|Case|'LL| | |12|345|./\n|नमस्ते"),
        ("gpt-4o", "camel|Case'LL| | |123|45|./\n|नमस्ते"),
    ],
)
def test_how_text_is_cut_into_words(pre, expected):
    text = expected.replace("|", "")
    words = built(byte_level_vocabulary(pre)).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:stop] for _, (start, stop) in words) == expected


@pytest.mark.parametrize(
    ("pre", "stated", "expected"),
    [
        ("dbrx", {}, "a b e Ì ģ"),
        ("llama-bpe", {}, "<s> ab e Ì ģ"),
        ("llama-bpe", {"add_bos_token": False, "add_eos_token": True}, "ab e Ì ģ </s>"),
        ("qwen2", {}, "a b Ã ©"),
        ("qwen2", {"normalizer.nfc": False}, "a b e Ì ģ"),
    ],
)
def test_what_a_name_implies_beyond_its_pattern(pre, stated, expected):
    tokens = ["<s>", "</s>", *"abeÌģÃ©1", "ab", "11"]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "merges": ["1 1"],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    found = pieces(built(ggml_keys(**keys | stated)), "ab1e\u0301")
    assert [piece for piece in found if piece != "1"] == expected.split()


def sentencepiece(text, scores):
    """The algorithm as it is defined."""
    symbols = list(text.replace(" ", "▁"))
    while pairs := [n for n in range(len(symbols) - 1) if symbols[n] + symbols[n + 1] in scores]:
        best = max(pairs, key=lambda n: scores[symbols[n] + symbols[n + 1]])
        symbols[best : best + 2] = [symbols[best] + symbols[best + 1]]
    as_bytes = {symbol: [f"<0x{byte:02X}>" for byte in symbol.encode()] for symbol in symbols}
    return [piece for symbol in symbols for piece in ([symbol] if symbol in scores else as_bytes[symbol])]


@pytest.mark.parametrize("prefix", [" ", ""])
def test_scores_become_merges(prefix):
    metadata = sentencepiece_vocabulary() | ggml_keys(add_space_prefix=bool(prefix))
    scores = dict(zip(metadata[TOKENS], metadata["tokenizer.ggml.scores"], strict=True))
    tokenizer = built(metadata)
    for text in texts(1, 300):
        assert pieces(tokenizer, text) == ["<s>", *sentencepiece(prefix + text, scores)]
        assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, "<s> ▁ab <|end|> ▁ ▁ab"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "<s> ▁ab <|end|> ▁ab"),
        ({"general.architecture": "phi3"}, "<s> ▁ab <|end|> ▁ab"),
    ],
)
def test_the_space_after_a_special_token(metadata, expected):
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁a", "▁ab", *"▁ab", "<|end|>"]
    # With no scores, as in a file that was made from a tokenizer.json.
    tokenizer = built(ggml_keys(model="llama", tokens=tokens) | metadata)
    assert pieces(tokenizer, "ab<|end|> ab") == expected.split()


def test_gemma_4_has_merges_on_spaces_and_always_a_bos():
    tokens = ["<eos>", "<bos>", "<|channel>", "<0x63>", *"▁ab", "▁a", "ab"]
    keys = ggml_keys(
        model="gemma4", tokens=tokens, merges=["a b", "▁ a"], bos_token_id=1, add_bos_token=False
    )
    tokenizer = built(keys | ggml_keys(token_type=[CONTROL, CONTROL, USER_DEFINED, 6, *[NORMAL] * 5]))
    assert pieces(tokenizer, "a ab ac") == ["<bos>", "a", "▁", "ab", "▁a", "<0x63>"]
    assert tokenizer.get_added_tokens_decoder()[2].special


@pytest.mark.parametrize(
    ("control", "plain", "expected"),
    [
        ("<eos> <|eot_id|> <|eom_id|> <|python_tag|>", "", "<|eot_id|> <|eom_id|> <eos>"),
        ("<|im_end|> <|endoftext|> <|file_sep|>", "</s>", "<|endoftext|> <|file_sep|> <|im_end|>"),
        ("<|return|> <|end|> <|call|>", "", "<|call|> <|return|>"),
        ("<eos>", "<end_of_turn>", "<end_of_turn> <eos>"),
    ],
)
def test_the_tokens_that_end_a_reply(control, plain, expected):
    tokens = control.split() + plain.split()
    types = [CONTROL if token in control else NORMAL for token in tokens]
    vocabulary = GgufVocabulary(ggml_keys(tokens=tokens, token_type=types, eos_token_id=0), Path())
    assert [tokens[token_id] for token_id in vocabulary.end_ids] == expected.split()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "'t5', which is not supported"),
        ({"pre": "default"}, "has no `tokenizer.ggml.pre`"),
        ({"tokens": ["a", "b", "a"]}, "the token 'a' twice"),
        ({"tokens": ["a", "\udcff"]}, "not UTF-8"),
        ({"merges": ["b a"]}, "the merge 'b a'"),
        ({"token_type": [1]}, "fewer token types"),
        ({"model": "llama", "scores": [0.0], "tokens": list("abcde")}, "fewer scores"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_refused(changes, message):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    with pytest.raises(StartupError, match=f"model.gguf .*{message}.* --tokenizer"):
        built(ggml_keys(**keys | changes))


@pytest.mark.parametrize(
    "make", [sentencepiece_vocabulary, lambda added: byte_level_vocabulary("qwen2", added)]
)
def test_every_stage_agrees_on_the_tokens(make, tmp_path):
    added = [("<think>", USER_DEFINED), ("é  é", USER_DEFINED), ("<hole>", UNUSED), ("<|im_end|>", CONTROL)]
    metadata = make([*added, ("", UNUSED)]) | ggml_keys(add_bos_token=False, add_space_prefix=False)
    size = len(metadata[TOKENS])
    metadata[TOKENS][-1] = f"[PAD{size - 1}]"
    files = files_of(metadata, tmp_path)
    tokenizer, vocabulary = load_tokenizer(files, False), Vocabulary(files.folder / "tokenizer.json")
    assert tokenizer.encode("<think>é  é<|im_end|>") == [size - 5, size - 4, size - 2]
    assert vocabulary.special == {0, 1, 2, size - 3, size - 2} and vocabulary.piece(size - 1) == b""
    grammars = Grammars(files, size)
    for text in texts(1, 20):
        text += "é  é"
        ids = tokenizer.encode(text)
        assert b"".join(map(vocabulary.piece, ids)).decode() == text
        assert grammars.matcher(f"start: {json.dumps(text, ensure_ascii=False)}", 2).consume_tokens([*ids, 2])


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_chat_has_one_bos_and_a_template_for_tools(start, tmp_path):
    metadata = byte_level_vocabulary("llama-bpe") | {
        "tokenizer.chat_template": (start or "  ") + "{% for m in messages %}{{ m.content }}{% endfor %}",
        "tokenizer.chat_template.tool_use": start + "{{ tools[0].function.name }}",
    }
    files = files_of(metadata, tmp_path)
    request = parse_body(NativeBody, {"messages": [{"role": "user", "content": "Hi"}]}).to_request("model", 0)
    job = InputProcessor(files, Settings()).process_request(request, 100)
    tokenizer = load_tokenizer(files, False)
    assert tokenizer.decode(list(job.prompts[0])) == "<s>Hi"
    assert job.sampling.stop_token_ids == (2, len(metadata[TOKENS]) - 1)
    tools = [{"type": "function", "function": {"name": "search"}}]
    assert tokenizer.apply_chat_template([{"content": "Hi"}], tools, tokenize=False) == "<s>search"


@pytest.mark.parametrize("space", ["▁", " "])
def test_user_defined_runs_of_spaces_are_found_however_they_are_spelled(space):
    runs = [space * 2, space * 3]
    keys = ggml_keys(
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *runs, "▁a", "▁", "a"],
        token_type=[CONTROL] * 3 + [USER_DEFINED] * 2 + [NORMAL] * 3,
        scores=[0.0] * 5 + [-1.0, -2.0, -3.0],
        add_space_prefix=False,
    )
    tokenizer = built(keys)
    assert pieces(tokenizer, "a   a  a a") == ["<s>", "a", runs[1], "a", runs[0], "a", "▁a"]
    assert tokenizer.decode(tokenizer.encode("a   a").ids) == "a   a"


def test_a_bos_id_left_over_from_another_vocabulary_does_not_take_a_letter_out_of_replies():
    keys = ggml_keys(model="gpt2", pre="qwen2", tokens=["a", "b", "ab"], merges=["a b"], bos_token_id=1)
    tokenizer = built(keys)
    assert pieces(tokenizer, "ab") == ["ab"] and tokenizer.decode([0, 1]) == "ab"
