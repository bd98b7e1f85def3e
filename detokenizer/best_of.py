"""Keeps the best `n` of the `best_of` sequences that were generated for each prompt."""

from statistics import fmean

from tokenline.protocol.events import Event
from tokenline.protocol.request import SamplingParams


def select_best(candidates: list[list[Event]], sampling: SamplingParams) -> list[Event]:
    """Takes each candidate's events. Returns those of the best, by position and then by choice."""
    choices = []
    for first in range(0, len(candidates), sampling.best_of):
        of_one_prompt = candidates[first : first + sampling.best_of]
        choices += sorted(of_one_prompt, key=_mean_logprob, reverse=True)[: sampling.n]
    for events in choices:
        events[-1]["score"] = _mean_logprob(events)
    return [
        events[position] | {"choice": index}
        for position in range(max(map(len, choices)))
        for index, events in enumerate(choices)
        if position < len(events)
    ]


def _mean_logprob(events: list[Event]) -> float:
    logprobs = [event["logprob"] for event in events if "prompt" not in event]
    return fmean(logprobs) if logprobs else 0.0
