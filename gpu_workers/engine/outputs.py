"""What one step of the engine gives."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_workers.sampling.interface import TopLogprobs
from tokenline.errors import TokenlineError
from tokenline.protocol.messages import BeamStep


class OutputToken(NamedTuple):
    attempt: str
    seq_group: int
    # Among the tokens that its sequence reports, which begin with the prompt if it scores that.
    position: int
    token_id: int
    # None for the first token of a scored prompt.
    logprob: float | None
    top_logprobs: TopLogprobs
    finish_reason: str | None
    # 0 except in a scored prompt.
    rank: int = 0


@dataclass
class EngineOutput:
    tokens: list[OutputToken] = field(default_factory=list)
    beam_steps: list[BeamStep] = field(default_factory=list)
    # By attempt.
    failures: dict[str, TokenlineError] = field(default_factory=dict)
    # By attempt, when it has risen: how many of its prompts' tokens came from the prefix cache.
    cached_tokens: dict[str, int] = field(default_factory=dict)
    # Attempts that finished or failed in this step.
    ended: set[str] = field(default_factory=set)
    # A step of the model has ended.
    ran_model: bool = False
    # Nothing could be done, and nothing can until an attempt is added or aborted, or a throttle ends.
    is_blocked: bool = False
