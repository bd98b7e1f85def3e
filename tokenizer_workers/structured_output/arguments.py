"""The grammar of a call's arguments, in the syntaxes other than JSON that models write them in.

Some values that fit a schema may be left out, such as keys that it does not list. None that does not fit is
ever let in.
"""

import json
import re
from abc import ABC, abstractmethod

from tokenizer_workers.structured_output.json_schema import ReducedSchema, Schema
from tokenizer_workers.structured_output.lark_builder import (
    OPTIONAL_SPACING,
    SPACE,
    LarkBuilder,
    Part,
    Terminal,
    all_of,
    json_expression,
    not_starting_with,
    one_of,
    regex,
    without,
)
from tokenizer_workers.structured_output.schema_cases import Case, NotWritable, cases, unquoted_string
from tokenline.schemas.limits import MAX_GRAMMAR_CHARACTERS

# Each value takes its own copy of the definitions that it needs, so a grammar can outgrow its schemas.
_MAX_CHARACTERS = 4 * MAX_GRAMMAR_CHARACTERS
# The rule for a key or a tuple's item refers to the next one's, and llguidance follows them on its stack.
_MAX_CHAINED_RULES = 256
_COMMA = regex(", ?")
_INTEGER = "-?(0|[1-9][0-9]*)"
_SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]+)?",
}


def _python_constants(case: Case) -> list[str]:
    """Templates print these as Python does, and so their models do."""
    if case["type"] == "boolean":
        return [str(value) for value in case.get("enum", [True, False])]
    return ["None"] if case["type"] == "null" else []


class Arguments(ABC):
    """Writes the rules for one tool. Methods return Lark expressions."""

    # What a key may look like.
    key_pattern = r"[\w.$@-]+"
    separator: Part = ""

    def __init__(self, builder: LarkBuilder, schema: ReducedSchema) -> None:
        self._builder = builder
        self._schema = schema
        self._num_chained_rules = 0

    def expression(self) -> str:
        objects = [case for case in self._cases(self._schema.root) if case["type"] == "object"]
        return self._any([self._members(case) for case in objects])

    @abstractmethod
    def _member(self, key: Part, schema: Schema) -> str:
        """A key with its value."""

    def _in_order(self, keys: list[str]) -> list[str]:
        return keys

    def _members(self, case: Case) -> str:
        if case.keys() & {"patternProperties", "minProperties", "maxProperties", "enum"}:
            raise NotWritable
        separator = self._builder.sequence(self.separator)
        others = case.get("additionalProperties", True)
        required = dict.fromkeys(case.get("required", ()), others)
        properties = case.get("properties", {})
        properties = properties | {key: schema for key, schema in required.items() if key not in properties}
        if not properties and others is not False:
            member = self._member(regex(self.key_pattern), others)
            return f"({member} ({separator} {member})*)?"
        self._count_chained_rules(len(properties))
        # From the last key back: the rest of the members, with one written already and with none.
        rest = first = '""'
        for key in reversed(self._in_order(list(properties))):
            if key not in required and not self._cases(properties[key]):
                continue
            if not re.fullmatch(self.key_pattern, key):
                raise NotWritable
            member = self._member(key, properties[key])
            if key in required:
                first, rest = f"{member} {rest}", self._builder.rule(f"{separator} {member} {rest}")
            else:
                first = self._builder.rule(f"{member} {rest}", first)
                rest = self._builder.rule(f"{separator} {member} {rest}", rest)
        return first

    def _count_chained_rules(self, count: int) -> None:
        self._num_chained_rules += count
        if self._num_chained_rules > _MAX_CHAINED_RULES:
            raise NotWritable

    def _cases(self, schema: Schema) -> list[Case]:
        if self._builder.num_characters > _MAX_CHARACTERS:
            raise NotWritable
        return cases(schema, self._schema)

    def _any(self, alternatives: list[str]) -> str:
        if not alternatives:
            raise NotWritable
        return self._builder.rule(*alternatives)

    def _json(self, schema: Schema) -> str:
        if self._builder.num_characters > _MAX_CHARACTERS:
            raise NotWritable
        return self._builder.rule(json_expression(self._schema.standalone(schema), OPTIONAL_SPACING))


class _TaggedArguments(Arguments):
    """A string is written as it is, and any other value as JSON. Only the schema tells which is which."""

    key_pattern = r"[^<>\s]([^<>\n]*[^<>\s])?"
    # At any of these, a parser would take the value to have ended.
    value_ends: tuple[str, ...]

    def expression(self) -> str:
        # The parser looks for each value's type among the schema's own `properties`.
        root = self._schema.root
        if isinstance(root, dict) and root.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            raise NotWritable
        return super().expression()

    def _value(self, schema: Schema, *closing: Part) -> str:
        all_cases = self._cases(schema)
        strings = [unquoted_string(case) for case in all_cases if case["type"] == "string"]
        others = [case for case in all_cases if case["type"] != "string"]
        end = self._builder.sequence(*closing)
        constants = [constant for case in others for constant in _python_constants(case)]
        if not strings:
            in_python = [f"{self._builder.sequence(constant)} {end}" for constant in constants]
            return self._any([f"{self._json(schema)} {end}", *in_python])
        if all("enum" in case for case in all_cases if case["type"] == "string"):
            listed = self._builder.sequence(
                without(one_of([*strings, *constants]), self.value_ends), *closing
            )
            return self._any([listed, *(f"{self._json(case)} {end}" for case in others)])
        # The lexer cannot follow a string and a scalar apart, so they are one terminal.
        scalars = [self._scalar(case) for case in others if case["type"] in _SCALARS]
        containers = [case for case in others if case["type"] not in _SCALARS]
        text = without(one_of(strings), self.value_ends)
        if {"type": "string"} in all_cases and all(len(case) == 1 for case in containers):
            # Any text fits, whichever way it is read.
            containers = []
        elif containers:
            text = not_starting_with(text, [regex(r"\s*[\[{]")])
        alternatives = [self._builder.sequence(one_of([text, *scalars]), *closing)]
        return self._any(alternatives + [f"{self._json(case)} {end}" for case in containers])

    def _scalar(self, case: Case) -> Terminal:
        # A string that reads as a number would get past a number's bounds.
        if len(case) > 1 and case["type"] != "null":
            raise NotWritable
        return regex(_SCALARS[case["type"]])


class QwenXmlArguments(_TaggedArguments):
    value_ends = ("</parameter>", "<parameter=", "</function>", "</tool_call>")

    def _member(self, key: Part, schema: Schema) -> str:
        opening = self._builder.sequence(SPACE, "<parameter=", key, ">\n")
        value = self._value(schema, "\n", "</parameter>")
        return self._builder.rule(f"{opening} {value}")


class GlmArguments(_TaggedArguments):
    value_ends = ("</arg_value>", "<arg_key>", "</tool_call>")

    def _member(self, key: Part, schema: Schema) -> str:
        opening = self._builder.sequence(SPACE, "<arg_key>", key, "</arg_key>", SPACE, "<arg_value>")
        return self._builder.rule(f"{opening} {self._value(schema, '</arg_value>')}")


class PythonicArguments(Arguments):
    """Keyword arguments. Values are JSON, or at the top also Python's constants and simple strings."""

    key_pattern = r"[A-Za-z_][A-Za-z0-9_-]*"
    separator = _COMMA

    def _member(self, key: Part, schema: Schema) -> str:
        values = [self._json(schema)]
        try:
            values += [self._builder.sequence(*parts) for parts in self._python_spellings(schema)]
        except NotWritable:
            values = values[:1]
        return self._builder.rule(f"{self._builder.sequence(key, '=')} {self._any(values)}")

    def _python_spellings(self, schema: Schema) -> list[tuple[Part, ...]]:
        spellings: list[tuple[Part, ...]] = []
        for case in self._cases(schema):
            spellings += [(constant,) for constant in _python_constants(case)]
            if case == {"type": "string"}:
                spellings.append((regex(r"""'([^'\\\x00-\x1f]|\\['"\\nrt])*'"""),))
            elif case["type"] == "string":
                spellings.append(("'", all_of([unquoted_string(case), regex(r"[^'\\\x00-\x1f]*")]), "'"))
        return spellings


class GemmaArguments(Arguments):
    """Like JSON, but keys are bare, and a string is written as it is between two markers."""

    separator = _COMMA
    _QUOTE = '<|"|>'

    def __init__(self, builder: LarkBuilder, schema: ReducedSchema) -> None:
        super().__init__(builder, schema)
        self._rules_by_schema: dict[str, str] = {}

    def _in_order(self, keys: list[str]) -> list[str]:
        """As its template lists them."""
        return sorted(keys, key=str.lower)

    def _member(self, key: Part, schema: Schema) -> str:
        return self._builder.rule(f"{self._builder.sequence(key, regex(': ?'))} {self._value(schema)}")

    def _value(self, schema: Schema) -> str:
        key = json.dumps(schema)
        if key not in self._rules_by_schema:
            name = self._rules_by_schema[key] = self._builder.reserve()
            self._builder.define(name, self._any([self._case(case) for case in self._cases(schema)]))
        return self._rules_by_schema[key]

    def _case(self, case: Case) -> str:
        match case["type"]:
            case "string":
                text = without(unquoted_string(case), [self._QUOTE, "<tool_call|>"])
                return self._builder.sequence(self._QUOTE, text, self._QUOTE)
            case "object":
                return f'"{{" {self._members(case)} "}}"'
            case "array":
                return f'"[" {self._items(case)} "]"'
        return self._json(case)

    def _items(self, case: Case) -> str:
        if "enum" in case or isinstance(case.get("items"), list):
            raise NotWritable
        comma = self._builder.sequence(_COMMA)
        leading, later = case.get("prefixItems", []), case.get("items", True)
        fewest = int(case.get("minItems", 0))
        most = len(leading) if later is False else None
        if "maxItems" in case:
            most = int(case["maxItems"]) if most is None else min(most, int(case["maxItems"]))
        if most == 0:
            return ""
        leading = (leading or [later])[:most]
        self._count_chained_rules(len(leading))
        rest = ""
        if most is None or most > len(leading):
            most_later = "" if most is None else most - len(leading)
            rest = f"({comma} {self._value(later)}){{{max(fewest - len(leading), 0)},{most_later}}}"
        for index in reversed(range(len(leading))):
            rest = self._builder.rule(f"{comma if index else ''} {self._value(leading[index])} {rest}")
            rest += "" if index < fewest else "?"
        return rest
