"""Turns one choice's bytes into text that never has to be taken back."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back only an unfinished character, and what may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # The end of the text that may begin a stop string. Already sent, if stops are kept.
        self._held = ""

    def push(self, piece: bytes, last: bool, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now certain, and the stop string if one was met."""
        fresh = self._decoder.decode(piece, last)
        if not self._stops:
            return fresh, None
        old, text = len(self._held), self._held + fresh
        if may_stop:
            # The one that ends first, so that it does not matter where tokens are cut.
            matches = [
                (start + len(stop), start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start, stop = min(matches)
                return text[old:end] if self._keep_stop else text[:start], stop
        certain = len(text) if last else min(possible_start(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return fresh if self._keep_stop else text[:certain], None


def possible_start(text: str, stop: str) -> int:
    """Where the end of `text` begins to look like `stop`; its length if nowhere."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
