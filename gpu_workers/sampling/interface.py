"""What goes into a sampler for each row of logits, and what comes out. The CPU sampler uses these names."""

from array import array
from dataclasses import dataclass

# Token ids with their logprobs, best first.
TopLogprobs = list[tuple[int, float]]
NO_TOKEN = -1


@dataclass(slots=True)
class SamplerInput:
    """Biases apply first, then the penalties, temperature, top-k, top-p, min-p and typical-p.

    The sampled token is the one at `uniform` of the way through the probability that remains, in
    order of id. Ties go to the lower id.
    """

    row: int
    # 0 is greedy.
    temperature: float = 0.0
    uniform: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    # A bias of minus infinity bans its token.
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    # The prompt, if a penalty needs it, and the output so far. None when no penalty needs either.
    history: "array[int] | None" = None
    num_prompt_tokens: int = 0
    # One bit for each token, set if the grammar allows it next.
    grammar_bitmask: bytes | None = None
    num_top_logprobs: int = 0
    # To score a prompt: report this token's logprob and rank, and sample nothing.
    forced_token: int = NO_TOKEN
    # For beam search: sample nothing, and list this many tokens by their biased and penalised logprobs.
    num_beam_candidates: int = 0


@dataclass(slots=True)
class SamplerOutput:
    """Except for beam candidates, logprobs are the model's own, before any bias or temperature."""

    # NO_TOKEN when a logit is not finite, or every token is banned.
    token_id: int
    logprob: float
    top_logprobs: TopLogprobs
    # Only of a forced token: its place among all tokens, from 1, in the order of `top_logprobs`.
    rank: int = 0
