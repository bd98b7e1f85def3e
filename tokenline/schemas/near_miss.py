"""Finds the field that a client meant by a name that is not known."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from functools import cache, lru_cache

from tokenline.schemas.limits import MAX_FIELD_NAME_CHARACTERS

# One letter turns a shorter name into another word: `seed` and `speed`, `top_k` and `top_n`.
_MIN_LETTERS_FOR_ONE_SLIP = 5
_MIN_LETTERS_FOR_SEVERAL_SLIPS = 10
_MIN_SIMILARITY = 0.85
# Other servers' fields, which only look like misspellings of `model`.
_REAL_NAMES = frozenset({"mode", "models"})
# What servers call one setting. To ignore any of these would change the result.
_SYNONYMS = (
    ("max_tokens", "max_new_tokens", "max_output_tokens", "max_length", "n_predict", "num_predict"),
    ("min_tokens", "min_new_tokens", "min_length"),
    ("temperature", "temp"),
    ("repetition_penalty", "repeat_penalty", "rep_pen"),
    ("typical_p", "typical", "typ_p"),
    ("stop", "stop_sequences", "stop_sequence", "stop_words", "stopping_strings"),
    ("seed", "random_seed", "sampling_seed"),
    ("beam_width", "num_beams"),
    ("n", "num_return_sequences"),
    ("truncate_prompt_tokens", "truncate"),
    ("ignore_eos", "ban_eos_token"),
    ("guided_json", "json_schema", "schema"),
    ("guided_regex", "regex"),
    ("guided_grammar", "grammar", "ebnf"),
)
_SYNONYMS_OF = {name: group for group in _SYNONYMS for name in group}


def synonym(name: str, known_names: Collection[str]) -> str | None:
    """The known name for what another server calls `name`."""
    return next((other for other in _SYNONYMS_OF.get(name, ()) if other in known_names), None)


def near_miss(name: str, known_names: frozenset[str]) -> str | None:
    """The known name that this is probably a misspelling of."""
    if len(name) > MAX_FIELD_NAME_CHARACTERS or name in _REAL_NAMES:
        return None
    return _closest(_letters(name), known_names)


# A client sends the same names with every request.
@lru_cache(maxsize=1024)
def _closest(written: str, known_names: frozenset[str]) -> str | None:
    names_by_letters = _by_letters(known_names)
    if written in names_by_letters:
        return names_by_letters[written]
    candidates = _with_like_letters(written, known_names)
    for letters in candidates:
        if _is_one_slip(written, letters):
            return names_by_letters[letters]
    long_names = [letters for letters in candidates if len(letters) >= _MIN_LETTERS_FOR_SEVERAL_SLIPS]
    matches = get_close_matches(written, long_names, 1, _MIN_SIMILARITY)
    return names_by_letters[matches[0]] if matches else None


def _with_like_letters(written: str, known_names: frozenset[str]) -> list[str]:
    """A quick sieve, since a small body can have many names: a letter that only one word has is a slip."""
    written_set = frozenset(written)
    return [
        letters
        for letters, letter_set in _letter_sets(known_names)
        if len(written_set ^ letter_set) <= max(2, (1 - _MIN_SIMILARITY) * (len(written) + len(letters)))
    ]


@cache
def _letter_sets(names: frozenset[str]) -> list[tuple[str, frozenset[str]]]:
    return [(letters, frozenset(letters)) for letters in _by_letters(names)]


@cache
def _by_letters(names: frozenset[str]) -> dict[str, str]:
    return {_letters(name): name for name in sorted(names)}


def _letters(name: str) -> str:
    """The same for `top_p`, `topP` and `top-p`."""
    return re.sub(r"[-_ ]", "", name.lower())


def _is_one_slip(written: str, known: str) -> bool:
    if len(known) == 1 or abs(len(written) - len(known)) > 1:
        return False
    if written == known + "s" or _undoubled(written) == _undoubled(known):
        return True
    shorter = min(len(written), len(known))
    start = next((index for index in range(shorter) if written[index] != known[index]), shorter)
    written_rest, known_rest = written[start:], known[start:]
    has_swapped_pair = written_rest[:2] == known_rest[:2][::-1] and written_rest[2:] == known_rest[2:]
    has_one_wrong_letter = (
        known_rest[1:] in (written_rest, written_rest[1:]) or known_rest == written_rest[1:]
    )
    return has_swapped_pair or (has_one_wrong_letter and len(known) >= _MIN_LETTERS_FOR_ONE_SLIP)


def _undoubled(letters: str) -> str:
    return re.sub(r"(.)\1+", r"\1", letters)
