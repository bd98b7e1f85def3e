"""Puts one attempt's events in their order.

The order comes from content, not timing: by position, then by sequence group. A request that is run
again therefore gives the same events under the same numbers.
"""

import heapq
from collections.abc import Mapping

from detokenizer.best_of import BestOf
from detokenizer.reorder_buffer import ReorderBuffer
from tokenline.protocol.events import Event
from tokenline.protocol.request import SamplingParams


class EventOrder:
    def __init__(self, sampling: SamplingParams, first_positions: Mapping[int, int]) -> None:
        """`first_positions` has each sequence group that has yet to finish."""
        self.buffer = ReorderBuffer()
        self._best_of = BestOf(sampling, len(first_positions)) if sampling.best_of else None
        # By sequence group, once it has finished: the position after its last.
        self._end_positions: dict[int, int] = {}
        # A heap of (position, place in the order, sequence group): what each group has to log next.
        self._next_up = sorted((position, group, group) for group, position in first_positions.items())
        self._is_waiting_for_scores = self._best_of is not None

    @property
    def is_complete(self) -> bool:
        return not self._next_up

    def push(self, seq_group: int, event: Event | None, ends_position: bool) -> None:
        if self._best_of and event:
            self._best_of.score(seq_group, event)
        self.buffer.push(seq_group, (event, ends_position))

    def finish_group(self, seq_group: int, end_position: int) -> None:
        """Must directly follow the push of its last event."""
        self._end_positions[seq_group] = end_position
        if self._best_of and self._best_of.all_are_scored:
            self._next_up = [(0, choice, group) for choice, group in enumerate(self._best_of.select())]
            self._is_waiting_for_scores = False

    def pop(self, max_events: int) -> list[Event]:
        """Gives fewer only if no more are ready."""
        ready: list[Event] = []
        while self._next_up and len(ready) < max_events and not self._is_waiting_for_scores:
            position, place, seq_group = self._next_up[0]
            item = self.buffer.pop(seq_group)
            if item is None:
                break
            event, ends_position = item
            if event:
                if self._best_of:
                    event["choice"] = place
                ready.append(event)
            if not ends_position:
                continue
            if self._end_positions.get(seq_group) == position + 1:
                heapq.heappop(self._next_up)
            else:
                heapq.heapreplace(self._next_up, (position + 1, place, seq_group))
        return ready
