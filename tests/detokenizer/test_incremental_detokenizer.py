import random

import pytest
from tokenizers import Tokenizer, decoders

from detokenizer.choice_writer import ChoiceWriter
from detokenizer.incremental_detokenizer import IncrementalDetokenizer
from detokenizer.vocabulary import Vocabulary
from tests.support import hashed_models
from tests.support.small_tokenizers import sentencepiece_tokenizer
from tokenline.protocol.request import TEXT_RULES, Job, OutputParserConfig, SamplingParams
from tokenline.runtime.model_files import ModelFiles


@pytest.fixture(scope="module")
def byte_tokenizer_path(tmp_path_factory):
    """Token n is byte n."""
    return hashed_models.write_model(tmp_path_factory.mktemp("model"), "llama") / "tokenizer.json"


def texts(vocabulary, tokens, logged=(), config=None, **sampling):
    job = Job(((1,),), (99,), SamplingParams(**sampling), output_parser=config, text_rules=TEXT_RULES)
    writer = ChoiceWriter("id", 0, job, vocabulary)
    for token in logged:
        writer.replay(token)
    reasons = [None] * (len(tokens) - 1) + ["length"]
    return [
        writer.write(token, 0.0, (), reason)["text"] for token, reason in zip(tokens, reasons, strict=True)
    ]


def test_a_character_arrives_with_its_last_byte(byte_tokenizer_path):
    vocabulary = Vocabulary(byte_tokenizer_path)
    tokens = list("🙂".encode())
    assert texts(vocabulary, tokens) == ["", "", "", "🙂"]
    assert texts(vocabulary, tokens[2:], logged=tokens[:2]) == ["", "🙂"]


def check_random_ids_stream_to_the_one_shot_text(path, vocab_size):
    vocabulary = Vocabulary(path)
    tokenizer = Tokenizer.from_file(str(path))
    rng = random.Random(0)
    for _ in range(300):
        tokens = [rng.randrange(rng.choice([300, vocab_size])) for _ in range(rng.randint(1, 30))]
        skip = rng.random() < 0.5
        assert "".join(texts(vocabulary, tokens, skip_special_tokens=skip)) == tokenizer.decode(tokens, skip)


def test_any_ids_stream_to_the_one_shot_text(byte_tokenizer_path):
    # Some ids are past the tokenizer's last.
    check_random_ids_stream_to_the_one_shot_text(byte_tokenizer_path, hashed_models.VOCABULARY + 20)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_any_ids_of_a_real_tokenizer_stream_to_the_one_shot_text(model):
    check_random_ids_stream_to_the_one_shot_text(ModelFiles(model).folder / "tokenizer.json", 50300)


def test_sentencepiece_words_keep_their_spaces(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pieces = texts(Vocabulary(tmp_path / "tokenizer.json"), tokenizer.encode("hello worlding é").ids)
    assert pieces == [" hello", " world", "ing", " ", "", "é"]


@pytest.mark.parametrize(
    ("decoder", "expected"),
    [
        (sentencepiece_tokenizer().decoder, "hello world"),
        (decoders.Metaspace(prepend_scheme="first"), "hello world"),
        (decoders.Replace("▁", " "), " hello world"),
    ],
)
def test_a_chat_reply_begins_as_its_tokenizer_decodes_it(tmp_path, decoder, expected):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.decoder = decoder
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = Vocabulary(tmp_path / "tokenizer.json")
    tokens = tokenizer.encode("<s>hello world").ids

    def reply(**options):
        return "".join(texts(vocabulary, tokens, config=OutputParserConfig(**options)))

    assert reply() == tokenizer.decode(tokens) == expected
    assert reply(continues_message=True) == reply(has_constrained_answer=True) == " hello world"


def test_a_byte_level_chat_reply_keeps_its_first_space(byte_tokenizer_path):
    assert "".join(texts(Vocabulary(byte_tokenizer_path), b" a", config=OutputParserConfig())) == " a"


def test_stop_strings_do_not_depend_on_where_tokens_are_cut():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abé", k=rng.randint(1, 14)))
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        include_stop = rng.random() < 0.3
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(ends)[0 if include_stop else 1]] if ends else text

        raw = text.encode()
        detokenizer = IncrementalDetokenizer(stops, include_stop)
        sent = ""
        num_read = 0
        stop = None
        while num_read < len(raw) and stop is None:
            end = num_read + rng.randint(1, 4)
            new_text, stop = detokenizer.update(raw[num_read:end], is_last=end >= len(raw))
            sent += new_text
            num_read = end
            assert stop or len(raw[:num_read].decode(errors="ignore")) - len(sent) < max(map(len, stops))
        assert (sent, stop is not None) == (expected, bool(ends))
