"""Turns what a worker sends for one attempt into its log's next events, a bounded amount at a time."""

from collections import deque
from collections.abc import Iterator, Sequence

from detokenizer.beam_writer import BeamWriter
from detokenizer.choice_writer import ChoiceWriter
from detokenizer.event_order import EventOrder
from detokenizer.logged_prefix import LoggedPrefix
from detokenizer.logprobs import expand_logprobs
from detokenizer.vocabulary import Vocabulary
from tokenline.errors import ModelChanged
from tokenline.protocol.events import Event, error_event
from tokenline.protocol.messages import Assignment, BeamStep
from tokenline.protocol.token_ids import unpack_token_ids

# A row of a StepOutput: attempt, sequence group, position, id, logprob, top logprobs, finish reason and rank.
TokenRow = tuple[str, int, int, int, float | None, Sequence[tuple[int, float]], str | None, int]

# Event 1 is `accepted`, which the broker logs.
_FIRST_OUTPUT_EVENT = 2
# This many of either can take about as long as the rest of their event.
_TOP_LOGPROBS_PER_UNIT = 4
_STOP_STRINGS_PER_UNIT = 8
_RERUN_DIFFERS = ModelChanged(
    "The request had to start again after a fault, and the worker's arithmetic led to other tokens than "
    "were already logged."
)


class AttemptOutput:
    """Receiving only queues. The work is done by `take_events`, in units of about one plain token."""

    def __init__(self, assignment: Assignment, vocabulary: Vocabulary) -> None:
        job = assignment.job
        self.request_id = assignment.request_id
        self.worker = assignment.worker
        self.next_event = assignment.next_event
        # None once it has gone to Redis.
        self.origin: tuple[str, str] | None = assignment.fingerprint, assignment.numerics
        # As the worker last reported it. None once it has gone to Redis.
        self.cached_tokens: int | None = None
        self._numerics_change = assignment.numerics_change
        self.error: str | None = None
        # No more tokens can be used: one was missed, or the worker has none left.
        self.closed = False
        self.backlog: deque[TokenRow | BeamStep] = deque()
        # False if the last `take_events` ran out of work, and not out of what it was allowed.
        self.has_more = False
        # Groups that a stop string or a tool call has ended, which the worker cannot see.
        self.groups_to_abort: list[int] = []
        self._vocabulary = vocabulary
        num_top_logprobs = (job.sampling.top_logprobs or 0) + (job.sampling.prompt_logprobs or 0)
        self._has_logprobs_to_expand = num_top_logprobs > 0 or job.sampling.prompt_logprobs is not None
        self._units_per_event = (
            1 + num_top_logprobs // _TOP_LOGPROBS_PER_UNIT + len(job.sampling.stop) // _STOP_STRINGS_PER_UNIT
        )
        # All by sequence group.
        self._choice_writers: dict[int, ChoiceWriter] = {}
        self._beam_writers: dict[int, BeamWriter] = {}
        self._next_positions: dict[int, int] = {}
        for seq_group, packed in assignment.unfinished.items():
            self._next_positions[seq_group] = len(unpack_token_ids(packed))
            if job.sampling.beam_width > 1:
                self._beam_writers[seq_group] = BeamWriter(self.request_id, seq_group, job, vocabulary)
            else:
                self._choice_writers[seq_group] = ChoiceWriter(self.request_id, seq_group, job, vocabulary)
        self._order = EventOrder(job.sampling, self._next_positions)
        # Work that can be too long for one turn. Each item is one unit of it.
        self._long_work: Iterator[None] | None = None
        if any(assignment.unfinished.values()):
            self._long_work = self._replay(assignment.unfinished)
        # A rerun makes the logged events again.
        self._logged_prefix: LoggedPrefix | None = None
        self._rerun_differs = False
        if job.sampling.reruns and self.next_event > _FIRST_OUTPUT_EVENT:
            num_logged = self.next_event - _FIRST_OUTPUT_EVENT
            self._logged_prefix = LoggedPrefix(num_logged, assignment.logged_checksum)

    @property
    def end_state(self) -> str | None:
        """The state in which the request ends once the events taken so far are logged, if it does."""
        if self._order.is_complete and not self._rerun_differs:
            return "completed"
        return "failed" if self.error and not self.has_more else None

    @property
    def spooled_bytes(self) -> int:
        return self._order.buffer.spooled_bytes

    def close(self) -> None:
        self._order.buffer.close()

    def receive(self, seq_group: int, position: int, output: TokenRow | BeamStep) -> None:
        """Drops what is stale or repeated. A gap closes the attempt."""
        expected = self._next_positions.get(seq_group)
        if expected is None or position < expected or self.closed:
            return
        if position > expected:
            self.closed = True
            return
        self._next_positions[seq_group] = position + 1
        self.backlog.append(output)

    def take_events(self, max_units: int) -> tuple[list[Event], int]:
        """The events that are next in the log, and the units of work that they took."""
        max_events = max(1, max_units // self._units_per_event)
        events = self._order.pop(max_events)
        units_written = 0
        # What is ready goes first, so that a backlog stays where it is counted and slows the worker.
        if len(events) < max_events:
            units_written = self._write(max_events - len(events))
            events += self._order.pop(max_events - len(events))
        self.has_more = len(events) == max_events or bool(self.backlog) or self._long_work is not None
        units = max(units_written, len(events) * self._units_per_event)
        if self._logged_prefix and not self._logged_prefix.skip(events, self._order.is_complete):
            self._rerun_differs = self.closed = True
            self.has_more = False
            self.error = error_event(_RERUN_DIFFERS.to_record())
            return [], units
        if events and (change := self._numerics_change):
            # A field and not an event, so that events keep their numbers.
            events[0]["numerics_changed"] = {"from": change.old, "to": change.new}
            self._numerics_change = None
        if self._has_logprobs_to_expand:
            for event in events:
                expand_logprobs(event, self._vocabulary)
        return events, units

    def _write(self, max_units: int) -> int:
        for units in range(max_units):
            if self._long_work is not None:
                if next(self._long_work, True):
                    self._long_work = None
            elif not self.backlog:
                return units
            elif isinstance(output := self.backlog.popleft(), BeamStep):
                self._long_work = self._write_beam_step(output)
            else:
                self._write_token(output)
        return max_units

    def _replay(self, logged: dict[int, bytes]) -> Iterator[None]:
        for seq_group, packed in logged.items():
            writer = self._choice_writers[seq_group]
            for token in unpack_token_ids(packed):
                writer.replay(token)
                yield

    def _write_token(self, row: TokenRow) -> None:
        _, seq_group, position, token, logprob, top_logprobs, finish_reason, rank = row
        writer = self._choice_writers.get(seq_group)
        if writer is None:
            return
        self._order.push(seq_group, writer.write(token, logprob, top_logprobs, finish_reason, rank), True)
        if writer.finished:
            del self._choice_writers[seq_group]
            self._finish_group(seq_group, position, worker_continues=finish_reason is None)

    def _write_beam_step(self, step: BeamStep) -> Iterator[None]:
        writer = self._beam_writers.get(step.seq_group)
        if writer is None:
            return
        for event in writer.write(step):
            if event:
                self._order.push(step.seq_group, event, False)
            yield
        self._order.push(step.seq_group, None, True)
        if writer.finished:
            del self._beam_writers[step.seq_group]
            self._finish_group(step.seq_group, step.position, worker_continues=bool(step.beams))

    def _finish_group(self, seq_group: int, last_position: int, worker_continues: bool) -> None:
        del self._next_positions[seq_group]
        self._order.finish_group(seq_group, last_position + 1)
        if worker_continues:
            self.groups_to_abort.append(seq_group)
