"""Reads a schema as a list of simple cases, for syntaxes other than JSON, which llguidance cannot write."""

import re
from typing import Any

from tokenizer_workers.structured_output.json_schema import TYPE_KEYWORDS, ReducedSchema, Schema
from tokenizer_workers.structured_output.lark_builder import ANY_TEXT, Terminal, all_of, one_of, regex

# Has one `type`, and maybe that type's keywords or an `enum`.
Case = dict[str, Any]

_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
# Definitions that each refer to the next twice have exponentially many.
_MAX_VISITS = 4096

_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_CLOCK_DURATION = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR_DURATION = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_SHORT_IPV6 = "|".join(
    (f"{_GROUP}(:{_GROUP}){{{before - 1}}}" if before else "")
    + "::"
    + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P({_CALENDAR_DURATION}({_CLOCK_DURATION})?|{_CLOCK_DURATION}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|{_SHORT_IPV6}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
_PATTERN_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
# JSON Schema's regexes are JavaScript's, where these are ASCII.
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


class NotWritable(Exception):
    """The schema may be sound, but this syntax cannot express it."""


def cases(schema: Schema, document: ReducedSchema) -> list[Case]:
    """A value fits the schema if it fits one of these."""
    found: list[Case] = []
    unvisited = [schema]
    for _ in range(_MAX_VISITS):
        if not unvisited:
            return found
        part = unvisited.pop()
        if part is False:
            continue
        part = _merged(part)
        if "$ref" in part:
            unvisited.append(_merged(_but(part, "$ref"), document.definitions[part["$ref"]]))
        elif "allOf" in part:
            unvisited.append(_merged(_but(part, "allOf"), *part["allOf"]))
        elif keyword := next((name for name in ("anyOf", "oneOf") if name in part), None):
            # llguidance has refused a `oneOf` whose alternatives overlap.
            alternatives = [each for each in reversed(part[keyword]) if each is not False]
            unvisited += [_merged(_but(part, keyword), alternative) for alternative in alternatives]
        else:
            found += _by_type(part)
    raise NotWritable


def _but(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return {name: value for name, value in schema.items() if name != keyword}


def _merged(*schemas: Schema) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for schema in schemas:
        if schema is True:
            continue
        if schema is False or any(merged.get(name, value) != value for name, value in schema.items()):
            raise NotWritable
        # `additionalProperties` and `items` depend on the keywords beside them.
        for first, second in [(merged, schema), (schema, merged)]:
            for rest, listed in [("additionalProperties", "properties"), ("items", "prefixItems")]:
                if rest in first and listed in second and listed not in first:
                    raise NotWritable
        merged |= schema
    return merged


def _by_type(schema: dict[str, Any]) -> list[Case]:
    types = schema.get("type", _ALL_TYPES)
    types = types if isinstance(types, list) else [types]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    values_by_type: dict[str, list[Any]] = {}
    for value in values or ():
        type_name = _TYPES.get(type(value), "null")
        is_number = type_name == "integer" and "integer" not in types
        values_by_type.setdefault("number" if is_number else type_name, []).append(value)
    found = []
    for type_name in types:
        keywords = TYPE_KEYWORDS.get("number" if type_name == "integer" else type_name, set())
        case = {"type": type_name} | {name: value for name, value in schema.items() if name in keywords}
        if values is None:
            found.append(case)
        elif type_name in values_by_type:
            found.append(case | {"enum": values_by_type[type_name]})
    return found


def unquoted_string(case: Case) -> Terminal:
    """The strings of a case, as they are, with no escapes."""
    conditions = []
    if "enum" in case:
        conditions.append(one_of(case["enum"]))
    if "format" in case:
        conditions.append(regex(_FORMAT_PATTERNS[case["format"]]))
    if "pattern" in case:
        conditions.append(regex(_whole_text_pattern(case["pattern"])))
    if "minLength" in case or "maxLength" in case:
        longest = int(case["maxLength"]) if "maxLength" in case else ""
        conditions.append(regex(f"(?s:.{{{int(case.get('minLength', 0))},{longest}}})"))
    return all_of(conditions) if conditions else ANY_TEXT


def _whole_text_pattern(pattern: str) -> str:
    """A schema's pattern is searched for, and a terminal's must match from end to end."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(
                re.sub(r"\\.", lambda match: _ASCII_CLASSES.get(match[0], match[0]), piece)
            )
    whole = []
    for pieces in alternatives:
        pieces = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
        if "^" in pieces or "$" in pieces:
            raise NotWritable
        whole.append("".join(pieces))
    return f"(?:{'|'.join(whole)})"
