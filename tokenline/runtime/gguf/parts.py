"""The names of the parts of a split GGUF file."""

import re

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)


def part_names(name: str) -> list[str]:
    """All the parts, in order, given any of them. A file that is not split is its only part."""
    match = _PART.fullmatch(name)
    if not match or not (count := int(match["count"])):
        return [name]
    return [f"{match['stem']}-{n:05}-of-{count:05}{match['suffix']}" for n in range(1, count + 1)]


def stem(name: str) -> str:
    """Without the part's number and the extension."""
    match = _PART.fullmatch(name)
    return match["stem"] if match else name[: -len(".gguf")]
