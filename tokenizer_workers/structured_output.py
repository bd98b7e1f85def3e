"""Writes what a request must produce as an llguidance grammar."""

import json
from typing import Any

from llguidance import LLMatcher

from tokenline.protocol.request import Chat, Constraint

# One fixed spacing, or a model can spend its whole budget on whitespace.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def constraint_grammar(constraint: Constraint) -> str:
    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    if constraint.choices:
        return "start: " + " | ".join(map(_literal, constraint.choices))
    return f"start: {_json_rule(constraint.schema or {})}"


def tool_call_grammar(chat: Chat, answer: Constraint | None = None) -> str:
    """One call, or a JSON list of them, to the tools that `tool_choice` allows. Or else the `answer`."""
    names = chat.required_tools or chat.allowed_tools
    functions = [tool["function"] for tool in chat.tools if not names or tool["function"]["name"] in names]
    rules = [
        f"start: calls | answer\nanswer: %lark {{\n{constraint_grammar(answer)}\n}}"
        if answer
        else "start: calls",
        "calls: call" if chat.single_call else 'calls: call | "[" call (", " call)* "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"])}, "arguments": '
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        rules += [
            f'call_{index}: {_literal(opening)} arguments_{index} "}}"',
            f"arguments_{index}: {_json_rule(schema)}",
        ]
    return "\n".join(rules)
