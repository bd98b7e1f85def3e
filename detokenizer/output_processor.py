"""Takes workers' tokens, and decides what to append to each request's log."""

from detokenizer.choice import ChoiceWriter
from detokenizer.stream import BeamWriter, Stream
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
    """After a batch of messages: `pending()`, run what it gives, then `appended()`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.streams: dict[str, Stream] = {}
        self.outbox: list[Addressed] = []
        self._vocabulary = vocabulary
        self._touched: dict[str, Stream] = {}

    def receive(self, message: Message) -> None:
        match message:
            case StepOutput():
                self._on_step(message)
            case Assignment(attempt) if attempt not in self.streams:
                self.streams[attempt] = Stream(message, self._vocabulary)
            case Abort(attempt):
                self.streams.pop(attempt, None)
                self._touched.pop(attempt, None)
            case WorkerDone(attempt) | Failed(attempt) if stream := self.streams.get(attempt):
                if isinstance(message, Failed) and not stream.closed:
                    stream.error = error_event(message.error)
                stream.closed = True
                self._touched[attempt] = stream

    def _on_step(self, step: StepOutput) -> None:
        for attempt, seq_group, position, token, logprob, top, reason in zip(*step.columns, strict=True):
            if isinstance(writer := self._writer_at(attempt, seq_group, position), ChoiceWriter):
                self._queue(attempt, seq_group, [writer.write(token, logprob, top, reason)], reason is None)
        for search in step.beams:
            if isinstance(
                writer := self._writer_at(search.attempt, search.seq_group, search.position), BeamWriter
            ):
                self._queue(search.attempt, search.seq_group, writer.write(search), bool(search.beams))

    def _writer_at(self, attempt: str, seq_group: int, position: int) -> ChoiceWriter | BeamWriter | None:
        """None for what is stale or repeated, or comes after a gap."""
        stream = self.streams.get(attempt)
        writer = stream.seq_groups.get(seq_group) if stream else None
        if not stream or not writer or stream.closed or writer.finished or position < writer.position:
            return None
        self._touched[attempt] = stream
        stream.closed = position > writer.position
        return None if stream.closed else writer

    def _queue(self, attempt: str, seq_group: int, events: list[Event], worker_goes_on: bool) -> None:
        stream = self.streams[attempt]
        stream.early[seq_group].append(events)
        if worker_goes_on and stream.seq_groups[seq_group].finished:
            self.outbox.append((stream.worker, Abort(attempt, seq_group)))

    def pending(self) -> Append | None:
        entries = []
        for attempt, stream in self._touched.items():
            events = stream.take_ready()
            state = "completed" if stream.complete else "failed" if stream.error else None
            if events or state or stream.closed:
                error = stream.error if state == "failed" else None
                texts, generated = list(map(compact_json, events)), sum(map(is_generated, events))
                entries.append(
                    Entry(stream.request_id, attempt, stream.next_event, texts, generated, state, error)
                )
                stream.next_event += len(events)
        self._touched.clear()
        return Append(entries) if entries else None

    def appended(self, append: Append, taken: list[bool]) -> None:
        """An entry that Redis did not take, for whatever reason, ends its attempt."""
        for entry, was_taken in zip(append.entries, taken, strict=True):
            if entry.state or not was_taken or self.streams[entry.attempt].closed:
                del self.streams[entry.attempt]
                self.outbox.append((BROKER, Released(entry.attempt, was_taken and entry.state is not None)))
