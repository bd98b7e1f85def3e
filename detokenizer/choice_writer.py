"""Makes the `token` events of one choice."""

from collections.abc import Sequence

from detokenizer.incremental_detokenizer import IncrementalDetokenizer
from detokenizer.logprobs import byte_fields, ranked_tokens
from detokenizer.reply_text import ReplyText
from detokenizer.text_offsets import TextOffsets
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
        # A scored prompt's tokens come first. Stop strings do not apply to them.
        self._num_prompt_tokens = 0
        self._prompt_text = None
        if job.scores_prompt(index):
            prompt_index = index // (sampling.best_of or sampling.n)
            self._num_prompt_tokens = len(job.prompts[prompt_index])
            self._prompt_text = job.prompt_texts.get(prompt_index)
        self._prompt_detokenizer = IncrementalDetokenizer()
        self._echoes_special_tokens = job.text_rules >= 2 or not sampling.skip_special_tokens
        # A parser takes markup out of the text, and no reply that has one has offsets.
        has_offsets = job.text_rules >= 2 and sampling.top_logprobs is not None and not job.output_parser
        self._offsets = TextOffsets() if has_offsets else None

    def replay(self, logged_token: int) -> None:
        """Leaves the same text held back as when the token was written."""
        self._detokenize(logged_token, None)

    def write(
        self,
        token: int,
        logprob: float | None,
        top_logprobs: Sequence[tuple[int, float]],
        finish_reason: str | None,
        rank: int = 0,
    ) -> Event:
        """The event is not whole until `expand_logprobs`."""
        sampling = self._sampling
        event: Event = {"type": "token", "choice": self._index, "token_id": token, "logprob": logprob}
        event |= self._detokenize(token, finish_reason)
        if sampling.top_logprobs is not None and "echoed" not in event:
            event |= byte_fields(token, self._vocabulary)
            event["top_logprobs"] = top_logprobs[: sampling.top_logprobs]
        if sampling.prompt_logprobs is not None and "prompt" in event:
            likeliest = top_logprobs[: sampling.prompt_logprobs]
            event["prompt_logprobs"] = (
                None if logprob is None else ranked_tokens((token, logprob, rank), likeliest)
            )
        self.finished = "finish_reason" in event
        return event

    def _detokenize(self, token: int, finish_reason: str | None) -> Event:
        """Moves on by one token, and returns the event's fields that depend on the text so far."""
        self.position += 1
        if self.position <= self._num_prompt_tokens:
            fields = self._echo(token) if self._sampling.echo else {"text": "", "echoed": False}
            fields["prompt"] = True
            if finish_reason:
                fields["finish_reason"] = finish_reason
            return fields
        fields = self._reply.update(token, finish_reason)
        if self._offsets:
            is_skipped = self._sampling.skip_special_tokens and token in self._vocabulary.special
            fields["text_offset"] = self._offsets.advance(
                b"" if is_skipped else self._vocabulary.piece(token)
            )
        return fields

    def _echo(self, token: int) -> Event:
        is_last = self.position == self._num_prompt_tokens
        piece = self._prompt_piece(token)
        text, _ = self._prompt_detokenizer.update(piece, is_last)
        fields: Event = {"text": text}
        if self._offsets:
            fields["text_offset"] = self._offsets.advance(piece, is_last)
        return fields

    def _prompt_piece(self, token: int) -> bytes:
        if self._prompt_text:
            start, stop = self._prompt_text.boundaries[self.position - 1 : self.position + 1]
            return self._prompt_text.text[start:stop].encode()
        is_skipped = token in self._vocabulary.special and not self._echoes_special_tokens
        return b"" if is_skipped else self._vocabulary.piece(token)
