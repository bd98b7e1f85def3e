"""Text that is tokenized in windows, against the same text tokenized whole."""

import random
from functools import cache
from itertools import chain

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from tokenizer_workers import text_encoder
from tokenizer_workers.progress import ignore_step
from tokenizer_workers.text_encoder import TextEncoder, TooManyTokens
from tokenline.errors import InvalidRequest

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ATOMS = [
    *"aAb文é😀17.=/ \n\t\u0301\u0323",
    *["ab", " the", "'s", "\r\n", "e\u0301", "123", "👩‍👩‍👧", " \n", "<s>", "<left>", "<right>"],
]
KINDS = ["gpt2", "llama3", "tekken", "llama2", "metaspace", "unigram", "wordpiece"]


def runs_of_atoms(seed, length, run_lengths=(1, 1, 1, 1, 2, 3, 7, 40, 300, 2500)):
    generator = random.Random(seed)
    text = ""
    while len(text) < length:
        text += generator.choice(ATOMS) * generator.choice(run_lengths)
    return text


@cache
def trained(kind):
    """Each splits and normalizes as the models that it is named for, with merges for the runs above."""
    options = {"vocab_size": 700, "show_progress": False, "special_tokens": ["<unk>", "<s>", "</s>"]}
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, ignore_merges=kind == "llama3"))
    trainer = trainers.BpeTrainer(**options, max_token_length=12)
    special_tokens = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.post_processor = special_tokens
    if kind == "gpt2":
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=True)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), special_tokens])
    elif kind in ("llama3", "tekken"):
        words = pre.Split(Regex(LLAMA3_WORDS if kind == "llama3" else TEKKEN_WORDS), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre.Sequence(
            [words, pre.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
    elif kind == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    elif kind == "unigram":
        tokenizer.model = models.Unigram()
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFKC(), normalizers.Replace(Regex(" +"), " ")]
        )
        tokenizer.pre_tokenizer = pre.Metaspace()
        trainer = trainers.UnigramTrainer(**options, unk_token="<unk>")
    else:
        tokenizer.model = models.WordPiece(unk_token="<unk>")
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    corpus = [runs_of_atoms(seed, 40, (1, 1, 1, 2, 9)) for seed in range(500)]
    tokenizer.train_from_iterator(corpus + [atom * 24 for atom in ATOMS] * 10, trainer)
    tokenizer.add_special_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def assert_same_as_whole(tokenizer, text, add_special_tokens=True):
    encoder = TextEncoder(tokenizer, max(map(len, tokenizer.get_vocab())))
    tokens = encoder.encode(
        text, "prompt", ignore_step, add_special_tokens=add_special_tokens, with_spans=True
    )
    whole = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
    # Not in the assertion, which would take minutes to describe.
    is_same = tokens.ids.tolist() == whole["input_ids"]
    has_same_spans = tokens.spans.tolist() == list(chain.from_iterable(whole["offset_mapping"]))
    assert is_same and has_same_spans


def step_sizes(kind, text, **options):
    sizes = []
    encoder = TextEncoder(trained(kind), 16)
    try:
        encoder.encode(text, "prompt", lambda _, size: sizes.append(size), add_special_tokens=True, **options)
    except TooManyTokens:
        return sizes, False
    return sizes, True


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(text_encoder, "_MARGINS_PER_WINDOW", 4)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_tokens_of_the_whole_text(kind, small_windows):
    for seed in range(4):
        assert_same_as_whole(trained(kind), runs_of_atoms(seed, 15_000), add_special_tokens=seed % 2 == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_is_split_as_its_far_end_requires(kind, small_windows):
    start = "the cat " * 80
    for ending in [
        "a\n" + " " * 3000 + "\nb",
        "a" + " " * 3000 + "<left>b",
        "<right>" + " " * 3000 + "b",
        "." + "\n" * 3000 + " \n",
        "文" + "A" * 3000 + "a",
        "e" + "\u0301" * 3000 + "\u0323",
        "1" * 3001,
    ]:
        assert_same_as_whole(trained(kind), start + ending + start)


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "llama2", "metaspace"])
@pytest.mark.parametrize("atom", ["the cat ", " x", "a", "😀", "1", "文"])
def test_the_library_gets_one_window_at_a_time(kind, atom, small_windows):
    text = atom * (8000 // len(atom))
    sizes, _ = step_sizes(kind, text)
    assert max(sizes) <= 2048 and sum(sizes) < 3 * len(text)
    assert_same_as_whole(trained(kind), text)


def test_text_past_the_limit_is_not_read():
    sizes, fits = step_sizes("llama3", "the cat " * 1_000_000, max_tokens=1000)
    assert not fits and len(sizes) == 1


def test_the_limit_is_exact(small_windows):
    text = "the cat " * 1000
    count = len(trained("llama3").encode(text))
    assert step_sizes("llama3", text, max_tokens=count)[1]
    assert not step_sizes("llama3", text, max_tokens=count - 1)[1]


@pytest.mark.parametrize(("kind", "atom"), [("llama3", " "), ("tekken", "😀"), ("unigram", "a")])
def test_a_run_that_cannot_be_split_has_a_limit(kind, atom, small_windows, monkeypatch):
    monkeypatch.setattr(text_encoder, "MAX_UNBROKEN_BYTES", 8192)
    around = "the cat " * 500
    assert_same_as_whole(trained(kind), around + atom * (8192 // len(atom.encode())) + around)
    with pytest.raises(InvalidRequest, match=r"`prompt` .* 8192 bytes"):
        step_sizes(kind, atom * 1_000_000)


def test_a_tokenizer_with_code_of_its_own_gets_the_whole_text(small_windows):
    class Reversing(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text[::-1], **options)

    tokenizer = Reversing(tokenizer_object=trained("llama3").backend_tokenizer)
    assert_same_as_whole(tokenizer, runs_of_atoms(0, 5000))
