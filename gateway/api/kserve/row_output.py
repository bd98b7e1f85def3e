"""What one row of a batch has generated so far, as read from its request's log."""

from collections import deque
from typing import Literal

from gateway.api.kserve.parameters import BatchRow
from gateway.api.kserve.sequence_output import SequenceOutput
from gateway.http.spool import Column
from gateway.streaming.failures import raise_if_failed
from tokenline.protocol.events import Event

# What a stream reports after each step: the sequences so far, or only what the step added.
StepKind = Literal["cumulative", "delta"]


class RowOutput:
    """With no `step_kind`, only the final sequences are wanted."""

    def __init__(self, row: BatchRow, step_kind: StepKind | None, column: Column) -> None:
        num_sequences = row.request.sampling.n
        self.row = row
        self.uses_beams = row.request.sampling.beam_width > 1
        self.warnings = list(row.warnings)
        self.sequences = [SequenceOutput()] * num_sequences
        self.done = False
        # For streams: what each step that is yet to be sent reports.
        self.unsent_steps: deque[list[SequenceOutput]] = deque()
        # Beams can change their earlier tokens, so they are always sent whole.
        self._step_kind = "cumulative" if step_kind and self.uses_beams else step_kind
        self._column = column
        self._live_beams = [SequenceOutput()]
        self._unfinished_choices = list(range(num_sequences))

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
            self.sequences[choice] = self.sequences[choice].with_token(
                event["token_id"], event["text"], event["logprob"], self._column
            )
        if "finish_reason" in event:
            self._unfinished_choices.remove(choice)
        # A beam search's steps come from its `beams` events. And any row's last step waits for `done`,
        # since the final response must be one that has data.
        if self.uses_beams or not self._unfinished_choices:
            return
        # A step's tokens are logged in the order of their choices.
        step_is_complete = choice >= self._unfinished_choices[-1]
        if step_is_complete:
            self._end_step(self.sequences)

    def _on_beams(self, event: Event) -> None:
        beams = []
        for beam in event["beams"]:
            parent = self._live_beams[beam["parent"]]
            logprob = beam["score"] - parent.cumulative_logprob
            beams.append(parent.with_token(beam["token_id"], beam["text"], logprob, self._column))
        self._live_beams = beams
        self._end_step(self._best_live_beams())

    def _on_done(self, event: Event) -> None:
        self.done = True
        if self.uses_beams and event["state"] == "cancelled":
            self.sequences = self._best_live_beams()
        self._end_step(self.sequences)

    def _end_step(self, sequences: list[SequenceOutput]) -> None:
        if self._step_kind:
            self.unsent_steps.append(list(sequences))
        if self._step_kind == "delta":
            self.sequences = [SequenceOutput(sequence.cumulative_logprob) for sequence in sequences]

    def _best_live_beams(self) -> list[SequenceOutput]:
        return self._live_beams[: len(self.sequences)]
