"""Makes the `token` events of one choice."""

from collections.abc import Sequence

from detokenizer.incremental_detokenizer import IncrementalDetokenizer
from detokenizer.reply_text import ReplyText
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.request import Job


class ChoiceWriter:
    def __init__(self, request_id: str, index: int, job: Job, vocabulary: Vocabulary) -> None:
        sampling = job.sampling
        self.position = 0
        self.finished = False
        self._sampling = sampling
        self._index = index
        self._vocabulary = vocabulary
        self._reply = ReplyText(job, vocabulary, call_id_seed=f"{request_id} {index}")
        # With `echo`, the prompt's tokens come first. Stop strings do not apply to them.
        self._prompt_detokenizer = IncrementalDetokenizer()
        self._num_echoed_tokens = 0
        if sampling.echo:
            choices_per_prompt = sampling.best_of or sampling.n
            self._num_echoed_tokens = len(job.prompts[index // choices_per_prompt])

    def replay(self, logged_token: int) -> None:
        """Leaves the same text held back as when the token was written."""
        self._detokenize(logged_token, None)

    def write(
        self,
        token: int,
        logprob: float | None,
        top_logprobs: Sequence[tuple[int, float]],
        finish_reason: str | None,
    ) -> Event:
        """The event's top logprobs stay pairs, which take little room, until `expand_top_logprobs`."""
        event: Event = {"type": "token", "choice": self._index, "token_id": token, "logprob": logprob}
        event |= self._detokenize(token, finish_reason)
        if self._sampling.top_logprobs is not None:
            event |= _byte_fields(token, self._vocabulary)
            event["top_logprobs"] = top_logprobs
        self.finished = "finish_reason" in event
        return event

    def _detokenize(self, token: int, finish_reason: str | None) -> Event:
        """Moves on by one token, and returns the event's fields that depend on the text so far."""
        self.position += 1
        if self.position <= self._num_echoed_tokens:
            return self._echo(token, finish_reason)
        return self._reply.update(token, finish_reason)

    def _echo(self, token: int, finish_reason: str | None) -> Event:
        is_skipped = self._sampling.skip_special_tokens and token in self._vocabulary.special
        piece = b"" if is_skipped else self._vocabulary.piece(token)
        text, _ = self._prompt_detokenizer.update(piece, is_last=self.position == self._num_echoed_tokens)
        fields: Event = {"text": text, "prompt": True}
        if finish_reason:
            fields["finish_reason"] = finish_reason
        return fields


def expand_top_logprobs(event: Event, vocabulary: Vocabulary) -> None:
    if "top_logprobs" in event:
        event["top_logprobs"] = [
            {"token_id": token, "logprob": logprob} | _byte_fields(token, vocabulary)
            for token, logprob in event["top_logprobs"]
        ]


def _byte_fields(token: int, vocabulary: Vocabulary) -> Event:
    fields: Event = {"bytes": list(vocabulary.piece(token))}
    if token in vocabulary.special:
        fields["special"] = True
    return fields
