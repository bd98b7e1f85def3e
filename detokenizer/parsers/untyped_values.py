"""Writes arguments that come as plain text, such as `5`, with the types that the tool's schema gives them."""

import json
from typing import Any, NoReturn

from detokenizer.parsers.calls import CallWriter, json_string_content
from detokenizer.parsers.literals import PYTHON, PYTHON_CONSTANTS, copy_literal
from detokenizer.parsers.reader import Mismatch, Reader

_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# How many parts of a schema are looked at. It may be large, or refer to itself.
_MAX_SUBSCHEMAS = 64
# No number or constant is longer.
_MAX_SCALAR_LENGTH = 128
_MAX_PYTHON_LENGTH = 4096


class UntypedArguments:
    """A string streams. Any other value waits for its end, since it is a string too if it does not parse."""

    def __init__(self, call: CallWriter) -> None:
        self._call = call
        self._has_keys = False
        self._types: set[str] = set()
        # None once the value is known to be a string.
        self._held: list[str] | None = None
        self._start = ""

    def begin_value(self, key: str) -> None:
        self._call.write(f'{", " if self._has_keys else "{"}"{json_string_content(key)}": ')
        self._has_keys = True
        self._types = _allowed_types(self._call.parameters, key)
        self._held = []
        self._start = ""
        if self._types == {"string"}:
            self._begin_string()

    def write(self, text: str) -> None:
        if self._held is None:
            self._call.write(json_string_content(text))
            return
        self._held.append(text)
        self._start += text[: _MAX_SCALAR_LENGTH - len(self._start)]
        if len(self._start) == _MAX_SCALAR_LENGTH and not self._may_be_nested():
            self._begin_string()

    def end_value(self) -> None:
        if self._held is not None:
            if typed := _as_json("".join(self._held).strip(), self._types):
                self._call.write(typed)
                return
            self._begin_string()
        self._call.write('"')

    def end_call(self) -> None:
        self._call.write("}" if self._has_keys else "{}")
        self._call.end()

    def _may_be_nested(self) -> bool:
        is_allowed = "string" not in self._types or bool(self._types & {"array", "object"})
        return is_allowed and self._start.lstrip().startswith(("{", "["))

    def _begin_string(self) -> None:
        self._call.write('"' + json_string_content("".join(self._held or ())))
        self._held = None


def _as_json(text: str, types: set[str]) -> str | None:
    """None if the text is best taken as a string."""
    # Templates print values as Python does, and so their models do.
    if types:
        text = PYTHON_CONSTANTS.get(text, text)
    must_not_be_string = bool(types) and "string" not in types
    json_type = _json_type(text)
    if json_type is None:
        return _from_python(text) if must_not_be_string else None
    fits = json_type in types or (json_type == "integer" and "number" in types)
    return text if json_type != "string" and (fits or "string" not in types) else None


def _json_type(text: str) -> str | None:
    try:
        return _JSON_TYPES[type(json.loads(text, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _from_python(text: str) -> str | None:
    if len(text) > _MAX_PYTHON_LENGTH:
        return None
    reader = Reader()
    reader.feed(text)
    reader.end(is_cut=False)
    pieces: list[str] = []
    try:
        next(copy_literal(reader, pieces.append, PYTHON), None)
    except Mismatch:
        return None
    return "".join(pieces) if reader.model_stopped_here else None


def _allowed_types(parameters: dict[str, Any], key: str) -> set[str]:
    """Empty if the schema does not say. Nothing has checked that it is a valid one."""
    schemas = [_lookup(parameters, ["properties", key]) or parameters.get("additionalProperties")]
    types: set[str] = set()
    for _ in range(_MAX_SUBSCHEMAS):
        if not schemas:
            break
        schema = schemas.pop()
        if not isinstance(schema, dict):
            continue
        types.update(name for name in _items(schema, "type") if isinstance(name, str))
        values = _items(schema, "enum") + ([schema["const"]] if "const" in schema else [])
        types.update(_JSON_TYPES.get(type(value), "array") for value in values)
        if schema.get("nullable") is True:
            types.add("null")
        for keyword in ("anyOf", "oneOf", "allOf"):
            schemas += _items(schema, keyword)
        if isinstance(reference := schema.get("$ref"), str):
            schemas.append(_lookup(parameters, reference.split("/", _MAX_SUBSCHEMAS)[1:]))
    return types


def _items(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return list(value[:_MAX_SUBSCHEMAS]) if isinstance(value, list | tuple) else [value]


def _lookup(schema: Any, path: list[str]) -> Any:
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
