"""Takes workers' tokens, and decides what to append to each request's log."""

from detokenizer.attempt_output import AttemptOutput, Writer
from detokenizer.beam_writer import BeamWriter
from detokenizer.choice_writer import ChoiceWriter
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event, compact_json, error_event, is_generated
from tokenline.protocol.messages import (
    BROKER,
    Abort,
    Addressed,
    Assignment,
    Failed,
    Message,
    Released,
    StepOutput,
    WorkerDone,
)
from tokenline.store.operations import Append, Entry


class OutputProcessor:
    """After a batch of messages: `take_append()`, run what it gives, then `on_append_result()`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.attempts: dict[str, AttemptOutput] = {}
        self.outbox: list[Addressed] = []
        self._vocabulary = vocabulary
        # The attempts that have changed since the last append.
        self._dirty: dict[str, AttemptOutput] = {}

    def receive(self, message: Message) -> None:
        match message:
            case StepOutput():
                self._on_step(message)
            case Assignment(attempt) if attempt not in self.attempts:
                self.attempts[attempt] = AttemptOutput(message, self._vocabulary)
            case Abort(attempt):
                self.attempts.pop(attempt, None)
                self._dirty.pop(attempt, None)
            case WorkerDone(attempt) | Failed(attempt) if output := self.attempts.get(attempt):
                if isinstance(message, Failed) and not output.closed:
                    output.error = error_event(message.error)
                output.closed = True
                self._dirty[attempt] = output

    def take_append(self) -> Append | None:
        entries = []
        for attempt, output in self._dirty.items():
            events = output.take_ready_events()
            end_state = output.end_state
            if not (events or end_state or output.closed):
                continue
            encoded = list(map(compact_json, events))
            num_generated = sum(map(is_generated, events))
            error = output.error if end_state == "failed" else None
            # By position, since keywords are slower and this runs for every token.
            entries.append(
                Entry(output.request_id, attempt, output.next_event, encoded, num_generated, end_state, error)
            )
            output.next_event += len(events)
        self._dirty.clear()
        return Append(entries) if entries else None

    def on_append_result(self, append: Append, written: list[bool]) -> None:
        """An entry that Redis did not write, for whatever reason, ends its attempt."""
        for entry, was_written in zip(append.entries, written, strict=True):
            if entry.state or not was_written or self.attempts[entry.attempt].closed:
                del self.attempts[entry.attempt]
                request_ended = was_written and entry.state is not None
                self.outbox.append((BROKER, Released(entry.attempt, request_ended)))

    def _on_step(self, step: StepOutput) -> None:
        rows = zip(
            step.attempts,
            step.seq_groups,
            step.positions,
            step.token_ids,
            step.logprobs,
            step.top_logprobs,
            step.finish_reasons,
            strict=True,
        )
        for attempt, seq_group, position, token, logprob, top_logprobs, finish_reason in rows:
            writer = self._writer_at(attempt, seq_group, position)
            if isinstance(writer, ChoiceWriter):
                event = writer.write(token, logprob, top_logprobs, finish_reason)
                self._buffer(attempt, seq_group, [event], worker_continues=finish_reason is None)
        for beam_step in step.beams:
            writer = self._writer_at(beam_step.attempt, beam_step.seq_group, beam_step.position)
            if isinstance(writer, BeamWriter):
                events = writer.write(beam_step)
                self._buffer(
                    beam_step.attempt, beam_step.seq_group, events, worker_continues=bool(beam_step.beams)
                )

    def _writer_at(self, attempt: str, seq_group: int, position: int) -> Writer | None:
        """None for output that is stale or repeated, or that comes after a gap, which closes the attempt."""
        output = self.attempts.get(attempt)
        if output is None or output.closed:
            return None
        writer = output.writers.get(seq_group)
        if writer is None or writer.finished or position < writer.position:
            return None
        self._dirty[attempt] = output
        if position > writer.position:
            output.closed = True
            return None
        return writer

    def _buffer(self, attempt: str, seq_group: int, events: list[Event], worker_continues: bool) -> None:
        output = self.attempts[attempt]
        output.reorder_buffer[seq_group].append(events)
        if worker_continues and output.writers[seq_group].finished:
            # A stop string or a tool call has ended it, which the worker cannot see.
            self.outbox.append((output.worker, Abort(attempt, seq_group)))
