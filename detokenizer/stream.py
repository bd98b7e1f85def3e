"""Puts one attempt's events in their order.

The order comes from content, not timing: by position, then by seq_group. A request that is run again
therefore gives the same events under the same numbers.
"""

import codecs
import heapq
from collections import deque
from statistics import fmean

from detokenizer.choice import ChoiceWriter
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.messages import Assignment, BeamStep
from tokenline.protocol.request import SamplingParams


class BeamWriter:
    """Makes the events of one beam search. Its position counts the search's steps."""

    def __init__(self, assignment: Assignment, seq_group: int, vocabulary: Vocabulary) -> None:
        self.position = 0
        self._lane = seq_group
        self._vocabulary = vocabulary
        job, n = assignment.job, assignment.job.sampling.n
        self._choices = {
            index: ChoiceWriter(assignment.request_id, index, job, vocabulary, ())
            for index in range(seq_group * n, (seq_group + 1) * n)
        }
        # Of each live beam, the bytes of a character that it has not finished.
        self._unfinished = [b""]

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self._choices.values())

    def write(self, step: BeamStep) -> list[Event]:
        self.position += 1
        beams, unfinished = [], []
        for beam in step.beams:
            raw = self._unfinished[beam.parent] + self._vocabulary.piece(beam.token_id)
            text, used = codecs.utf_8_decode(raw, "replace", False)
            unfinished.append(raw[used:])
            beams.append(vars(beam) | {"text": text})
        self._unfinished = unfinished
        events: list[Event] = [{"type": "beams", "prompt": self._lane, "beams": beams}] if beams else []
        for token in step.tokens:
            if not (choice := self._choices[token.choice]).finished:
                event = choice.write(token.token_id, token.logprob, token.top_logprobs, token.finish_reason)
                events.append(event if token.score is None else event | {"score": token.score})
        return events


class Stream:
    def __init__(self, assignment: Assignment, vocabulary: Vocabulary) -> None:
        job = assignment.job
        self.request_id = assignment.request_id
        self.worker = assignment.worker
        self.next_event = assignment.next_event
        self.seq_groups: dict[int, ChoiceWriter | BeamWriter] = {
            seq_group: BeamWriter(assignment, seq_group, vocabulary)
            if job.sampling.beam_width > 1
            else ChoiceWriter(self.request_id, seq_group, job, vocabulary, logged)
            for seq_group, logged in assignment.unfinished.items()
        }
        # Each position's events, waiting for a slower seq_group to catch up.
        self.early: dict[int, deque[list[Event]]] = {seq_group: deque() for seq_group in self.seq_groups}
        self.error: str | None = None
        # No more tokens can be used: one was missed, or the worker has none left.
        self.closed = False
        self._sampling = job.sampling
        self._turns = sorted((writer.position, seq_group) for seq_group, writer in self.seq_groups.items())
        # A rerun makes the logged events again. The first, `accepted`, is not ours.
        self._to_skip = assignment.next_event - 2 if job.sampling.reruns else 0

    @property
    def complete(self) -> bool:
        return not self._turns

    def take_ready(self) -> list[Event]:
        if self._sampling.best_of:
            if not all(writer.finished for writer in self.seq_groups.values()):
                return []
            self._turns = []
            return _best(
                [[event for (event,) in seq_group] for seq_group in self.early.values()], self._sampling
            )
        ready = []
        while self._turns and (waiting := self.early[self._turns[0][1]]):
            position, seq_group = heapq.heappop(self._turns)
            ready += waiting.popleft()
            if waiting or not self.seq_groups[seq_group].finished:
                heapq.heappush(self._turns, (position + 1, seq_group))
        skipped = min(self._to_skip, len(ready))
        self._to_skip -= skipped
        return ready[skipped:]


def _best(candidates: list[list[Event]], sampling: SamplingParams) -> list[Event]:
    """Of each prompt's candidates, the n with the highest mean logprob."""

    def score(events: list[Event]) -> float:
        return fmean([event["logprob"] for event in events if "prompt" not in event] or [0])

    chosen = []
    for first in range(0, len(candidates), sampling.best_of):
        chosen += sorted(candidates[first : first + sampling.best_of], key=score, reverse=True)[: sampling.n]
    for events in chosen:
        events[-1]["score"] = score(events)
    return [
        events[position] | {"choice": index}
        for position in range(max(map(len, chosen)))
        for index, events in enumerate(chosen)
        if position < len(events)
    ]
