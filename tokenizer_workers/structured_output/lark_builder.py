"""Collects the rules of a Lark grammar, for a vocabulary in which a marker may be a token or plain text.

llguidance's lexer is greedy and never backs up. So text that could also be the start of something else must
be one terminal with whatever tells the two apart, which is what `sequence` makes of it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

# One fixed spacing, or a model can spend its whole budget on whitespace.
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# In its own format for calls, a model may be used to either.
OPTIONAL_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Terminal:
    """A regular expression in Lark's syntax."""

    expression: str


# A string is a marker or other literal text.
Part = str | Terminal


def regex(pattern: str) -> Terminal:
    def escape(match: re.Match[str]) -> str:
        return {"/": r"\/", "\n": r"\n", "\r": r"\r"}.get(match[0], match[0])

    return Terminal("/" + re.sub(r"\\.|[/\n\r]", escape, pattern) + "/")


ANY_TEXT = regex("(?s:.*)")
SPACE = regex(r"[ \n]{0,4}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _expression(part: Part) -> str:
    return literal(part) if isinstance(part, str) else part.expression


def concatenation(*parts: Part) -> Terminal:
    return Terminal("(" + " ".join(map(_expression, parts)) + ")")


def one_of(parts: Iterable[Part]) -> Terminal:
    return Terminal("(" + " | ".join(map(_expression, parts)) + ")")


def all_of(parts: Iterable[Part]) -> Terminal:
    return Terminal("(" + " & ".join(map(_expression, parts)) + ")")


def not_starting_with(text: Terminal, starts: Iterable[Part]) -> Terminal:
    starts = list(starts)
    if not starts:
        return text
    return Terminal(f"({text.expression} & ~{concatenation(one_of(starts), ANY_TEXT).expression})")


def without(text: Terminal, markers: Iterable[str]) -> Terminal:
    """A parser reads text, so it would take a marker that is spelled out for the marker's token."""
    markers = list(markers)
    return not_starting_with(text, [concatenation(ANY_TEXT, one_of(markers))]) if markers else text


def json_expression(schema: dict[str, Any], spacing: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': spacing})}"


class LarkBuilder:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those that llguidance never takes for text."""
        self.num_characters = 0
        self._special_tokens = special_tokens
        self._bodies: dict[str, str] = {}
        self._names_by_body: dict[tuple[str, str], str] = {}

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(alternatives))

    def terminal(self, *parts: Part) -> Terminal:
        return Terminal(self._named("TEXT", " ".join(map(_expression, parts))))

    def reserve(self) -> str:
        """The name of a rule that will refer to itself."""
        name = f"rule_{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body
        self.num_characters += len(body)

    def sequence(self, *parts: Part) -> str:
        """Each marker as its token if it has one, and all between as one terminal."""
        symbols = []
        for is_token, run in groupby(filter(None, parts), self._special_tokens.__contains__):
            if is_token:
                symbols += [f"<[{self._special_tokens[str(marker)]}]>" for marker in run]
            else:
                symbols.append(self.terminal(*run).expression)
        return " ".join(symbols)

    def lexemes(self, *parts: Part) -> str:
        """Each part by itself, as JSON is cut, for text that begins as a JSON answer might."""
        return " ".join(map(self.sequence, parts))

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items())])

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names_by_body:
            name = self._names_by_body[kind, body] = f"{kind}_{len(self._bodies)}"
            self.define(name, body)
        return self._names_by_body[kind, body]
