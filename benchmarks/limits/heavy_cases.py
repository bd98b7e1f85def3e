"""Single requests that make some stage do much work, whether it accepts them or not."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.limits.case import Case, sending
from benchmarks.limits.checkpoint import FINAL_WORD, GREEDY_WORD
from benchmarks.limits.dialects import Fields, routes_that_take
from benchmarks.limits.limit_cases import prompts_of, words
from benchmarks.limits.outcomes import ENDED, ENDS, Expected
from benchmarks.limits.server import BYSTANDER_KEY, LOAD_KEY

_REFUSED = Expected((400, 413))
# Where either is right, and what matters is that it does not fail after it has been accepted.
_ENDS_OR_IS_REFUSED = Expected((ENDED, 400, 413))


@dataclass(frozen=True)
class HeavyRequest:
    # With `{}` for the size.
    title: str
    size: int
    fields: Callable[[int], Fields]
    expected: Expected = ENDS
    # Empty for all that have its fields.
    dialects: tuple[str, ...] = ()
    # For a slow one: the routes that it takes without --every-route.
    usual_routes: tuple[str, ...] = ()
    key: str = LOAD_KEY
    is_one_long_sequence: bool = False


def _near_stop_strings(length: int) -> list[str]:
    """Each starts as the reply does, at every token, and differs only at its end."""
    return [(GREEDY_WORD * length)[: length - 3] + f"#{index:02}" for index in range(64)]


def _near_bad_words(count: int) -> list[str]:
    return [f"{GREEDY_WORD * 21} {index}"[:256] for index in range(count)]


def _any_of(num_ways: int) -> Fields:
    closed_object = {"type": "object", "additionalProperties": False}
    ways = [closed_object | {"properties": {name: {"type": "string"}}} for name in words(num_ways)]
    return {"anyOf": ways}


def _unique_prompt(num_tokens: int) -> Fields:
    """The prefix cache has none of it."""
    return {"text": secrets.token_hex(8) + GREEDY_WORD * num_tokens, "max_tokens": 2}


_128_SAMPLES = {"n": 128, "temperature": 1}

HEAVY_REQUESTS = [
    HeavyRequest("{} choices that are numbers", 4_000_000, lambda n: {"guided_choice": [1] * n}, _REFUSED),
    HeavyRequest("{} unknown keys", 750_000, lambda n: {"unknown_keys": n}, _REFUSED),
    HeavyRequest("four prompts of {} ids", 1_000_000, lambda n: {"token_ids": [[1] * n] * 4}, _REFUSED),
    HeavyRequest(
        "a text of {} bytes", 8_000_000, lambda n: {"text": "tokens, " * (n // 8)}, _ENDS_OR_IS_REFUSED
    ),
    HeavyRequest("one word of {} bytes", 8_000_000, lambda n: {"text": "a" * n}, _ENDS_OR_IS_REFUSED),
    HeavyRequest(
        "a text of {} bytes, truncated",
        8_000_000,
        lambda n: {"text": "tokens, " * (n // 8), "truncate_prompt_tokens": 100},
    ),
    HeavyRequest("{} ids", 4_000_000, lambda n: {"tokens": [1] * n}, _ENDS_OR_IS_REFUSED),
    HeavyRequest(
        "a text of {} words",
        1_000_000,
        lambda n: {"text": " word" * n},
        dialects=("tokenize", "tgi-tokenize"),
    ),
    HeavyRequest("{} ids of words", 1_000_000, lambda n: {"tokens": [1000] * n}),
    HeavyRequest(
        "a conversation of {} messages",
        10_000,
        lambda n: {"messages": [{"role": "user", "content": " word"}] * n, "truncate_prompt_tokens": 100},
        usual_routes=("chat", "responses"),
    ),
    HeavyRequest(
        "prompts of {} ids together",
        2_000_000,
        lambda n: {"token_ids": prompts_of(n)},
        usual_routes=("completions", "triton-grpc"),
    ),
    HeavyRequest(
        "a schema with an anyOf of {} ways",
        1000,
        lambda n: {"guided_json": _any_of(n), "max_tokens": 32},
        _ENDS_OR_IS_REFUSED,
    ),
    HeavyRequest(
        "64 stop strings of {} characters that almost match, n of 128",
        1024,
        lambda n: {"stop": _near_stop_strings(n), "n": 128, "max_tokens": 128},
        usual_routes=("completions stream", "triton-grpc"),
    ),
    HeavyRequest(
        "{} bad words of 256 characters that almost match, n of 128",
        1024,
        lambda n: {"bad_words": _near_bad_words(n), "n": 128, "max_tokens": 64},
        usual_routes=("chat stream", "triton-infer"),
    ),
    HeavyRequest(
        "echo on {} prompts of 200 tokens",
        1024,
        lambda n: {"token_ids": [[1000 + index] * 200 for index in range(n)], "echo": True, "max_tokens": 1},
        usual_routes=("completions",),
    ),
    HeavyRequest(
        "20 logprobs on 128 choices of {} tokens",
        256,
        lambda n: _128_SAMPLES | {"top_logprobs": 20, "max_tokens": n},
        usual_routes=("chat",),
    ),
    HeavyRequest(
        "256 prompts, of which 255 end at once and one goes on for {} tokens",
        8000,
        lambda n: {"prompts": [FINAL_WORD] * 255 + ["Hi"], "max_tokens": n, "temperature": 1},
        usual_routes=("completions stream",),
        key=BYSTANDER_KEY,
        is_one_long_sequence=True,
    ),
    HeavyRequest(
        "2 prompts with n of 128, for {} tokens",
        128,
        lambda n: _128_SAMPLES | {"prompts": words(2), "max_tokens": n},
        usual_routes=("completions stream",),
    ),
    HeavyRequest(
        "1,024 choices at the most urgent priority, for {} tokens",
        32,
        lambda n: _128_SAMPLES | {"prompts": words(8), "max_tokens": n, "priority": -1000},
        usual_routes=("completions stream",),
    ),
    HeavyRequest(
        "a prompt of {} tokens, with the bystander's key",
        30_000,
        _unique_prompt,
        usual_routes=("completions",),
        key=BYSTANDER_KEY,
        is_one_long_sequence=True,
    ),
    HeavyRequest(
        "a reply of {} tokens",
        32_000,
        lambda n: {"max_tokens": n},
        usual_routes=("responses stream", "triton-generate", "triton-grpc"),
        is_one_long_sequence=True,
    ),
]


def heavy_cases(every_route: bool) -> Iterator[Case]:
    for heavy in HEAVY_REQUESTS:
        for route in routes_that_take(heavy.fields(1), heavy.dialects):
            if every_route or not heavy.usual_routes or route.name in heavy.usual_routes:
                yield Case(
                    heavy.title,
                    route,
                    heavy.size,
                    sending(heavy.fields),
                    heavy.expected,
                    key=heavy.key,
                    scales=True,
                    is_one_long_sequence=heavy.is_one_long_sequence,
                )
