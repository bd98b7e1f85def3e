"""Reads tokenizer.json with what the files beside it add, for stages that do not load Transformers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers

from tokenline.errors import StartupError
from tokenline.runtime.model_files import read_json

# In the order in which Transformers gives ids to those that the vocabulary lacks.
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
    try:
        tokenizer.add_tokens(_tokens_to_add(tokenizer, path.parent))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(
            f"A token is malformed in the tokenizer_config.json, special_tokens_map.json or "
            f"added_tokens.json in {path.parent}: {error!r}"
        ) from error
    fix_mistral_regex(tokenizer, path.parent)
    return tokenizer


def fix_mistral_regex(tokenizer: Tokenizer, folder: Path) -> None:
    """Transformers 4 converted Mistral's Tekken tokenizers with another model's pattern for words.

    Its own `fix_mistral_regex=True` crashes in 5.3, and also rewrites tokenizers that are not Tekken.
    """
    config, steps = read_json(folder / "config.json"), tokenizer.pre_tokenizer
    is_tekken = tokenizer.id_to_token(3) == "[INST]" and tokenizer.get_vocab_size() > 100_000
    is_old = str(config.get("transformers_version") or "4.").startswith("4.")
    is_wanted = read_json(folder / "tokenizer_config.json").get("fix_mistral_regex") is not False
    first_step = next(iter(steps), None) if isinstance(steps, pre_tokenizers.Sequence) else None
    has_pattern = isinstance(first_step, pre_tokenizers.Split)
    if is_tekken and is_old and is_wanted and has_pattern and config.get("model_type") in _MISTRAL_TYPES:
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), "isolated")


def _tokens_to_add(tokenizer: Tokenizer, folder: Path) -> list[AddedToken]:
    """As in Transformers, a listed id only sets the order: a new token gets the next one that is free."""
    config = _with_extra_tokens(read_json(folder / "tokenizer_config.json"))
    in_file: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
    if "added_tokens_decoder" in config:
        listed = {int(token_id): _token(entry) for token_id, entry in config["added_tokens_decoder"].items()}
    else:
        config |= read_json(folder / "special_tokens_map.json")
        special = {_token(entry).content for entry in _special_tokens(config)}
        listed = {
            token_id: AddedToken(text, special=text in special, normalized=text not in special)
            for text, token_id in read_json(folder / "added_tokens.json").items()
            if token_id not in in_file
        }
    unchanged = set(map(repr, in_file.values()))
    tokens = [token for _, token in sorted(listed.items()) if repr(token) not in unchanged]
    named = {_token(entry).content for entry in _named_tokens(config)}
    for token in tokens:
        token.special = token.special or token.content in named
    known = {token.content for token in [*in_file.values(), *tokens]}
    special_texts = (_token(entry).content for entry in _special_tokens(_with_extra_tokens(config)))
    return tokens + [AddedToken(text, special=True) for text in special_texts if text not in known]


def _with_extra_tokens(config: dict[str, Any]) -> dict[str, Any]:
    """`additional_special_tokens` is the older name of `extra_special_tokens`."""
    if not config.get("extra_special_tokens"):
        return config | {"extra_special_tokens": config.get("additional_special_tokens")}
    return config


def _named_tokens(config: dict[str, Any]) -> Iterator[Any]:
    yield from (config[name] for name in _NAMED_TOKENS if config.get(name))
    for name, entry in config.items():
        if name.endswith("_token") and name not in _NAMED_TOKENS and isinstance(entry, str):
            yield entry
    if isinstance(config.get("extra_special_tokens"), dict):
        yield from config["extra_special_tokens"].values()


def _special_tokens(config: dict[str, Any]) -> Iterator[Any]:
    yield from _named_tokens(config)
    if isinstance(config.get("extra_special_tokens"), list):
        yield from config["extra_special_tokens"]


def _token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry)
    return AddedToken(entry["content"], **{name: entry[name] for name in _TOKEN_OPTIONS if name in entry})
