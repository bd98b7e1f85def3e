"""GGUF files that matter for their headers: a tiny Llama, split or not, and vocabularies of every kind."""

import json
import random

import gguf
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support.gguf_files import rewrite, write_llama

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_FRAGMENTS = (
    *("the", "The", "THE", "camelCase", "HTTPServer", "it's", "I'LL", "we've", "über", "naïve", "Привет"),
    *("你好", "世界", "こんにちは", "한국어", "नमस्ते", "สวัสดี", "🦙", "🚀", "½", "٣٤"),
    *(
        "1",
        "23",
        "456",
        "7890",
        "1234567",
        ".",
        ",",
        "!?",
        "'",
        '"',
        "/",
        "//",
        "_",
        "-",
        "(",
        "){",
        "=",
        "$",
    ),
    *(" ", " ", " ", " ", " ", "  ", "     ", " " * 19, "\n", "\n\n", "\r\n", "\t", " \n", "\u00a0"),
)


def texts(seed, count):
    """In NFC. They have all that pre-tokenizers disagree on."""
    rng = random.Random(seed)
    return ["".join(rng.choices(_FRAGMENTS, k=rng.randint(1, 30))) for _ in range(count)]


def write_model(path, metadata=None, tensors=None):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_layers": 1, "num_heads": 2, "num_kv_heads": 2}
    if metadata is None and tensors is None:
        return write_llama(path, **sizes)
    plain = write_llama(path.with_suffix(".plain"), **sizes)
    rewrite(plain, path, metadata, tensors)
    plain.unlink()
    return path


def write_with_vocabulary(path, metadata):
    embedding = np.zeros((len(metadata["tokenizer.ggml.tokens"]), 64))
    absent = dict.fromkeys(f"tokenizer.ggml.{key}" for key in ("pre", "merges", "add_bos_token"))
    return write_model(path, absent | metadata, {"token_embd.weight": embedding, "output.weight": None})


def split(source, path, max_tensors=5):
    """The parts, as the package writes them."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=max_tensors)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-0*.gguf"))


def ggml_keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _train(pre_tokenizer, corpus, alphabet, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def byte_level_vocabulary(pre, added=(("<think>", USER_DEFINED), ("<|im_end|>", CONTROL))):
    """Its merges cross the borders of words, so that a wrong cut gives other tokens."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces, merges = _train(byte_level, texts(0, 1000), pre_tokenizers.ByteLevel.alphabet(), 1500)
    return ggml_keys(
        model="gpt2",
        pre=pre,
        tokens=["<unk>", "<s>", "</s>", *pieces, *(text for text, _ in added)],
        token_type=[CONTROL] * 3 + [NORMAL] * len(pieces) + [kind for _, kind in added],
        merges=list(map(" ".join, merges)),
        bos_token_id=1,
        eos_token_id=2,
    )


def sentencepiece_vocabulary(added=(("<think>", USER_DEFINED), ("<|im_end|>", CONTROL))):
    """Ids are not in the order of the scores, and emoji need the byte tokens."""
    corpus = [text.replace(" ", "▁").replace("🦙", "").replace("\n", "") for text in texts(0, 1000)]
    pieces, _ = _train(None, corpus, [], 900)
    scored = [(piece, -float(rank)) for rank, piece in enumerate(pieces)]
    random.Random(0).shuffle(scored)
    entries = [
        *[("<unk>", 0.0, UNKNOWN), ("<s>", 0.0, CONTROL), ("</s>", 0.0, CONTROL)],
        *((f"<0x{byte:02X}>", 0.0, BYTE) for byte in range(256)),
        *((piece, score, NORMAL) for piece, score in scored),
        *((text, -1000.0, kind) for text, kind in added),
    ]
    tokens, scores, types = map(list, zip(*entries, strict=True))
    return ggml_keys(
        model="llama", tokens=tokens, scores=scores, token_type=types, bos_token_id=1, eos_token_id=2
    )
