"""Finds the JSON objects in a file: one to a line, pretty-printed, or the items of an array.

Brackets and commas between objects are read as blanks. So all those layouts are one, and an object that
is broken spoils only its own lines.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Files that were joined have a BOM at the start of each part, and may have padding or DOS's end mark.
_BETWEEN_OBJECTS = re.compile(r"(?:[\[\],\ufeff\0\x1a]|[^\S\n])*+")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Entry:
    """An object, or else what is wrong with the text in its place."""

    line_number: int
    content: dict[str, Any] | None = None
    problem: str = ""


class _NotAnObject(ValueError):
    pass


def read_entries(text: str) -> Iterator[Entry]:
    lines = re.split(r"\r\n|\r|\n", text)
    start = 0
    while start < len(lines):
        try:
            entries, end = _read_block(lines, start, len(lines))
        except (ValueError, RecursionError):
            end = _end_of_broken_block(lines, start)
            entries = [Entry(start + 1, problem=_describe_problem(lines, start, end))]
        yield from entries
        start = end


def _read_block(lines: list[str], start: int, limit: int) -> tuple[list[Entry], int]:
    """The objects up to the first line break that is outside any, and the index of the next line."""
    num_lines = 1
    while True:
        # Not the whole file: each error would cost a pass over it.
        end = min(start + num_lines, limit)
        text = "\n".join(lines[start:end])
        try:
            return _decode_block(text, start + 1)
        except json.JSONDecodeError as error:
            needs_more_lines = error.pos == len(text)
            if not needs_more_lines or end == limit:
                raise
        num_lines *= 2


def _decode_block(text: str, line_number: int) -> tuple[list[Entry], int]:
    """Also gives the number of the block's last line."""
    entries = []
    position = _skip_blanks(text, 0)
    while position < len(text) and text[position] != "\n":
        content, end = _DECODER.raw_decode(text, position)
        source = text[position:end]
        # Raises for bytes that were not UTF-8.
        source.encode()
        if not isinstance(content, dict):
            raise _NotAnObject
        entries.append(Entry(line_number, content))
        line_number += source.count("\n")
        position = _skip_blanks(text, end)
    return entries, line_number


def _skip_blanks(text: str, position: int) -> int:
    match = _BETWEEN_OBJECTS.match(text, position)
    assert match is not None, "the pattern matches the empty string"
    return match.end()


def _end_of_broken_block(lines: list[str], start: int) -> int:
    """Goes by the layout, since the brackets cannot be trusted."""
    if not lines[start].rstrip().endswith(("{", "[", ",")):
        return start + 1
    indent = _indent(lines[start])
    end = start + 1
    for index in range(start + 1, len(lines)):
        line = lines[index]
        if not line.strip():
            continue
        if _indent(line) <= indent and not line.lstrip().startswith(("}", "]", '"')):
            break
        end = index + 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _describe_problem(lines: list[str], start: int, end: int) -> str:
    """Reads the block on its own, so that the place of an error is inside it."""
    is_one_line = end == start + 1
    problem = "It is not valid JSON."
    try:
        _read_block(lines, start, end)
    except UnicodeError:
        problem = "It is not UTF-8. Save the file as UTF-8 or UTF-16."
    except _NotAnObject:
        problem = "Each request must be one JSON object."
    except json.JSONDecodeError as error:
        line = "" if is_one_line else f"line {start + error.lineno}, "
        problem = f"It is not valid JSON ({error.msg.removesuffix(' at')} at {line}column {error.colno})."
    except (ValueError, RecursionError):
        problem = "It is nested too deep, or has a number that is too long."
    return problem if is_one_line else f"{problem} Nothing in lines {start + 1} to {end} was run."
