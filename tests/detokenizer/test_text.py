import random

import pytest
from tokenizers import Tokenizer

from detokenizer.choice import ChoiceWriter
from detokenizer.text import TextStream
from detokenizer.vocabulary import Vocabulary
from tests.support import checkpoints
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.model_files import ModelFiles


@pytest.fixture(scope="module")
def gpt2_path():
    return ModelFiles(checkpoints.GPT2).folder / "tokenizer.json"


def texts(vocabulary, tokens, logged=(), **sampling):
    writer = ChoiceWriter("id", 0, Job(((1,),), (99,), SamplingParams(**sampling)), vocabulary, logged)
    reasons = [None] * (len(tokens) - 1) + ["length"]
    return [
        writer.write(token, 0.0, (), reason)["text"] for token, reason in zip(tokens, reasons, strict=True)
    ]


def test_a_character_arrives_with_its_last_byte(gpt2_path):
    vocabulary = Vocabulary(gpt2_path)
    assert texts(vocabulary, [8582, 25081]) == ["", "🙂"]
    assert texts(vocabulary, [25081], logged=[8582]) == ["🙂"]


@pytest.mark.parametrize("model", [checkpoints.GPT2, checkpoints.SMOL])
def test_any_ids_stream_to_the_one_shot_text(model):
    path = ModelFiles(model).folder / "tokenizer.json"
    vocabulary, tokenizer, rng = Vocabulary(path), Tokenizer.from_file(str(path)), random.Random(0)
    for _ in range(300):
        tokens = [rng.randrange(rng.choice([300, 50300])) for _ in range(rng.randint(1, 30))]
        skip = rng.random() < 0.5
        assert "".join(texts(vocabulary, tokens, skip_special_tokens=skip)) == tokenizer.decode(tokens, skip)


def test_sentencepiece_words_keep_their_spaces(tmp_path):
    tokenizer = checkpoints.sentencepiece_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pieces = texts(Vocabulary(tmp_path / "tokenizer.json"), tokenizer.encode("hello worlding é").ids)
    assert pieces == [" hello", " world", "ing", " ", "", "é"]


def test_stop_strings_do_not_depend_on_where_tokens_are_cut():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abé", k=rng.randint(1, 14)))
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        keep = rng.random() < 0.3
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(ends)[0 if keep else 1]] if ends else text

        raw, stream, sent, fed = text.encode(), TextStream(stops, keep), "", 0
        stop = None
        while fed < len(raw) and stop is None:
            end = fed + rng.randint(1, 4)
            fresh, stop = stream.push(raw[fed:end], last=end >= len(raw))
            sent, fed = sent + fresh, end
            assert stop or len(raw[:fed].decode(errors="ignore")) - len(sent) < max(map(len, stops))
        assert (sent, stop is not None) == (expected, bool(ends))
