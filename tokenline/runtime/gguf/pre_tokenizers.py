"""What each `tokenizer.ggml.pre` stands for. A GGUF file has only this name for how text is cut into words.

The patterns are the source models' own, where llama.cpp's regex engine has to approximate them.
"""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_SEED_CODER = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _DIGIT,
)


def _gpt4(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # Whether a word that is a token becomes that token, whatever the merges would make of it.
    ignore_merges: bool = False
    # These two hold where the file does not say.
    nfc: bool = False
    add_bos: bool = False


_LLAMA3 = (_gpt4(_THREE_DIGITS),)
_BY_NAMES = {
    ("gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling"): PreTokenizer(
        (_GPT2,)
    ),
    ("olmo", "mpt"): PreTokenizer((_GPT2,), nfc=True),
    ("smollm", "refact", "starcoder", "minerva-7b", "mellum2"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"): PreTokenizer(
        _LLAMA3, ignore_merges=True, add_bos=True
    ),
    # The first is Llama 3's vocabulary without a BOS, as SmolLM3 has it.
    ("smaug-bpe", "glm4", "glm5"): PreTokenizer(_LLAMA3, ignore_merges=True),
    ("dbrx", "chatglm-bpe"): PreTokenizer(_LLAMA3),
    ("minicpm5",): PreTokenizer((_THREE_DIGITS, _gpt4(r"\p{N}+")), ignore_merges=True),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_gpt4(_DIGIT),), nfc=True),
    ("megrez", "kormo"): PreTokenizer((_gpt4(_DIGIT),)),
    ("qwen35",): PreTokenizer((_QWEN35,), nfc=True),
    ("seed-coder",): PreTokenizer((_SEED_CODER,)),
    ("deepseek-coder",): PreTokenizer(_DEEPSEEK_CODER),
    ("tekken", "pixtral"): PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, add_bos=True),
    ("tekken-num3",): PreTokenizer((_by_case(_THOUSANDS),), ignore_merges=True, add_bos=True),
    ("gpt-4o", "llama4"): PreTokenizer((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names}
