"""Puts workers' tokens in order and decides what to append to each request's log.

Events are numbered by content, not by timing: by position, then by choice. A request that is
run again therefore gives the same events under the same numbers.
"""

import heapq
from collections import deque

from detokenizer.choice import ChoiceWriter
from detokenizer.vocabulary import Vocabulary
from tokenline.events import compact_json, error_event
from tokenline.messages import (
    BROKER,
    Abort,
    Addressed,
    Assignment,
    Drain,
    Failed,
    Message,
    Released,
    StepOutput,
)
from tokenline.store.operations import Append, Entry


class Stream:
    """One attempt at one request."""

    def __init__(self, assignment: Assignment, vocabulary: Vocabulary) -> None:
        self.request_id = assignment.request_id
        self.worker = assignment.worker
        self.next_event = assignment.next_event
        self.writers = {
            index: ChoiceWriter(index, assignment.job.sampling, vocabulary, logged)
            for index, logged in assignment.unfinished.items()
        }
        # Events that wait for a slower choice to catch up.
        self.early: dict[int, deque[str]] = {index: deque() for index in self.writers}
        self.error: str | None = None
        # No more tokens can be used: one was missed, or the worker has none left.
        self.closed = False
        self._turns = sorted((writer.position, index) for index, writer in self.writers.items())

    @property
    def complete(self) -> bool:
        return not self._turns

    def take_ready(self) -> list[str]:
        ready = []
        while self._turns and (waiting := self.early[self._turns[0][1]]):
            position, index = heapq.heappop(self._turns)
            ready.append(waiting.popleft())
            if waiting or not self.writers[index].finished:
                heapq.heappush(self._turns, (position + 1, index))
        return ready


class Assembler:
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
            case Drain(attempt) | Failed(attempt) if stream := self.streams.get(attempt):
                if isinstance(message, Failed) and not stream.closed:
                    stream.error = error_event(message.error)
                stream.closed = True
                self._touched[attempt] = stream

    def _on_step(self, step: StepOutput) -> None:
        for attempt, choice, position, token, logprob, top, reason in zip(*vars(step).values(), strict=True):
            stream = self.streams.get(attempt)
            writer = stream.writers.get(choice) if stream else None
            if not stream or not writer or stream.closed or writer.finished or position < writer.position:
                continue
            self._touched[attempt] = stream
            if position > writer.position:
                stream.closed = True
                continue
            stream.early[choice].append(compact_json(writer.write(token, logprob, top, reason)))
            if writer.finished and reason is None:
                self.outbox.append((stream.worker, Abort(attempt, choice)))

    def pending(self) -> Append | None:
        entries = []
        for attempt, stream in self._touched.items():
            events = stream.take_ready()
            state = "completed" if stream.complete else "failed" if stream.error else None
            if events or state or stream.closed:
                error = stream.error if state == "failed" else None
                entries.append(Entry(stream.request_id, attempt, stream.next_event, events, state, error))
                stream.next_event += len(events)
        self._touched.clear()
        return Append(entries) if entries else None

    def appended(self, append: Append, taken: list[bool]) -> None:
        """An entry that Redis did not take, for whatever reason, ends its attempt."""
        for entry, was_taken in zip(append.entries, taken, strict=True):
            if entry.state or not was_taken or self.streams[entry.attempt].closed:
                del self.streams[entry.attempt]
                self.outbox.append((BROKER, Released(entry.attempt, was_taken and entry.state is not None)))
