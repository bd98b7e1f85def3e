"""The grammar of tool calls, in each format that models write them in."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizer_workers.structured_output.arguments import (
    Arguments,
    GemmaArguments,
    GlmArguments,
    PythonicArguments,
    QwenXmlArguments,
)
from tokenizer_workers.structured_output.json_schema import NotEnforceable, ReducedSchema
from tokenizer_workers.structured_output.lark_builder import (
    ANY_TEXT,
    FIXED_SPACING,
    OPTIONAL_SPACING,
    SPACE,
    LarkBuilder,
    Part,
    Terminal,
    concatenation,
    json_expression,
    one_of,
    regex,
)
from tokenline.protocol.reply_formats import JSON_TOOL_FORMAT

_COMMA = regex(", ?")
_COLON = regex(": ?")
_MISTRAL_ID = regex("[a-zA-Z0-9]{9}")
# The formats whose arguments are not JSON.
ARGUMENT_SYNTAXES: dict[str, type[Arguments]] = {
    "qwen3_xml": QwenXmlArguments,
    "glm": GlmArguments,
    "gemma4": GemmaArguments,
    "pythonic": PythonicArguments,
    "olmo3": PythonicArguments,
    "lfm2": PythonicArguments,
}


@dataclass(frozen=True)
class Tool:
    name: str
    arguments: ReducedSchema

    @classmethod
    def of(cls, function: dict[str, Any], is_enforced: bool) -> "Tool":
        schema: dict[str, Any] = {"type": "object"}
        if is_enforced:
            schema |= function.get("parameters") or {"properties": {}}
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        try:
            return cls(function["name"], ReducedSchema(schema))
        except NotEnforceable as problem:
            raise NotEnforceable(f"in `{function['name']}`, {problem}") from None


@dataclass(frozen=True)
class Calls:
    """All of a reply's calls, as Lark expressions."""

    # What follows each marker that opens the first call.
    after_marker: dict[str, str]
    # Calls that begin a reply with no marker, and how a text would begin that a parser took for those.
    bare: str | None = None
    bare_start: Terminal | None = None


class CallWriter:
    def __init__(
        self, builder: LarkBuilder, tools: Sequence[Tool], tool_format: str, single_call: bool, in_text: bool
    ) -> None:
        """`in_text` says that the reply may be free text instead."""
        self._builder = builder
        self._format = tool_format
        self._single_call = single_call
        self._in_text = in_text
        self._arguments = {tool.name: self._write_arguments(tool) for tool in tools}

    def calls(self) -> Calls:
        text = self._builder.sequence
        match self._format:
            case "hermes":
                return self._each_between("<tool_call>", self._json_call(SPACE), SPACE, "</tool_call>")
            case "qwen3_xml":
                call = self._by_name(lambda name: text(SPACE, f"<function={name}>"))
                closing = (SPACE, "</function>", SPACE, "</tool_call>")
                calls = self._each_between("<tool_call>", call, *closing)
                # These models sometimes leave out the first tag.
                unwrapped = self._by_name(lambda name: text(f"{name}>"))
                later = self._more(f"{text(SPACE, '<tool_call>')} {call} {text(*closing)}")
                return Calls(calls.after_marker | {"<function=": f"{unwrapped} {text(*closing)} {later}"})
            case "glm":
                return self._each_between("<tool_call>", self._by_name(text), SPACE, "</tool_call>")
            case "gemma4":
                call = self._by_name(lambda name: text(f"call:{name}{{"))
                return self._each_between("<|tool_call>", call, "}", "<tool_call|>")
            case "mistral":
                return self._mistral()
            case "granite":
                return Calls(dict.fromkeys(["<|tool_call|>", "<tool_call>"], self._json_list()))
            case "phi4_mini":
                closed = f"{self._json_list()} ({text('<|/tool_call|>')})?"
                return Calls(
                    {"<|tool_call|>": closed, "functools[": self._rest_of_list(self._json_call(SPACE))}
                )
            case "olmo3":
                call = self._python_call(SPACE)
                later = self._more(self._python_call(regex(r",?[ \n]{1,4}")))
                return Calls({"<function_calls>": f"{call} {later} {text(SPACE, '</function_calls>')}"})
            case "lfm2":
                calls_list = self._rest_of_list(self._python_call(SPACE, "["), self._python_call())
                return Calls({"<|tool_call_start|>": f"{calls_list} {text('<|tool_call_end|>')}"})
            case "pythonic":
                return self._pythonic()
            case "llama3":
                return self._llama3()
        return self._bare_json()

    def harmony_call(self) -> str:
        """From the end of `<|start|>assistant`. The recipient comes before the channel or after it."""
        text = self._builder.sequence
        content_types = [(), (" json",), (" ", "<|constrain|>", "json"), ("<|constrain|>", "json")]
        header_end = self._builder.rule(*(text(*parts, "<|message|>") for parts in content_types))

        def header(name: str) -> str:
            before = text(f" to=functions.{name}", "<|channel|>", "commentary")
            after = text("<|channel|>", f"commentary to=functions.{name}")
            return f"({before} | {after}) {header_end}"

        return self._by_name(header)

    def _mistral(self) -> Calls:
        """Some versions give each call an id, in either form."""
        text = self._builder.sequence

        def head(name: str) -> str:
            return f"({text(name, '[ARGS]')} | {text(name, '[CALL_ID]', _MISTRAL_ID, '[ARGS]')})"

        each = self._each_between("[TOOL_CALLS]", self._by_name(head)).after_marker["[TOOL_CALLS]"]
        call_id = text(_COMMA, '"id"', _COLON, '"', _MISTRAL_ID, '"')
        return Calls({"[TOOL_CALLS]": self._builder.rule(each, self._json_list(f"({call_id})?"))})

    def _pythonic(self) -> Calls:
        later = self._python_call()
        marked = self._rest_of_list(self._python_call(SPACE, "["), later)
        return Calls(
            self._after_python_markers(marked),
            bare=self._rest_of_list(self._python_call("[", is_bare=True), later),
            bare_start=regex(r"\s*\[\s*[\w.-]+\s*\("),
        )

    def _llama3(self) -> Calls:
        key = one_of(['"parameters"', '"arguments"'])
        later = self._more(self._json_call(regex(r";?[ \n]{0,4}"), key=key))
        return Calls(
            self._after_python_markers(f"{self._json_call(SPACE, key=key)} {later}"),
            bare=f"{self._json_call(key=key, is_bare=True)} {later}",
            bare_start=self._object_naming_a_tool(r"\s*\{"),
        )

    def _after_python_markers(self, calls: str) -> dict[str, str]:
        closing = self._builder.sequence("<|python_end|>")
        return {"<|python_tag|>": calls, "<|python_start|>": f"{calls} ({closing})?"}

    def _bare_json(self) -> Calls:
        bare = self._json_call(is_bare=True)
        if not self._single_call:
            calls_list = self._rest_of_list(self._json_call("[", is_bare=True), self._json_call())
            bare = self._builder.rule(bare, calls_list)
        return Calls({}, bare=bare, bare_start=self._object_naming_a_tool(r"[\s\[]*\{"))

    def _object_naming_a_tool(self, opening: str) -> Terminal:
        names = one_of(map(json.dumps, self._arguments))
        return concatenation(regex(opening), ANY_TEXT, regex(r'"name"\s*:\s*'), names)

    def _write_arguments(self, tool: Tool) -> str:
        if syntax := ARGUMENT_SYNTAXES.get(self._format):
            return syntax(self._builder, tool.arguments).expression()
        spacing = FIXED_SPACING if self._format == JSON_TOOL_FORMAT else OPTIONAL_SPACING
        return self._builder.rule(json_expression(tool.arguments.standalone(tool.arguments.root), spacing))

    def _by_name(self, head: Callable[[str], str]) -> str:
        """Any tool's head, and then its arguments."""
        return self._builder.rule(*(f"{head(name)} {body}" for name, body in self._arguments.items()))

    def _head(self, parts: Sequence[Part], is_bare: bool) -> str:
        """A bare call competes with free text, which is one lexeme, or with JSON, which is many."""
        if not is_bare:
            return self._builder.sequence(*parts)
        return self._builder.sequence(SPACE, *parts) if self._in_text else self._builder.lexemes(*parts)

    def _json_call(
        self, *before: Part, key: Part = '"arguments"', is_bare: bool = False, last_keys: str = ""
    ) -> str:
        colon, comma = (": ", ", ") if self._format == JSON_TOOL_FORMAT else (_COLON, _COMMA)

        def head(name: str) -> str:
            return self._head([*before, "{", '"name"', colon, json.dumps(name), comma, key, colon], is_bare)

        return f'{self._by_name(head)} {last_keys} "}}"'

    def _python_call(self, *before: Part, is_bare: bool = False) -> str:
        return self._by_name(lambda name: self._head([*before, f"{name}("], is_bare)) + ' ")"'

    def _json_list(self, last_keys: str = "") -> str:
        first = self._json_call(SPACE, "[", last_keys=last_keys)
        return self._rest_of_list(first, self._json_call(last_keys=last_keys))

    def _rest_of_list(self, first: str, later: str | None = None) -> str:
        comma = self._builder.sequence(", " if self._format == JSON_TOOL_FORMAT else _COMMA)
        return f'{first} {self._more(f"{comma} {later or first}")} "]"'

    def _each_between(self, opening: str, call: str, *closing: Part) -> Calls:
        call = f"{call} {self._builder.sequence(*closing)}"
        return Calls({opening: f"{call} {self._more(f'{self._builder.sequence(SPACE, opening)} {call}')}"})

    def _more(self, call: str) -> str:
        return "" if self._single_call else f"({call})*"
