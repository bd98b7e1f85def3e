"""Beam search as Transformers does it, and which of its tokens can no longer change."""

from typing import NamedTuple

from tokenline.messages import BeamToken, LiveBeam
from tokenline.request import Sampling

Candidates = list[tuple[int, float]]


class Pick(NamedTuple):
    token: int
    logprob: float
    top_logprobs: Candidates
    finish_reason: str | None


class Hypothesis(NamedTuple):
    # The sum of logprobs while it lives; once finished, with the length penalty applied.
    score: float
    # Its tokens after those that all hypotheses agree on.
    tail: tuple[Pick, ...]


class BeamSearch:
    def __init__(self, sampling: Sampling, max_tokens: int, first_choice: int) -> None:
        self.steps = 0
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._choices = range(first_choice, first_choice + sampling.n)
        self._live = [Hypothesis(0.0, ())]
        self._finished: list[Hypothesis] = []

    def advance(self, candidates: list[Candidates]) -> tuple[list[LiveBeam], list[BeamToken]]:
        """Takes each live beam's best next tokens. No beams come back once the search is over."""
        sampling, width = self._sampling, self._sampling.beam_width
        self.steps += 1
        divisor = self.steps**sampling.length_penalty
        ranked = sorted(
            (-(self._live[parent].score + logprob), parent, token, logprob)
            for parent, own in enumerate(candidates)
            for token, logprob in own
        )
        live, beams = [], []
        for place, (cost, parent, token, logprob) in enumerate(ranked):
            at_limit = "length" if self.steps >= self._max_tokens else None
            reason = "stop" if token in sampling.stop_token_ids else at_limit
            if reason and place >= width:
                continue
            top = candidates[parent][: sampling.top_logprobs or 0]
            tail = (*self._live[parent].tail, Pick(token, logprob, top, reason))
            if reason:
                self._finished.append(Hypothesis(-cost / divisor, tail))
                continue
            live.append(Hypothesis(-cost, tail))
            beams.append(LiveBeam(parent, token, -cost))
            if len(live) == width:
                break
        self._live = live
        self._finished = sorted(self._finished, key=lambda finished: -finished.score)[:width]
        outdone = (
            len(self._finished) == width and live and live[0].score / divisor <= self._finished[-1].score
        )
        return ([], self._endings()) if outdone or not live else (beams, self._agreed())

    def _agreed(self) -> list[BeamToken]:
        # A finished hypothesis only ever moves down, so those below the best n cannot matter.
        contenders = self._live + self._finished[: len(self._choices)]
        agreed = []
        for picks in zip(*(contender.tail for contender in contenders), strict=False):
            if any(pick is not picks[0] for pick in picks):
                break
            agreed.append(picks[0])
        for hypotheses in (self._live, self._finished):
            hypotheses[:] = [Hypothesis(score, tail[len(agreed) :]) for score, tail in hypotheses]
        return [_token(choice, pick, None) for pick in agreed for choice in self._choices]

    def _endings(self) -> list[BeamToken]:
        """A grammar can leave fewer than n hypotheses; the last then stands for the rest."""
        if not self._finished:
            return []
        best = (self._finished + self._finished[-1:] * len(self._choices))[: len(self._choices)]
        return [
            _token(choice, tail[index], score if index == len(tail) - 1 else None)
            for index in range(max(len(tail) for _, tail in best))
            for choice, (score, tail) in zip(self._choices, best, strict=True)
            if index < len(tail)
        ]


def _token(choice: int, pick: Pick, score: float | None) -> BeamToken:
    return BeamToken(choice, pick.token, pick.logprob, tuple(pick.top_logprobs), pick.finish_reason, score)
