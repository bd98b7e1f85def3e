"""Takes workers' tokens, and decides what to append to each request's log.

Attempts take turns, and each append is bounded, so one that has much to log delays only itself.
"""

import logging
from collections.abc import Mapping
from itertools import islice

from detokenizer.attempt_output import AttemptOutput
from detokenizer.logged_prefix import packed_tokens
from detokenizer.vocabulary import Vocabulary
from tokenline.errors import TokenlineError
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
    Throttle,
    WorkerDone,
)
from tokenline.runtime.logs import with_request_id
from tokenline.store.operations import Append, Entry

logger = logging.getLogger(__name__)

# Units of work in one append, each about one plain token's.
MAX_UNITS_PER_APPEND = 1024
_MIN_UNITS_PER_ATTEMPT = 32
# The backlogs of tokens at which a worker is told to skip an attempt, and to go on with it.
THROTTLE_ABOVE = 4096
_UNTHROTTLE_BELOW = 1024
# Output that waits in a file is checked against the memory budget each time that it has grown this much.
_SPOOLED_BYTES_PER_CHECK = 1 << 20
_SPOOL_FAILED = TokenlineError("The detokenizer could not use its temporary folder; its log has the cause.")


class OutputProcessor:
    """After a batch of messages: `take_append()`, run what it gives, then `on_append_result()`."""

    def __init__(self, vocabularies: Mapping[str, Vocabulary]) -> None:
        """By the id of a TextModel, and "" for the stage's own. They come and go."""
        self.attempts: dict[str, AttemptOutput] = {}
        self.outbox: list[Addressed] = []
        self._vocabularies = vocabularies
        # The attempts that may have something to log, in the order of their turns.
        self._dirty: dict[str, AttemptOutput] = {}
        self._throttled: set[str] = set()
        self._checked_spooled_bytes: dict[str, int] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._dirty)

    def receive(self, message: Message) -> None:
        match message:
            case StepOutput():
                self._on_step(message)
            case Assignment(attempt) if attempt not in self.attempts:
                if vocabulary := self._vocabularies.get(message.text_model):
                    self.attempts[attempt] = self._dirty[attempt] = AttemptOutput(message, vocabulary)
                else:
                    self.outbox.append((BROKER, Released(attempt, ended=False)))
            case Abort(attempt) if attempt in self.attempts:
                self._drop(attempt)
            case WorkerDone(attempt) | Failed(attempt) if output := self.attempts.get(attempt):
                if isinstance(message, Failed) and not output.closed:
                    output.error = error_event(message.error)
                output.closed = True
                self._dirty[attempt] = output

    def take_append(self) -> Append | None:
        entries = []
        units_left = MAX_UNITS_PER_APPEND
        units_each = max(_MIN_UNITS_PER_ATTEMPT, units_left // (len(self._dirty) + 1))
        for attempt in list(islice(self._dirty, MAX_UNITS_PER_APPEND)):
            if units_left <= 0:
                break
            output = self._dirty.pop(attempt)
            try:
                events, units = output.take_events(units_each)
            except OSError as error:
                logger.error("Cannot spool output: %s", error, extra=with_request_id(output.request_id))
                failure = error_event(_SPOOL_FAILED.to_record())
                entries.append(Entry(output.request_id, attempt, output.next_event, [], 0, "failed", failure))
                continue
            units_left -= units
            if output.has_more:
                self._dirty[attempt] = output
            if output.groups_to_abort or self._throttled:
                self._update_worker(attempt, output)
            if entry := self._entry(attempt, output, events):
                entries.append(entry)
        return Append(entries) if entries else None

    def on_append_result(self, append: Append, written: list[bool]) -> None:
        """An entry that Redis did not write, for whatever reason, ends its attempt."""
        for entry, was_written in zip(append.entries, written, strict=True):
            output = self.attempts[entry.attempt]
            if entry.state or not was_written or (output.closed and not output.has_more):
                self._drop(entry.attempt)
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
            step.ranks,
            strict=True,
        )
        changed = {}
        for row in rows:
            attempt, seq_group, position = row[:3]
            if output := self.attempts.get(attempt):
                output.receive(seq_group, position, row)
                changed[attempt] = output
        for beam_step in step.beams:
            if output := self.attempts.get(beam_step.attempt):
                output.receive(beam_step.seq_group, beam_step.position, beam_step)
                changed[beam_step.attempt] = output
        for attempt, count in step.cached_tokens.items():
            if output := self.attempts.get(attempt):
                output.cached_tokens = count
        self._dirty.update(changed)
        for attempt, output in changed.items():
            # Again for every step that still comes, since a throttle lapses.
            if len(output.backlog) > THROTTLE_ABOVE:
                self._throttled.add(attempt)
                self.outbox.append((output.worker, Throttle(attempt, throttled=True)))

    def _update_worker(self, attempt: str, output: AttemptOutput) -> None:
        self.outbox += [(output.worker, Abort(attempt, seq_group)) for seq_group in output.groups_to_abort]
        output.groups_to_abort.clear()
        if attempt in self._throttled and len(output.backlog) < _UNTHROTTLE_BELOW:
            self._throttled.remove(attempt)
            self.outbox.append((output.worker, Throttle(attempt, throttled=False)))

    def _entry(self, attempt: str, output: AttemptOutput, events: list[Event]) -> Entry | None:
        end_state = output.end_state
        spooled_bytes = output.spooled_bytes
        if not (events or end_state or (output.closed and not output.has_more)):
            if spooled_bytes < self._checked_spooled_bytes.get(attempt, 0) + _SPOOLED_BYTES_PER_CHECK:
                return None
            self._checked_spooled_bytes[attempt] = spooled_bytes
        first = output.next_event
        output.next_event += len(events)
        encoded = list(map(compact_json, events))
        num_generated = sum(map(is_generated, events))
        error = output.error if end_state == "failed" else None
        tokens = packed_tokens(events)
        origin = None
        if events:
            origin, output.origin = output.origin, None
        cached_tokens, output.cached_tokens = output.cached_tokens, None
        # By position, since keywords are slower and this runs for every token.
        return Entry(
            output.request_id,
            attempt,
            first,
            encoded,
            num_generated,
            end_state,
            error,
            tokens,
            spooled_bytes,
            origin,
            cached_tokens,
        )

    def _drop(self, attempt: str) -> None:
        self.attempts.pop(attempt).close()
        self._dirty.pop(attempt, None)
        self._throttled.discard(attempt)
        self._checked_spooled_bytes.pop(attempt, None)
