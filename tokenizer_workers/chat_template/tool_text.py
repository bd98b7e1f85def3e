"""Tools, calls and results as text, in the form that we parse, for a template that would drop them."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenizer_workers.chat_template.traits import Message, Tool

# A call's `name` and `arguments`.
Function = dict[str, Any]

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n"
    "To call one, reply with its name and arguments in this form:\n{example}"
)
_HERMES_EXAMPLE = '<tool_call>\n{"name": "...", "arguments": {...}}\n</tool_call>'
_EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}


def tool_instructions(tools: Sequence[Tool], tool_format: str) -> str:
    example = _HERMES_EXAMPLE if tool_format == "hermes" else write_calls([_EXAMPLE], tool_format)
    return _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools), example=example)


def write_calls(functions: list[Function], tool_format: str) -> str:
    write, opening, separator, closing = _FORMS[tool_format]
    return opening + separator.join(map(write, functions)) + closing


def with_calls_as_text(message: Message, tool_format: str) -> Message:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    if functions := [call["function"] for call in message.pop("tool_calls")]:
        message["content"] += write_calls(functions, tool_format)
    return message


def result_as_text(message: Message) -> Message:
    return message | {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def as_object(arguments: Any) -> dict[str, Any]:
    """A client may send back arguments that were cut short, or none at all."""
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments in ("", None) else {"arguments": arguments}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _arguments(function: Function) -> Iterable[tuple[str, Any]]:
    return as_object(function["arguments"]).items()


def _untyped(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _hermes(function: Function) -> str:
    return f"<tool_call>\n{_json(function)}\n</tool_call>"


def _llama3(function: Function) -> str:
    return _json({"name": function["name"], "parameters": function["arguments"]})


def _python(function: Function) -> str:
    arguments = ", ".join(
        f"{name}={_json(value) if isinstance(value, str) else repr(value)}"
        for name, value in _arguments(function)
    )
    return f"{function['name']}({arguments})"


def _qwen3_xml(function: Function) -> str:
    parameters = "".join(
        f"<parameter={name}>\n{_untyped(value)}\n</parameter>\n" for name, value in _arguments(function)
    )
    return f"<tool_call>\n<function={function['name']}>\n{parameters}</function>\n</tool_call>"


def _glm(function: Function) -> str:
    arguments = "".join(
        f"<arg_key>{name}</arg_key><arg_value>{_untyped(value)}</arg_value>"
        for name, value in _arguments(function)
    )
    return f"<tool_call>{function['name']}{arguments}</tool_call>"


def _harmony(function: Function) -> str:
    header = f"<|channel|>commentary to=functions.{function['name']}"
    return f"{header}<|message|>{_json(function['arguments'])}<|call|>"


def _gemma4(function: Function) -> str:
    return f"<|tool_call>call:{function['name']}{_gemma4_value(as_object(function['arguments']))}<tool_call|>"


def _gemma4_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_gemma4_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma4_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


# How one call is written, and what comes before, between and after the calls.
_FORMS: dict[str, tuple[Callable[[Function], str], str, str, str]] = {
    "hermes": (_hermes, "", "", ""),
    "llama3": (_llama3, "", "; ", ""),
    "pythonic": (_python, "[", ", ", "]"),
    "mistral": (_json, "[TOOL_CALLS][", ", ", "]"),
    "granite": (_json, "<|tool_call|>[", ", ", "]"),
    "qwen3_xml": (_qwen3_xml, "", "\n", ""),
    "harmony": (_harmony, "", "<|start|>assistant", ""),
    "gemma4": (_gemma4, "", "", ""),
    "glm": (_glm, "", "", ""),
    "olmo3": (_python, "<function_calls>", "\n", "</function_calls>"),
    "lfm2": (_python, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "phi4_mini": (_json, "<|tool_call|>[", ", ", "]<|/tool_call|>"),
}
