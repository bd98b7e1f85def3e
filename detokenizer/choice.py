"""Makes the `token` events of one choice."""

from collections.abc import Sequence

from detokenizer.text import TextStream
from detokenizer.vocabulary import Vocabulary
from tokenline.events import Event
from tokenline.request import Sampling


class ChoiceWriter:
    def __init__(self, index: int, sampling: Sampling, vocabulary: Vocabulary, logged: Sequence[int]) -> None:
        self.position = 0
        self.finished = False
        self._index = index
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._text = TextStream(sampling.stop, sampling.include_stop_str_in_output)
        # Replaying what is logged leaves the same text held back as the first time.
        for token in logged:
            self._advance(token, None)

    def write(
        self, token: int, logprob: float, top: Sequence[tuple[int, float]], finish_reason: str | None
    ) -> Event:
        text, stop = self._advance(token, finish_reason)
        event: Event = {
            "type": "token",
            "choice": self._index,
            "token_id": token,
            "text": text,
            "logprob": logprob,
        }
        if self._sampling.top_logprobs is not None:
            piece = self._vocabulary.piece
            event["bytes"] = list(piece(token))
            event["top_logprobs"] = [
                {"token_id": other, "logprob": value, "bytes": list(piece(other))} for other, value in top
            ]
        if stop is not None or finish_reason == "stop":
            event |= {"finish_reason": "stop", "stop_reason": token if stop is None else stop}
        elif finish_reason:
            event["finish_reason"] = finish_reason
        self.finished = "finish_reason" in event
        return event

    def _advance(self, token: int, finish_reason: str | None) -> tuple[str, str | None]:
        sampling = self._sampling
        self.position += 1
        hidden = (finish_reason == "stop" and not sampling.include_stop_str_in_output) or (
            sampling.skip_special_tokens and token in self._vocabulary.special
        )
        piece = b"" if hidden else self._vocabulary.piece(token)
        return self._text.push(piece, finish_reason is not None, self.position > sampling.min_tokens)
