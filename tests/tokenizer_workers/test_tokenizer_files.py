"""The files beside tokenizer.json, with Transformers as the oracle."""

import json

import pytest
import transformers
from tokenizers import Regex, pre_tokenizers

from detokenizer.vocabulary import Vocabulary
from tests.support.small_tokenizers import byte_level_tokenizer, sentencepiece_tokenizer
from tokenizer_workers.input_processor import InputProcessor
from tokenline.errors import InvalidRequest, StartupError
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.runtime.tokenizer_files import read_tokenizer
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}


def write_model(folder, tokenizer=None, **contents):
    """Each keyword is a JSON file."""
    tokenizer = tokenizer or byte_level_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    contents["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast"} | contents.get(
        "tokenizer_config", {}
    )
    for name, content in ({"config": {"model_type": "llama"}} | contents).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return ModelFiles(str(folder))


def process(files, **body):
    request = parse_body(NativeBody, body).to_request("model", 0)
    return InputProcessor(files, Settings()).process_request(request, 1000)


def prompt_text(files, **body):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(files.folder)
    return tokenizer.decode(list(process(files, **body).prompts[0]))


def listed(tokens):
    entries = {str(token): {"content": text, "special": text[0] == "<"} for token, text in tokens.items()}
    return {"added_tokens_decoder": entries}


ADDED_TOKENS = {
    "listed": {"tokenizer_config": listed({264: "<new>", 263: "two words"})},
    "listed with gaps": {"tokenizer_config": listed({900: "word", 300: "<new>"}) | {"eos_token": "word"}},
    "named": {
        "tokenizer_config": {"pad_token": "<pad>", "image_token": "<image>", "add_bos_token": False}
        | {"eos_token": {"__type": "AddedToken", "content": "<eos>"}, "additional_special_tokens": ["<x>"]}
    },
    "named in a mapping": {"tokenizer_config": {"extra_special_tokens": {"boi_token": "<boi>"}}},
    "already a token": {"tokenizer_config": {"pad_token": "Ċ", "eos_token": "ing"}},
    "older files": {
        "added_tokens": {"<eos>": 264, "word": 263, "<x>": 265},
        "special_tokens_map": {
            "eos_token": {"content": "<eos>"},
            "additional_special_tokens": ["<x>", "<y>"],
        },
    },
    "older files that are overruled": {
        "tokenizer_config": listed({263: "word"}),
        "added_tokens": {"other": 264},
        "special_tokens_map": {"eos_token": "<eos>"},
    },
}


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("case", ADDED_TOKENS)
def test_tokens_from_other_files_decode_as_in_transformers(case, make_tokenizer, tmp_path):
    tokenizer = make_tokenizer()
    write_model(tmp_path, tokenizer, **ADDED_TOKENS[case])
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(oracle) > tokenizer.get_vocab_size()
    vocabulary, (letter,) = Vocabulary(tmp_path / "tokenizer.json"), tokenizer.encode("a").ids[-1:]
    for token in range(len(oracle) + 2):
        text = "a" + vocabulary.piece(token).decode(errors="replace")
        if "\ufffd" not in text:
            assert text == oracle.decode([letter, token])
            skipped = "a" if token in vocabulary.special else text
            assert skipped == oracle.decode([letter, token], skip_special_tokens=True)


@pytest.mark.parametrize("entries", [[], {"x": {"content": "a"}}, {"300": {}}, {"300": 5}])
def test_a_malformed_token_names_its_file(entries, tmp_path):
    write_model(tmp_path, tokenizer_config={"added_tokens_decoder": entries})
    with pytest.raises(StartupError, match=r"tokenizer_config\.json"):
        Vocabulary(tmp_path / "tokenizer.json")


def allowed(matcher):
    bits = int.from_bytes(matcher.compute_bitmask(), "little")
    assert not matcher.get_error()
    return {token for token in range(bits.bit_length()) if bits >> token & 1}


def test_a_grammar_reads_listed_words_as_text_and_ends_with_a_listed_eos(tmp_path):
    config = listed({256: "word", 257: "<special>", 258: "<eos>"}) | {"eos_token": "<eos>"}
    files = write_model(tmp_path, tokenizer_config=config)
    grammar = process(files, prompt="a", structured_outputs={"regex": "[a-z<>]{4}"}).grammar
    matcher = Grammars(files, 259).matcher(grammar.text, grammar.eos)
    assert {token for token in allowed(matcher) if token > 255} == {256}
    matcher.consume_tokens([256])
    assert allowed(matcher) == {258}


def test_a_grammar_never_forces_a_token_that_the_model_lacks(tmp_path):
    tokenizer = byte_level_tokenizer(["<eos>"])
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.add_tokens(["word"])
    matcher = Grammars(write_model(tmp_path, tokenizer), 257).matcher('start: "word"', 0)
    assert allowed(matcher) == {tokenizer.token_to_id("w")}


def write_templates(folder, **templates):
    (folder / "additional_chat_templates").mkdir()
    for name, template in templates.items():
        path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
        (folder / path).write_text(template)


def test_a_named_template_is_chosen_as_in_transformers(tmp_path):
    files = write_model(tmp_path)
    tool_use = "<tool_call> {{ tools[0].function.name }}"
    write_templates(tmp_path, default="Plain", tool_use=tool_use, rag="With documents")
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = [
        prompt_text(files, messages=HELLO),
        prompt_text(files, messages=HELLO, tools=[TOOL]),
        prompt_text(files, messages=HELLO, chat_template_kwargs={"chat_template": "rag"}),
    ]
    options = [{}, {"tools": [TOOL]}, {"chat_template": "rag"}]
    assert texts == [oracle.apply_chat_template(HELLO, tokenize=False, **option) for option in options]
    assert len(set(texts)) == 3


def test_a_model_with_no_default_template_starts_and_lists_the_others(tmp_path):
    files = write_model(tmp_path)
    write_templates(tmp_path, rag="With documents")
    with pytest.raises(InvalidRequest, match=r"named 'default'.* one of: rag"):
        process(files, messages=HELLO)


@pytest.mark.parametrize("name", ["chat_template", "processor_config"])
@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text if m.role == 'assistant' or m.content is not string else m.content }}",
    ],
)
def test_a_processors_template_is_used_and_may_need_parts(name, content, tmp_path):
    template = "{% for m in messages %}[" + content + "]{% endfor %}"
    files = write_model(tmp_path, **{name: {"chat_template": template}})
    assert files.has_chat_template()
    assert prompt_text(files, messages=[*HELLO, {"role": "assistant", "content": "Hi"}]) == "[Hello][Hi]"
    (tmp_path / "chat_template.jinja").write_text("The tokenizer's")
    assert prompt_text(files, messages=HELLO) == "The tokenizer's"


# Transformers 5.27 corrects the first of these itself, and 5.3 neither.
@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizerFast", "CodeLlamaTokenizerFast"])
def test_spaces_survive_a_tokenizer_class_that_does_not_fit_the_file(tokenizer_class, tmp_path):
    tokenizer = byte_level_tokenizer()
    files = write_model(tmp_path, tokenizer, tokenizer_config={"tokenizer_class": tokenizer_class})
    (token_ids,) = process(files, prompt="a b\n é").prompts
    assert list(token_ids) == tokenizer.encode("a b\n é").ids
    assert InputProcessor(files, Settings()).detokenize(token_ids) == "a b\n é"


@pytest.mark.parametrize(
    ("fourth_token", "version", "is_fixed"),
    [("[INST]", "4.50.0.dev0", True), ("[INST]", "5.0.0", False), ("other", "4.50.0", False)],
)
def test_mistrals_pattern_is_corrected_only_in_its_own_tokenizers(fourth_token, version, is_fixed, tmp_path):
    first_pieces = ["<unk>", "<s>", "</s>", fourth_token, *(f"<{index}>" for index in range(100_000))]
    tokenizer = byte_level_tokenizer(first_pieces, merges=[("T", "h")])
    words = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|."), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    files = write_model(
        tmp_path, tokenizer, config={"model_type": "mistral", "transformers_version": version}
    )
    text = "'The' ITh camelCase 123/\n"
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=is_fixed)
    (token_ids,) = process(files, prompt=text).prompts
    assert list(token_ids) == oracle.encode(text)
    assert (list(token_ids) != tokenizer.encode(text).ids) == is_fixed


@pytest.mark.parametrize(
    ("wrapper", "text_config", "outer"),
    [
        ("gemma3", {"vocab_size": 200, "eos_token_id": [7, 9]}, {}),
        ("gemma3", {"sliding_window": 1024}, {}),
        ("gemma3", {"eos_token_id": 7}, {"eos_token_id": [1, 106]}),
        ("gemma4", {}, {}),
        ("mistral3", {"model_type": "ministral3"}, {}),
        ("qwen3_5", {"eos_token_id": 7}, {}),
        ("qwen3_5_moe", {"vocab_size": 400}, {}),
    ],
)
def test_a_multimodal_models_ids_are_those_of_its_language_model(wrapper, text_config, outer, tmp_path):
    files = write_model(tmp_path, config={"model_type": wrapper, "text_config": text_config} | outer)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    vocab_size = config.get_text_config().vocab_size
    eos = transformers.GenerationConfig.from_model_config(config).eos_token_id
    own_eos = transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id
    expected = {*(eos if isinstance(eos, list) else [eos]), own_eos} - {None}
    assert set(process(files, prompt=[vocab_size - 1]).sampling.stop_token_ids) == expected
    with pytest.raises(InvalidRequest, match=f"end at {vocab_size - 1}"):
        process(files, prompt=[vocab_size])


def test_a_tokenizer_with_an_empty_sequence_of_pre_tokenizers_is_read(tmp_path):
    content = json.loads(sentencepiece_tokenizer().to_str())
    content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert read_tokenizer(tmp_path / "tokenizer.json").id_to_token(1) == "<s>"
