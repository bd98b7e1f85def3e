"""The limits of docs/limits.md: a request at each and one past it, on every route that has its fields."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.limits.case import Case, sending
from benchmarks.limits.checkpoint import CHAT_TEMPLATE_TOKENS, CONTEXT, GREEDY_WORD
from benchmarks.limits.dialects import Fields, routes_that_take
from benchmarks.limits.outcomes import Expected

# Below this are special tokens and single bytes.
_FIRST_WORD_ID = 300


@dataclass(frozen=True)
class Limit:
    # With `{}` for the size.
    title: str
    most: int
    # A request of that size.
    fields: Callable[[int], Fields]
    status: int = 400
    # How far under the limit the request at it stays, where the server counts some framing too.
    margin: int = 0
    # Empty for all.
    dialects: tuple[str, ...] = ()


def words(count: int, length: int = 8) -> list[str]:
    """All different, and never in a greedy reply."""
    return [f"w{index}".ljust(length, "z") for index in range(count)]


def _word_ids(count: int) -> list[int]:
    return list(range(_FIRST_WORD_ID, _FIRST_WORD_ID + count))


def _message(num_tokens: int) -> Fields:
    return {"role": "user", "content": GREEDY_WORD * num_tokens}


def _tool(name: str, description: str = "") -> Fields:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": {}}}


def _tools_of(num_characters: int) -> list[Fields]:
    length = max(0, num_characters - len(json.dumps([_tool("f")])))
    return [_tool("f", (GREEDY_WORD * length)[:length])]


def _schema_of(num_characters: int) -> Fields:
    schema = {"enum": words(num_characters // 110, 100), "title": ""}
    return schema | {"title": "t" * (num_characters - len(json.dumps(schema)))}


def _nested(depth: int, innermost: Any, wrap: Callable[[Any], Any]) -> Any:
    for _ in range(depth - 1):
        innermost = wrap(innermost)
    return innermost


def _nested_schema(depth: int) -> Fields:
    return _nested(depth, {"type": "integer"}, lambda items: {"type": "array", "items": items})


def prompts_of(num_ids: int) -> list[list[int]]:
    """Alike, so that the prefix cache spares the worker. Small ids keep the body under its own limit."""
    length = CONTEXT // 2
    return [[40] * min(length, num_ids - start) for start in range(0, num_ids, length)]


def _choices(count: int) -> Fields:
    n = max(divisor for divisor in range(1, 129) if count % divisor == 0)
    return {"prompts": words(count // n), "n": n, "temperature": 1}


def _history_with_calls(num_calls: int) -> Fields:
    calls = [{"id": "c", "function": {"name": "f"}}] * num_calls
    messages = [_message(1), {"role": "assistant", "tool_calls": calls}, _message(1)]
    return {"messages": messages, "truncate_prompt_tokens": 100}


def _history_with_arguments(num_values: int) -> Fields:
    """These numbers are the slowest to write out."""
    call = {"id": "c", "function": {"name": "f", "arguments": {"a": [3e-300] * (num_values - 1)}}}
    messages = [_message(1), {"role": "assistant", "tool_calls": [call]}, _message(1)]
    return {"messages": messages, "truncate_prompt_tokens": 100}


def _blocks(count: int) -> Fields:
    """With the message that holds them. The system prompt's are counted apart."""
    block = {"type": "text", "text": "a"}
    return {
        "system": [block] * 20_000,
        "messages": [{"role": "user", "content": [block] * (count - 1)}],
        "truncate_prompt_tokens": 100,
    }


_LENIENT = ("chat", "completions", "responses", "messages", "count-tokens")
_WITH_CALLS = ("chat", "messages", "native", "inbox")
_NOT_CHATS = ("completions", "tgi", "triton-generate", "triton-infer", "triton-grpc", "native", "inbox")

LIMITS = [
    Limit("a body of {} bytes", 8 << 20, lambda n: {"body_bytes": n}, status=413),
    Limit(
        "a gzip body of {} bytes when decoded",
        8 << 20,
        lambda n: {"body_bytes": n, "gzip_members": 1},
        status=413,
    ),
    Limit("a gzip body of {} members", 1024, lambda n: {"gzip_members": n}),
    Limit("{} ignored fields", 64, lambda n: {"unknown_keys": n}, dialects=_LENIENT),
    Limit("a body nested {} deep", 200, lambda n: {"user": _nested(n, 1, lambda value: [value])}),
    Limit(
        "prompt and reply of {} tokens",
        CONTEXT,
        lambda n: {"text": GREEDY_WORD * (n - 1), "max_tokens": 1},
        dialects=_NOT_CHATS,
    ),
    Limit(
        "chat and reply of {} tokens",
        CONTEXT,
        lambda n: {"messages": [_message(n - 1 - CHAT_TEMPLATE_TOKENS)], "max_tokens": 1},
    ),
    Limit("{} prompts", 1024, lambda n: {"prompts": words(n)}),
    Limit("{} rows", 256, lambda n: {"rows": words(n)}),
    Limit("{} prompt ids in all", 1 << 21, lambda n: {"token_ids": prompts_of(n)}),
    Limit("n of {}", 128, lambda n: {"n": n, "temperature": 1}),
    Limit("best_of {}", 128, lambda n: {"best_of": n, "temperature": 1}),
    Limit("{} choices", 1024, _choices),
    Limit("{} beams", 16, lambda n: {"beam_width": n}),
    Limit("{} messages", 10_000, lambda n: {"messages": [_message(1)] * n}),
    Limit("{} tool calls", 5000, _history_with_calls, dialects=_WITH_CALLS),
    Limit("{} values in a call's arguments", 100_000, _history_with_arguments, dialects=_WITH_CALLS),
    Limit("{} messages and content blocks", 30_000, _blocks),
    Limit("{} tools", 512, lambda n: {"tools": list(map(_tool, words(n)))}),
    Limit("{} stop strings", 64, lambda n: {"stop": words(n, 1024)}),
    Limit("stop strings of {} characters", 1024, lambda n: {"stop": words(64, n)}),
    Limit("{} stop ids", 256, lambda n: {"stop_token_ids": _word_ids(n)}),
    Limit("{} logit biases", 4096, lambda n: {"logit_bias": dict.fromkeys(_word_ids(n), 1)}),
    Limit("{} bad words", 1024, lambda n: {"bad_words": words(n)}),
    Limit("bad words of {} characters", 256, lambda n: {"bad_words": words(64, n)}),
    Limit("a word list of {} ids", 4096, lambda n: {"bad_words_list": _word_ids(n) + list(range(1, n + 1))}),
    Limit("{} top logprobs", 20, lambda n: {"top_logprobs": n}),
    Limit("a schema of {} characters", 200_000, lambda n: {"guided_json": _schema_of(n)}, margin=100),
    Limit(
        "a regex of {} characters",
        200_000,
        lambda n: {"guided_regex": "|".join(words(n // 100 + 1, 99))[:n]},
        margin=100,
    ),
    Limit("tools of {} characters", 200_000, lambda n: {"tools": _tools_of(n)}),
    Limit("a schema nested {} deep", 64, lambda n: {"guided_json": _nested_schema(n)}),
    Limit("{} JSON strings", 1 << 18, lambda n: {"user": [""] * n}, margin=100),
    Limit("{} metadata entries", 1024, lambda n: {"metadata": dict.fromkeys(words(n), "")}),
    Limit(
        "a text of {} tokens",
        1 << 21,
        lambda n: {"text": " a" * n},
        dialects=("tokenize", "tgi-tokenize"),
    ),
    Limit("{} ids", 1 << 21, lambda n: {"tokens": [40] * n}),
]


def limit_cases() -> Iterator[Case]:
    for limit in LIMITS:
        action = sending(limit.fields)
        refused = Expected((limit.status,), mentions=str(limit.most))
        for route in routes_that_take(limit.fields(1), limit.dialects):
            yield Case(f"at the limit, {limit.title}", route, limit.most - limit.margin, action)
            yield Case(f"past the limit, {limit.title}", route, limit.most + 1, action, refused)
