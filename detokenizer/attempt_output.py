"""Puts one attempt's events in their order.

The order comes from content, not timing: by position, then by sequence group. A request that is run
again therefore gives the same events under the same numbers.
"""

import heapq
from collections import deque

from detokenizer.beam_writer import BeamWriter
from detokenizer.best_of import select_best
from detokenizer.choice_writer import ChoiceWriter
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.messages import Assignment
from tokenline.protocol.token_ids import unpack_token_ids

Writer = ChoiceWriter | BeamWriter

# Event 1 is `accepted`, which the broker logs.
_FIRST_OUTPUT_EVENT = 2


class AttemptOutput:
    def __init__(self, assignment: Assignment, vocabulary: Vocabulary) -> None:
        job = assignment.job
        self.request_id = assignment.request_id
        self.worker = assignment.worker
        self.next_event = assignment.next_event
        # By sequence group, as is the buffer.
        self.writers: dict[int, Writer] = {}
        for seq_group, logged_tokens in assignment.unfinished.items():
            if job.sampling.beam_width > 1:
                self.writers[seq_group] = BeamWriter(self.request_id, seq_group, job, vocabulary)
            else:
                self.writers[seq_group] = ChoiceWriter(
                    self.request_id, seq_group, job, vocabulary, unpack_token_ids(logged_tokens)
                )
        # Each position's events, kept until slower sequence groups have caught up.
        self.reorder_buffer: dict[int, deque[list[Event]]] = {
            seq_group: deque() for seq_group in self.writers
        }
        self.error: str | None = None
        # No more tokens can be used: one was missed, or the worker has none left.
        self.closed = False
        self._sampling = job.sampling
        # A heap of (position, sequence group): the next events that each unfinished group has to log.
        self._next_positions = sorted(
            (writer.position, seq_group) for seq_group, writer in self.writers.items()
        )
        # A rerun makes the logged events again.
        self._num_events_to_skip = assignment.next_event - _FIRST_OUTPUT_EVENT if job.sampling.reruns else 0

    @property
    def end_state(self) -> str | None:
        """The state in which the request ends once the events taken so far are logged, if it does."""
        if not self._next_positions:
            return "completed"
        return "failed" if self.error else None

    def take_ready_events(self) -> list[Event]:
        if self._sampling.best_of:
            return self._take_best()
        ready = []
        while self._next_positions:
            position, seq_group = self._next_positions[0]
            buffered = self.reorder_buffer[seq_group]
            if not buffered:
                break
            ready += buffered.popleft()
            if buffered or not self.writers[seq_group].finished:
                heapq.heapreplace(self._next_positions, (position + 1, seq_group))
            else:
                heapq.heappop(self._next_positions)
        num_skipped = min(self._num_events_to_skip, len(ready))
        self._num_events_to_skip -= num_skipped
        return ready[num_skipped:]

    def _take_best(self) -> list[Event]:
        """Nothing is ready until every candidate has finished."""
        if not all(writer.finished for writer in self.writers.values()):
            return []
        self._next_positions = []
        candidates = [[event for (event,) in buffered] for buffered in self.reorder_buffer.values()]
        return select_best(candidates, self._sampling)
