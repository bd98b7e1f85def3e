"""An echoed prompt is verbatim, and each token's offset points into its choice's text."""

import random
from dataclasses import replace

import pytest
import transformers
from tokenizers import normalizers, processors

from detokenizer.choice_writer import ChoiceWriter
from detokenizer.text_offsets import TextOffsets
from detokenizer.vocabulary import Vocabulary
from tests.support.small_tokenizers import byte_level_tokenizer, sentencepiece_tokenizer
from tests.support.toy_model import ToyVocabulary
from tokenizer_workers.progress import ignore_step
from tokenizer_workers.prompt_texts import echoed_texts
from tokenizer_workers.text_encoder import TextEncoder
from tokenline.protocol.request import Job, Request, SamplingParams

ECHO = SamplingParams(echo=True, top_logprobs=0)


def normalizing_tokenizer():
    tokenizer = byte_level_tokenizer(["<unk>", "<s>", "</s>"])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def write(job, vocabulary, tokens, num_replayed=0):
    writer = ChoiceWriter("r", 0, job, vocabulary)
    for token in tokens[:num_replayed]:
        writer.replay(token)
    return [writer.write(token, -1.0, (), None) for token in tokens[num_replayed:]]


@pytest.mark.parametrize("make_tokenizer", [sentencepiece_tokenizer, normalizing_tokenizer])
@pytest.mark.parametrize("text", ["hello world", "  hello ", "<s>hello</s> world", "é e\u0301 🙂 hello", ""])
def test_text_is_echoed_as_it_was_written(tmp_path, make_tokenizer, text):
    tokenizer = make_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = Vocabulary(tmp_path / "tokenizer.json")
    encoder = TextEncoder(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer), 8)
    prompts = (tuple(tokenizer.encode(text).ids),)
    texts = echoed_texts(Request((text,), ECHO), prompts, encoder, ignore_step)
    job = Job(prompts, (9,), ECHO, text_rules=2, prompt_texts=texts)
    reply = tokenizer.encode("</s>ing", add_special_tokens=False).ids
    tokens = [*prompts[0], *reply]

    events = write(job, vocabulary, tokens)
    assert "".join(event["text"] for event in events[: len(prompts[0])]) == text
    text_so_far = ""
    for event in events:
        assert event["text_offset"] == len(text_so_far)
        text_so_far += event["text"]
    for num_replayed in range(len(tokens)):
        assert write(job, vocabulary, tokens, num_replayed) == events[num_replayed:]


def test_a_job_that_began_under_the_first_rules_keeps_them():
    job = Job(((0, 1),), (9,), ECHO)
    first, _ = write(job, ToyVocabulary(), [0, 1])
    assert first["text"] == "" and "text_offset" not in first
    assert write(replace(job, text_rules=2), ToyVocabulary(), [0, 1])[0]["text"] == "<eos>"


def test_offsets_hold_through_split_and_broken_characters():
    rng = random.Random(0)
    for _ in range(300):
        pieces = rng.choices([*ToyVocabulary.pieces, b"\xe2", b"\x82"], k=12)
        text, offsets = b"".join(pieces).decode(errors="replace"), TextOffsets()
        for piece in pieces:
            offset = offsets.advance(piece)
            assert text.startswith(piece.decode(), offset) if piece.isascii() else not text[offset].isascii()
