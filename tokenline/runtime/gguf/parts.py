"""The names of the parts of a split GGUF file."""

import re
from pathlib import Path

from tokenline.errors import StartupError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)


def part_names(name: str) -> list[str]:
    """All the parts, in order, given any of them. A file that is not split is its only part."""
    match = _PART.fullmatch(name)
    if not match or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{count:05}{match['suffix']}" for n in range(1, count + 1)]


def existing_parts(any_part: Path) -> tuple[Path, ...]:
    paths = tuple(any_part.with_name(name) for name in part_names(any_part.name))
    for path in paths:
        if not path.is_file():
            what = f"{path}, a part of a model in {len(paths)} files," if len(paths) > 1 else str(path)
            raise StartupError(f"The GGUF file {what} does not exist.")
        # aria2 and Ollama give a file its full length at once, so its size does not show what is missing.
        if path.name.endswith("-partial") or Path(f"{path}.aria2").exists():
            raise StartupError(f"The GGUF file {path} has not finished downloading. Resume the download.")
    return paths


def stem(name: str) -> str:
    """Without the part's number and the extension."""
    match = _PART.fullmatch(name)
    return match["stem"] if match else name[: -len(".gguf")]
