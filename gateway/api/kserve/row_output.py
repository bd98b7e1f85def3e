"""What one row of a batch has generated so far, as read from its request's log."""

from collections import deque
from typing import NamedTuple

from gateway.api.kserve.parameters import BatchRow
from gateway.streaming.failures import raise_if_failed
from tokenline.protocol.events import Event


class SequenceOutput(NamedTuple):
    """One choice, or one beam."""

    token_ids: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[float, ...] = ()
    cumulative_logprob: float = 0.0

    def with_token(self, token_id: int, text: str, logprob: float) -> "SequenceOutput":
        return SequenceOutput(
            token_ids=(*self.token_ids, token_id),
            text=self.text + text,
            logprobs=(*self.logprobs, logprob),
            cumulative_logprob=self.cumulative_logprob + logprob,
        )

    def delta_from(self, earlier: "SequenceOutput") -> "SequenceOutput":
        num_earlier_tokens = len(earlier.token_ids)
        return SequenceOutput(
            token_ids=self.token_ids[num_earlier_tokens:],
            text=self.text[len(earlier.text) :],
            logprobs=self.logprobs[num_earlier_tokens:],
            cumulative_logprob=self.cumulative_logprob,
        )


class RowOutput:
    def __init__(self, row: BatchRow) -> None:
        num_sequences = row.request.sampling.n
        self.row = row
        self.uses_beams = row.request.sampling.beam_width > 1
        self.warnings = list(row.warnings)
        self.sequences = [SequenceOutput()] * num_sequences
        self.done = False
        # For streams: the sequences as they stood after each step that is yet to be sent.
        self.unsent_steps: deque[list[SequenceOutput]] = deque()
        self._live_beams = [SequenceOutput()]
        self._unfinished_choices = set(range(num_sequences))

    def apply(self, event: Event) -> None:
        match event["type"]:
            case "token":
                self._on_token(event)
            case "beams":
                self._on_beams(event)
            case "accepted":
                self._on_accepted(event)
            case "done":
                self._on_done(event)
            case "error":
                raise_if_failed(event)

    def _on_accepted(self, event: Event) -> None:
        if event["max_tokens"] != self.row.request.max_tokens:
            self.warnings.append(f"The output length is capped at the {event['max_tokens']} tokens that fit.")

    def _on_token(self, event: Event) -> None:
        choice = event["choice"]
        # The end token is never part of the output.
        is_end_token = isinstance(event.get("stop_reason"), int)
        if not is_end_token:
            sequence = self.sequences[choice]
            self.sequences[choice] = sequence.with_token(event["token_id"], event["text"], event["logprob"])
        if "finish_reason" in event:
            self._unfinished_choices.discard(choice)
        # A beam search's steps come from its `beams` events. And any row's last step waits for `done`,
        # since the final response must be one that has data.
        if self.uses_beams or not self._unfinished_choices:
            return
        # A step's tokens are logged in the order of their choices.
        step_is_complete = choice >= max(self._unfinished_choices)
        if step_is_complete:
            self.unsent_steps.append(list(self.sequences))

    def _on_beams(self, event: Event) -> None:
        beams = []
        for beam in event["beams"]:
            parent = self._live_beams[beam["parent"]]
            logprob = beam["score"] - parent.cumulative_logprob
            beams.append(parent.with_token(beam["token_id"], beam["text"], logprob))
        self._live_beams = beams
        self.unsent_steps.append(self._best_live_beams())

    def _on_done(self, event: Event) -> None:
        self.done = True
        if self.uses_beams and event["state"] == "cancelled":
            self.sequences = self._best_live_beams()
        self.unsent_steps.append(list(self.sequences))

    def _best_live_beams(self) -> list[SequenceOutput]:
        return self._live_beams[: len(self.sequences)]
