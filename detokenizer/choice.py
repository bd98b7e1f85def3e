"""Makes the `token` events of one choice."""

from collections.abc import Sequence

from detokenizer.output_parser import MARKERS, OutputParser
from detokenizer.text import TextStream
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.request import Job


class ChoiceWriter:
    def __init__(
        self, request_id: str, index: int, job: Job, vocabulary: Vocabulary, logged: Sequence[int]
    ) -> None:
        sampling = self._sampling = job.sampling
        self.position = 0
        self.finished = False
        self._index = index
        self._vocabulary = vocabulary
        self._text = TextStream(sampling.stop, sampling.include_stop_str_in_output)
        self._echoed = len(job.prompts[index // (sampling.best_of or sampling.n)]) if sampling.echo else 0
        self._echo = TextStream((), False)
        self._markup = job.output_parser and OutputParser(job.output_parser, f"{request_id} {index}")
        # Replaying what is logged leaves the same text held back as the first time.
        for token in logged:
            self._advance(token, None)

    def write(
        self, token: int, logprob: float | None, top: Sequence[tuple[int, float]], finish_reason: str | None
    ) -> Event:
        event: Event = {"type": "token", "choice": self._index, "token_id": token, "logprob": logprob}
        event |= self._advance(token, finish_reason)
        if self._sampling.top_logprobs is not None:
            event |= self._spelling(token)
            event["top_logprobs"] = [
                {"token_id": other, "logprob": value} | self._spelling(other) for other, value in top
            ]
        self.finished = "finish_reason" in event
        return event

    def _spelling(self, token: int) -> Event:
        spelling: Event = {"bytes": list(self._vocabulary.piece(token))}
        return spelling | {"special": True} if token in self._vocabulary.special else spelling

    def _advance(self, token: int, reason: str | None) -> Event:
        sampling, markup = self._sampling, self._markup
        self.position += 1
        piece = self._vocabulary.piece(token)
        hidden = sampling.skip_special_tokens and token in self._vocabulary.special
        if (hidden and not (markup and piece in MARKERS)) or (
            reason == "stop" and not sampling.include_stop_str_in_output
        ):
            piece = b""
        if self.position <= self._echoed:
            fields: Event = {"text": self._echo.push(piece, self.position == self._echoed)[0], "prompt": True}
            return fields | {"finish_reason": reason} if reason else fields

        may_stop = self.position - self._echoed > sampling.min_tokens
        text, stop = self._text.push(piece, reason is not None, may_stop)
        fields = markup.push(text, reason is not None or stop is not None) if markup else {"text": text}
        if stop is not None or (reason == "stop" and token in sampling.stop_token_ids):
            reason, fields["stop_reason"] = "stop", token if stop is None else stop
        if markup and markup.calls and (reason == "stop" or markup.finished):
            reason = "tool_calls"
        if reason:
            fields["finish_reason"] = reason
        return fields
