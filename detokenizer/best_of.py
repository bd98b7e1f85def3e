"""Picks the best `n` of the `best_of` sequences that were generated for each prompt."""

from array import array
from collections import defaultdict
from statistics import fmean

from tokenline.protocol.events import Event
from tokenline.protocol.request import SamplingParams


class BestOf:
    def __init__(self, sampling: SamplingParams, num_candidates: int) -> None:
        self._sampling = sampling
        self._num_candidates = num_candidates
        # Both by sequence group: the first until it finishes, and the second from then on.
        self._logprobs: defaultdict[int, array[float]] = defaultdict(lambda: array("d"))
        self._scores: dict[int, float] = {}

    @property
    def all_are_scored(self) -> bool:
        return len(self._scores) == self._num_candidates

    def score(self, seq_group: int, event: Event) -> None:
        """Takes each event of each candidate, and gives the last its `score`: the mean logprob."""
        if "prompt" not in event:
            self._logprobs[seq_group].append(event["logprob"])
        if "finish_reason" in event:
            logprobs = self._logprobs.pop(seq_group, None)
            event["score"] = self._scores[seq_group] = fmean(logprobs) if logprobs else 0.0

    def select(self) -> list[int]:
        """The sequence group of each choice."""
        best_of = self._sampling.best_of
        selected = []
        for first in range(0, self._num_candidates, best_of):
            of_one_prompt = range(first, first + best_of)
            selected += sorted(of_one_prompt, key=self._scores.__getitem__, reverse=True)[: self._sampling.n]
        return selected
