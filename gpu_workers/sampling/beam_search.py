"""Beam search as Transformers does it, and which of its tokens can no longer change."""

from typing import NamedTuple

from gpu_workers.sampling.interface import TopLogprobs
from tokenline.protocol.messages import BeamToken, LiveBeam
from tokenline.protocol.request import SamplingParams


class HypothesisToken(NamedTuple):
    token_id: int
    logprob: float
    top_logprobs: TopLogprobs
    finish_reason: str | None

    def for_choice(self, choice: int, score: float | None = None) -> BeamToken:
        top_logprobs = tuple(self.top_logprobs)
        return BeamToken(choice, self.token_id, self.logprob, top_logprobs, self.finish_reason, score)


class Hypothesis(NamedTuple):
    # The sum of logprobs while it lives; once finished, with the length penalty applied.
    score: float
    # Its tokens after those that all hypotheses agree on.
    tail: tuple[HypothesisToken, ...]


class BeamSearch:
    def __init__(self, sampling: SamplingParams, max_tokens: int, first_choice: int) -> None:
        self.steps = 0
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._choices = range(first_choice, first_choice + sampling.n)
        self._live = [Hypothesis(0.0, ())]
        self._finished: list[Hypothesis] = []

    def advance(self, candidates: list[TopLogprobs]) -> tuple[list[LiveBeam], list[BeamToken]]:
        """Takes each live beam's best next tokens. Returns the new beams and the tokens that are now final.

        There are no beams once the search is over.
        """
        width = self._sampling.beam_width
        self.steps += 1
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
            tail = (*self._live[parent].tail, HypothesisToken(token, logprob, top_logprobs, finish_reason))
            if finish_reason:
                self._finished.append(Hypothesis(self._with_length_penalty(score), tail))
                continue
            live.append(Hypothesis(score, tail))
            beams.append(LiveBeam(parent, token, score))
            if len(live) == width:
                break
        self._live = live
        self._finished = sorted(self._finished, key=lambda finished: -finished.score)[:width]
        if self._is_over():
            return [], self._remaining_tokens()
        return beams, self._take_common_prefix()

    def _finish_reason(self, token: int) -> str | None:
        if token in self._sampling.stop_token_ids:
            return "stop"
        return "length" if self.steps >= self._max_tokens else None

    def _with_length_penalty(self, score: float) -> float:
        return float(score / self.steps**self._sampling.length_penalty)

    def _is_over(self) -> bool:
        """Whether no live beam is left that beats the worst of a full set of finished hypotheses."""
        if not self._live:
            return True
        if len(self._finished) < self._sampling.beam_width:
            return False
        return self._with_length_penalty(self._live[0].score) <= self._finished[-1].score

    def _take_common_prefix(self) -> list[BeamToken]:
        # A finished hypothesis only ever moves down, so those below the best n cannot matter.
        contenders = self._live + self._finished[: len(self._choices)]
        common = []
        for tokens in zip(*(contender.tail for contender in contenders), strict=False):
            # Hypotheses with a common ancestor hold the very same objects.
            if any(token is not tokens[0] for token in tokens):
                break
            common.append(tokens[0])
        for hypotheses in (self._live, self._finished):
            hypotheses[:] = [Hypothesis(score, tail[len(common) :]) for score, tail in hypotheses]
        return [token.for_choice(choice) for token in common for choice in self._choices]

    def _remaining_tokens(self) -> list[BeamToken]:
        """The tails of the best n hypotheses, by position and then by choice."""
        if not self._finished:
            return []
        best = self._finished[: len(self._choices)]
        # A grammar can leave fewer than n hypotheses; the last then stands for the rest.
        best += [best[-1]] * (len(self._choices) - len(best))
        tokens = []
        for position in range(max(len(hypothesis.tail) for hypothesis in best)):
            for choice, (score, tail) in zip(self._choices, best, strict=True):
                if position < len(tail):
                    is_last = position == len(tail) - 1
                    tokens.append(tail[position].for_choice(choice, score if is_last else None))
        return tokens
