"""Makes a tokenizer.json from the vocabulary in a GGUF file."""

from collections import Counter
from typing import Any

from gguf.constants import TokenType

from tokenline.runtime.gguf.pre_tokenizers import PRE_TOKENIZERS
from tokenline.runtime.gguf.vocabulary import GgufVocabulary

Json = dict[str, Any]

_SPACE = "▁"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# Phi-3's other added tokens swallow the whitespace after them, which GGUF has no key for.
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_json(vocabulary: GgufVocabulary) -> Json:
    if not vocabulary.tokens:
        raise vocabulary.unusable("has no tokens")
    if vocabulary.model not in ("gpt2", "llama", "gemma4"):
        raise vocabulary.unusable(f"has `tokenizer.ggml.model` {vocabulary.model!r}, which is not supported")
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        if vocabulary.get(key, bool):
            raise vocabulary.unusable(f"sets `tokenizer.ggml.{key}`, which is not supported")
    tokens = _tokens(vocabulary)
    added = [token_id for token_id in range(len(tokens)) if vocabulary.is_added(token_id)]
    # Added tokens at the end stay out of the model's own, or their text would be taken for byte-level.
    num_own = max(set(range(len(tokens))).difference(added), default=-1) + 1
    ids = {text: token_id for token_id, text in enumerate(tokens[:num_own])}
    is_byte_level = vocabulary.model == "gpt2" and not _is_gemma4(vocabulary)
    steps = _byte_level(vocabulary) if is_byte_level else _sentencepiece(vocabulary, ids)
    merges = _merges_by_score(vocabulary, ids) if vocabulary.model == "llama" else _merges(vocabulary, ids)
    steps["model"] |= {"type": "BPE", "vocab": ids, "merges": merges}
    strips_space = _is_phi3(vocabulary)
    return steps | {
        "version": "1.0",
        "added_tokens": [
            {
                "id": token_id,
                "content": tokens[token_id],
                "single_word": False,
                "lstrip": False,
                "rstrip": strips_space and tokens[token_id] not in _PHI3_KEEPS_SPACE,
                "normalized": False,
                "special": vocabulary.is_special(token_id),
            }
            for token_id in added
        ],
        "post_processor": _post_processor(vocabulary, tokens),
    }


def adds_bos(vocabulary: GgufVocabulary) -> bool:
    stated = vocabulary.get("add_bos_token", bool)
    if vocabulary.id_of("bos") is None:
        return False
    # Early Gemma 4 files say no, and the model does not work without one.
    if _is_gemma4(vocabulary):
        return True
    if stated is not None:
        return stated
    return vocabulary.model == "llama" or PRE_TOKENIZERS[str(vocabulary.get("pre", str))].add_bos


def _is_gemma4(vocabulary: GgufVocabulary) -> bool:
    return vocabulary.model == "gemma4" or (vocabulary.model, vocabulary.get("pre", str)) == (
        "gpt2",
        "gemma4",
    )


def _is_phi3(vocabulary: GgufVocabulary) -> bool:
    names = (str(vocabulary.metadata.get(f"general.{key}")) for key in ("architecture", "name"))
    return vocabulary.model == "llama" and any("phi3" in name.lower().replace("-", "") for name in names)


def _tokens(vocabulary: GgufVocabulary) -> list[str]:
    """Without the fillers that the converter adds for an embedding's spare rows."""
    tokens = [text or f"[EMPTY_{token_id}]" for token_id, text in enumerate(vocabulary.tokens)]
    named = {vocabulary.id_of(role) for role in ("bos", "eos", "unknown", "padding")}
    while (last := len(tokens) - 1) >= 0 and tokens[last] == f"[PAD{last}]" and last not in named:
        tokens.pop()
    if len(set(tokens)) < len(tokens):
        raise vocabulary.damaged(f"it has the token {Counter(tokens).most_common(1)[0][0]!r} twice")
    try:
        "".join(tokens).encode()
    except UnicodeEncodeError:
        raise vocabulary.unusable("has tokens that are not UTF-8") from None
    return tokens


def _byte_level(vocabulary: GgufVocabulary) -> Json:
    name = vocabulary.get("pre", str)
    if name in (None, "", "default"):
        raise vocabulary.unusable("has no `tokenizer.ggml.pre` to say how text is cut into words")
    if name not in PRE_TOKENIZERS:
        raise vocabulary.unusable(f"has `tokenizer.ggml.pre` {name!r}, which Tokenline does not know")
    pre_tokenizer = PRE_TOKENIZERS[name]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    nfc = vocabulary.get("normalizer.nfc", bool)
    return {
        "normalizer": {"type": "NFC"} if nfc or (nfc is None and pre_tokenizer.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"ignore_merges": pre_tokenizer.ignore_merges},
    }


def _sentencepiece(vocabulary: GgufVocabulary, ids: dict[str, int]) -> Json:
    has_prefix = vocabulary.model == "llama" and vocabulary.get("add_space_prefix", bool) is not False
    scheme = vocabulary.get("metaspace.prepend_scheme", str) or ("always" if has_prefix else "never")
    if scheme not in ("always", "first", "never"):
        raise vocabulary.damaged(f"`tokenizer.ggml.metaspace.prepend_scheme` is {scheme!r}")
    normalizers: list[Json] = [{"type": "NFC"}] if vocabulary.get("normalizer.nfc", bool) else []
    if scheme == "always":
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown_id = vocabulary.id_of("unknown")
    unknown = vocabulary.tokens[unknown_id] if unknown_id is not None else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace if scheme == "first" else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": unknown if unknown in ids else None},
    }


def _merges(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    listed = vocabulary.array("merges", str)
    if not listed:
        raise vocabulary.damaged("it has no merges")
    trailing_added = set(vocabulary.tokens[len(ids) :])
    merges = []
    for merge in listed:
        # The first half may be a space.
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        # A merge with an added token can never apply, since that token is found first.
        elif trailing_added.isdisjoint((left, right, left + right)):
            raise vocabulary.damaged(f"the merge {merge!r} is not of two tokens into a third")
    return merges


def _merges_by_score(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a token, that with the best score first."""
    pieces = {
        text: token_id for text, token_id in ids.items() if vocabulary.types[token_id] == TokenType.NORMAL
    }
    scores: list[float] = vocabulary.array("scores", (float, int)) or [0.0] * len(ids)
    if len(scores) < len(ids):
        raise vocabulary.damaged("it has fewer scores than tokens")
    if len({scores[token_id] for token_id in pieces.values()}) == 1:
        # A file made from a tokenizer.json has no scores. Ids are in their order, but for runs of spaces.
        scores = [-token_id if text.strip(_SPACE) else -len(ids) for text, token_id in ids.items()]
    # An added token is looked for before spaces are rewritten, so only merges can make one that has the mark.
    marked = [
        text
        for text, token_id in ids.items()
        if _SPACE in text and vocabulary.types[token_id] == TokenType.USER_DEFINED
    ]
    merges = [
        (text[:cut], text[cut:])
        for text in [*pieces, *marked]
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    # Of equal scores the leftmost goes first, so a run of spaces grows from its start.
    return sorted(merges, key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))


def _post_processor(vocabulary: GgufVocabulary, tokens: list[str]) -> Json:
    bos = vocabulary.id_of("bos") if adds_bos(vocabulary) else None
    eos = vocabulary.id_of("eos") if vocabulary.get("add_eos_token", bool) else None
    used = {tokens[token_id]: token_id for token_id in (bos, eos) if token_id is not None}

    def marker(token_id: int | None) -> list[Json]:
        return [] if token_id is None else [{"SpecialToken": {"id": tokens[token_id], "type_id": 0}}]

    def template(sequence: str) -> list[Json]:
        return [*marker(bos), {"Sequence": {"id": sequence, "type_id": 0}}, *marker(eos)]

    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {text: {"id": text, "ids": [id_], "tokens": [text]} for text, id_ in used.items()},
    }
