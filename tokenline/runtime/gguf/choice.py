"""Picks one model by its type, such as Q4_K_M, from the names of the files in a repository or a folder."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tokenline.errors import StartupError
from tokenline.runtime.gguf.parts import part_names, stem

_TYPE = re.compile(
    r"(?:^|(?<=[-._/]))(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?=[-./]|$)",
    re.IGNORECASE,
)
# Vision projectors, importance matrices and draft models lie beside the models, and have types too.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^(?:mtp|dflash|eagle3)-", re.IGNORECASE)


def type_of(name: str) -> str:
    """Empty if neither the file's name nor its folder's says."""
    found: list[str] = _TYPE.findall(stem(name))
    return found[-1].upper() if found else ""


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    return [name for name in _first_parts(names) if not _NOT_A_MODEL.search(PurePosixPath(name).name)]


def matches(names: Iterable[str], wanted: str) -> list[str]:
    """By a file's name; or by the whole type; or by any words of a name, as Q4_K_XL is of UD-Q4_K_XL."""
    names = list(names)
    as_file = part_names(wanted)[0]
    by_name = [name for name in _first_parts(names) if name == as_file]
    models = models_among(names)
    by_type = [name for name in models if type_of(name) == wanted.upper()]
    words = re.compile(rf"(?:^|[-./]){re.escape(wanted)}(?:[-./]|$)", re.IGNORECASE)
    return by_name or by_type or [name for name in models if words.search(name)]


def choose(names: Iterable[str], wanted: str, source: str) -> str:
    """The first part of the one model that matches."""
    names = list(names)
    found = matches(names, wanted)
    if len(found) == 1:
        return found[0]
    if found:
        raise StartupError(
            f"{source}:{wanted} could be any of {', '.join(found)}. Name one, as in {source}:{found[0]}"
        )
    if models := models_among(names):
        raise StartupError(f"{source} has no {wanted}. {advice(models, source)}")
    raise StartupError(f"{source} has no GGUF models, so it cannot go with :{wanted}.")


def advice(models: list[str], source: str) -> str:
    types = [type_of(name) for name in models]
    choices = sorted(
        type_ if type_ and types.count(type_) == 1 else name
        for name, type_ in zip(models, types, strict=True)
    )
    example = "Q4_K_M" if "Q4_K_M" in choices else choices[0]
    return f"Choose from {', '.join(choices)}, as in --model {source}:{example}"


def _first_parts(names: Iterable[str]) -> list[str]:
    """Of a model that is there both whole and split, only the whole one."""
    firsts = {part_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    whole = {stem(name) for name in firsts if len(part_names(name)) == 1}
    return sorted(name for name in firsts if len(part_names(name)) == 1 or stem(name) not in whole)
