"""The text of a reply, for parsers that are generators: each reads as if all were there, and yields to wait.

No method looks ahead by more than a marker, or reads text twice. What one returns never depends on how much
text had come, so neither does any parser's result.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from detokenizer.incremental_detokenizer import partial_match_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_MAX_SPACE = 256
# Half of a surrogate pair, which decoded text never has.
_HIDDEN = "\udfff"


class Mismatch(Exception):
    """The text is not in the form that the parser reads, or ends too soon."""


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


class Reader:
    def __init__(self) -> None:
        self._text = ""
        # The same text, with each hidden character replaced.
        self._masked_text = ""
        self._position = 0
        self._has_ended = False
        self._is_cut = False
        # Parsers see the text up to the first of these markers, which is at `_limit` if `_is_limit_final`.
        self._fence: tuple[str, ...] = ()
        self._limit = 0
        self._is_limit_final = False
        self._recording: list[str] | None = None

    def feed(self, text: str, is_hidden: bool = False) -> None:
        masked_text = _HIDDEN * len(text) if is_hidden else text
        self._text = self._text[self._position :] + text
        self._masked_text = self._masked_text[self._position :] + masked_text
        self._position = 0
        self._find_limit()

    def end(self, is_cut: bool) -> None:
        self._has_ended = True
        self._is_cut = is_cut
        self._find_limit()

    @property
    def model_stopped_here(self) -> bool:
        return self._has_ended and not self._is_cut and self._position == len(self._text)

    @property
    def is_cut_here(self) -> bool:
        return self._is_cut and self._position == len(self._text)

    # Looking ahead

    def next_character(self) -> Reading[str]:
        """Without taking it. Empty at the end."""
        while self._position == self._limit:
            if self._is_limit_final:
                return ""
            yield
        return self._text[self._position]

    def at_end(self) -> Reading[bool]:
        return not (yield from self.next_character())

    def peek(self, *markers: str) -> Reading[str | None]:
        """The first of the markers that comes next."""
        for marker in markers:
            while not self._is_limit_final and self._has_only_start_of(marker):
                yield
            if self._text.startswith(marker, self._position, self._limit):
                return marker
        return None

    # Taking text

    def take(self, length: int = 1) -> str:
        """Only for text that was looked at."""
        start = self._position
        self._position += length
        if self._recording is not None:
            self._recording.append(self._masked_text[start : self._position])
        return self._text[start : self._position]

    def skip(self, *markers: str) -> Reading[str | None]:
        marker = yield from self.peek(*markers)
        return marker and self.take(len(marker))

    def expect(self, *markers: str) -> Reading[str]:
        if marker := (yield from self.skip(*markers)):
            return marker
        if any(map(self._has_only_start_of, markers)):
            self.take(self._limit - self._position)
        raise Mismatch

    def take_run(self, run: re.Pattern[str], max_length: int) -> Reading[str]:
        """`run` is a class of characters and a star."""
        text = ""
        while len(text) < max_length and not (yield from self.at_end()):
            end = min(self._limit, self._position + max_length - len(text))
            match = run.match(self._text, self._position, end)
            if not match or not match[0]:
                break
            text += self.take(len(match[0]))
        return text

    def take_space(self) -> Reading[str]:
        return self.take_run(_SPACE, _MAX_SPACE)

    def copy_run(self, run: re.Pattern[str], write: Write) -> Reading[str]:
        """Writes a run of any length as it comes. Returns the character after it, without taking that."""
        while character := (yield from self.next_character()):
            match = run.match(self._text, self._position, self._limit)
            if not match or not match[0]:
                break
            write(self.take(len(match[0])))
        return character

    def copy_until(
        self, markers: tuple[str, ...], write: Write, with_hidden: bool = False
    ) -> Reading[str | None]:
        """Writes text as it comes. Returns the marker that is then next, without taking it."""
        while True:
            start = self._position
            end, marker = self._find(markers, self._limit, self._is_limit_final)
            if end > start:
                text = self.take(end - start)
                write(text if with_hidden else self._masked_text[start:end].replace(_HIDDEN, ""))
            if marker or self._is_limit_final:
                return marker
            yield

    def before(self, markers: tuple[str, ...], reading: Reading[None]) -> Reading[None]:
        """Runs a parser for which the text ends at the first of the markers."""
        outer_fence = self._fence
        self._fence += markers
        self._find_limit()
        yield from reading
        self._fence = outer_fence
        self._find_limit()

    # Keeping what may turn out not to be a call

    def start_recording(self) -> None:
        self._recording = []

    def stop_recording(self) -> str:
        """What was taken since the start, less what is hidden."""
        recording, self._recording = self._recording, None
        return "".join(recording or ()).replace(_HIDDEN, "")

    def _has_only_start_of(self, marker: str) -> bool:
        is_shorter = self._limit - self._position < len(marker)
        return is_shorter and marker.startswith(self._text[self._position : self._limit])

    def _find_limit(self) -> None:
        self._limit, marker = self._find(self._fence, len(self._text), self._has_ended)
        self._is_limit_final = self._has_ended or marker is not None

    def _find(self, markers: tuple[str, ...], end: int, is_final: bool) -> tuple[int, str | None]:
        """Where the first marker is, or else where the text may be beginning one."""
        if markers and (match := _any_of(markers).search(self._text, self._position, end)):
            return match.start(), match[0]
        if is_final or not markers:
            return end, None
        text = self._text[self._position : end]
        return self._position + min(partial_match_start(text, marker) for marker in markers), None
