"""Turns one choice's bytes into text that never has to be taken back, and finds its stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Sequence


class IncrementalDetokenizer:
    """Holds back only an unfinished character, and what may be the start of a stop string."""

    def __init__(self, stop_strings: Sequence[str] = (), include_stop_str: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_checker = StopChecker(stop_strings, include_stop_str)

    def update(self, piece: bytes, is_last: bool, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now certain, and the stop string if one was met."""
        return self._stop_checker.update(self._decoder.decode(piece, is_last), is_last, may_stop)


class StopChecker:
    def __init__(self, stop_strings: Sequence[str], include_stop_str: bool) -> None:
        self.set_stop_strings(stop_strings)
        self._include_stop_str = include_stop_str
        # The end of the text that may begin a stop string. Already sent, if stop strings are included.
        self._buffer = ""

    def set_stop_strings(self, stop_strings: Iterable[str]) -> None:
        self._stop_strings = tuple(sorted(stop_strings))

    def update(self, new_text: str, is_last: bool, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now certain, and the stop string if one was met."""
        if not self._stop_strings:
            return new_text, None
        num_buffered = len(self._buffer)
        text = self._buffer + new_text
        if may_stop and (match := self._find_stop_string(text, num_buffered)):
            end, start, stop_string = match
            if self._include_stop_str:
                return text[num_buffered:end], stop_string
            return text[:start], stop_string
        num_certain = len(text) if is_last else self._partial_match_start(text)
        self._buffer = text[num_certain:]
        if self._include_stop_str:
            return new_text, None
        return text[:num_certain], None

    def _find_stop_string(self, text: str, num_buffered: int) -> tuple[int, int, str] | None:
        """The end, start and text of the match that ends first, which no cut between tokens can change."""
        for end in range(num_buffered + 1, len(text) + 1):
            if text.endswith(self._stop_strings, 0, end):
                longest = max((stop for stop in self._stop_strings if text.endswith(stop, 0, end)), key=len)
                return end, end - len(longest), longest
        return None

    def _partial_match_start(self, text: str) -> int:
        """Each character that this rules out leaves the buffer, so over a reply it is tried only once."""
        for start in range(len(text)):
            ending = text[start:]
            # In sorted order, the strings that begin with it come right after it.
            index = bisect_right(self._stop_strings, ending)
            if index < len(self._stop_strings) and self._stop_strings[index].startswith(ending):
                return start
        return len(text)


def partial_match_start(text: str, target: str) -> int:
    """Where the end of `text` begins to look like a short `target`; its length if nowhere."""
    start = text.find(target[0], max(0, len(text) - len(target) + 1))
    while start >= 0 and not target.startswith(text[start:]):
        start = text.find(target[0], start + 1)
    return len(text) if start < 0 else start
