"""Beam search as Transformers does it, and which of its tokens can no longer change."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpu_workers import portable_math
from gpu_workers.sampling.interface import TopLogprobs
from tokenline.protocol.messages import BeamToken, LiveBeam
from tokenline.protocol.request import SamplingParams


@dataclass(slots=True, eq=False)
class HypothesisToken:
    """A node in the tree of hypotheses, which share the tokens of their common ancestors."""

    # None at the first position, and once this token is final.
    parent: "HypothesisToken | None"
    position: int
    token_id: int
    logprob: float
    top_logprobs: TopLogprobs
    finish_reason: str | None
    # The hypothesis that ends with it, and the tokens that follow it.
    num_references: int = 1

    def for_choice(self, choice: int, score: float | None = None) -> BeamToken:
        top_logprobs = tuple(self.top_logprobs)
        return BeamToken(choice, self.token_id, self.logprob, top_logprobs, self.finish_reason, score)


class Hypothesis(NamedTuple):
    # The sum of logprobs while it lives; once finished, with the length penalty applied.
    score: float
    # None before the first step, and for a finished one that can no longer be among the best n.
    last_token: HypothesisToken | None


class BeamSearch:
    def __init__(self, sampling: SamplingParams, max_tokens: int, first_choice: int) -> None:
        self._steps = 0
        self._sampling = sampling
        self._stop_token_ids = frozenset(sampling.stop_token_ids)
        self._max_tokens = max_tokens
        self._choices = range(first_choice, first_choice + sampling.n)
        self._live = [Hypothesis(0.0, None)]
        self._finished: list[Hypothesis] = []
        self._num_final = 0
        # For each position that is not final, the tokens that hypotheses have there.
        self._contenders: defaultdict[int, list[HypothesisToken]] = defaultdict(list)

    @property
    def has_finished_hypothesis(self) -> bool:
        return bool(self._finished)

    def advance(self, candidates: list[TopLogprobs]) -> tuple[list[LiveBeam], Iterator[BeamToken]]:
        """Takes each live beam's best next tokens. Returns the new beams and the tokens that are now final.

        There are no beams once the search is over. The tokens can be many, and are made as they are read.
        """
        width = self._sampling.beam_width
        self._steps += 1
        # Sorting by the negated score puts the best first, and gives ties to the lower parent and token.
        continuations = sorted(
            (-(self._live[parent].score + logprob), parent, token, logprob)
            for parent, parent_candidates in enumerate(candidates)
            for token, logprob in parent_candidates
        )
        live, beams = [], []
        for index, (negated_score, parent, token, logprob) in enumerate(continuations):
            score, finish_reason = -negated_score, self._finish_reason(token)
            # As in Transformers, only one of the best `width` continuations may finish.
            if finish_reason and index >= width:
                continue
            top_logprobs = candidates[parent][: self._sampling.top_logprobs or 0]
            last_token = HypothesisToken(
                self._live[parent].last_token, self._steps - 1, token, logprob, top_logprobs, finish_reason
            )
            self._add(last_token)
            if finish_reason:
                self._finished.append(Hypothesis(self._with_length_penalty(score), last_token))
                continue
            live.append(Hypothesis(score, last_token))
            beams.append(LiveBeam(parent, token, score))
            if len(live) == width:
                break
        for hypothesis in self._live:
            self._release(hypothesis.last_token)
        self._live = live
        self._rank_finished()
        if self._is_over():
            return [], self._remaining_tokens()
        common = self._take_common_prefix()
        return beams, (token.for_choice(choice) for token in common for choice in self._choices)

    def _add(self, token: HypothesisToken) -> None:
        self._contenders[token.position].append(token)
        if token.parent:
            token.parent.num_references += 1

    def _release(self, token: HypothesisToken | None) -> None:
        while token and token.position >= self._num_final:
            token.num_references -= 1
            if token.num_references:
                return
            self._contenders[token.position].remove(token)
            token = token.parent

    def _rank_finished(self) -> None:
        ranked, n = sorted(self._finished, key=lambda finished: -finished.score), len(self._choices)
        # A finished hypothesis only ever moves down, so below the best n only its score matters.
        for hypothesis in ranked[n:]:
            self._release(hypothesis.last_token)
        others = ranked[n : self._sampling.beam_width]
        self._finished = ranked[:n] + [Hypothesis(hypothesis.score, None) for hypothesis in others]

    def _finish_reason(self, token: int) -> str | None:
        if token in self._stop_token_ids:
            return "stop"
        return "length" if self._steps >= self._max_tokens else None

    def _with_length_penalty(self, score: float) -> float:
        return score / portable_math.power(self._steps, self._sampling.length_penalty)

    def _is_over(self) -> bool:
        """Whether no live beam is left that beats the worst of a full set of finished hypotheses."""
        if not self._live:
            return True
        if len(self._finished) < self._sampling.beam_width:
            return False
        return self._with_length_penalty(self._live[0].score) <= self._finished[-1].score

    def _take_common_prefix(self) -> list[HypothesisToken]:
        common = []
        while len(self._contenders[self._num_final]) == 1:
            (token,) = self._contenders.pop(self._num_final)
            token.parent = None
            common.append(token)
            self._num_final += 1
        return common

    def _remaining_tokens(self) -> Iterator[BeamToken]:
        """The tails of the best n hypotheses, by position and then by choice."""
        best = self._finished[: len(self._choices)]
        # A grammar can leave fewer than n hypotheses; the last then stands for the rest.
        best += best[-1:] * (len(self._choices) - len(best))
        tails = [self._tail(hypothesis) for hypothesis in best]
        while any(tails):
            for choice, hypothesis, tail in zip(self._choices, best, tails, strict=True):
                if tail:
                    token = tail.pop()
                    yield token.for_choice(choice, None if tail else hypothesis.score)

    def _tail(self, hypothesis: Hypothesis) -> list[HypothesisToken]:
        """Its tokens that are not final, last first."""
        tail, token = [], hypothesis.last_token
        while token and token.position >= self._num_final:
            tail.append(token)
            token = token.parent
        return tail
