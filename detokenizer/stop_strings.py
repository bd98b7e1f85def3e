"""Finds stop strings in a reply's content, also those that spell special tokens which the text leaves out."""

from detokenizer.incremental_detokenizer import StopChecker
from tokenline.protocol.request import SamplingParams

# Halves of surrogate pairs, which decoded text never has.
_STAND_INS = range(0xD800, 0xDC00)
_WITHOUT_STAND_INS = dict.fromkeys(_STAND_INS)


class StopStrings:
    """One character stands in for such a token, in the text and in a second spelling of the stop string."""

    def __init__(self, sampling: SamplingParams) -> None:
        self._checker = StopChecker(sampling.stop, sampling.include_stop_str_in_output)
        self._stop_strings = sampling.stop
        self._by_spelling = {stop: stop for stop in sampling.stop}
        self._stand_ins: dict[str, str] = {}

    def stand_in(self, special_token: str) -> str:
        """What to put in the text for a token that is left out. Empty if no stop string has it."""
        is_new = special_token not in self._stand_ins and len(self._stand_ins) < len(_STAND_INS)
        if is_new and any(special_token in stop for stop in self._stop_strings):
            stand_in = self._stand_ins[special_token] = chr(_STAND_INS[len(self._stand_ins)])
            self._by_spelling = {
                spelling.replace(special_token, stand_in): stop
                for spelling, stop in self._by_spelling.items()
            }
            self._checker.set_stop_strings({*self._stop_strings, *self._by_spelling})
        return self._stand_ins.get(special_token, "")

    def without_stand_ins(self, text: str) -> str:
        return text.translate(_WITHOUT_STAND_INS) if self._stand_ins else text

    def update(self, text: str, is_last: bool, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is now certain, and the stop string if one was met."""
        text, spelling = self._checker.update(text, is_last, may_stop)
        return self.without_stand_ins(text), spelling and self._by_spelling.get(spelling, spelling)
