"""Reduces a JSON Schema to the keywords that constrain something, and refuses those that llguidance lacks."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any] | bool

# By the type of value that they apply to. Keywords that are not listed here are annotations.
TYPE_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "additionalItems", "prefixItems", "minItems", "maxItems"},
    "object": {
        "properties",
        "additionalProperties",
        "patternProperties",
        "required",
        "minProperties",
        "maxProperties",
    },
}
_COMMON_KEYWORDS = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_UNSUPPORTED_TYPE_KEYWORDS = {
    "array": {"uniqueItems", "contains", "unevaluatedItems"},
    "object": {
        "propertyNames",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedProperties",
    },
}
_UNSUPPORTED_COMMON_KEYWORDS = {"not", "if", "$dynamicRef", "$recursiveRef"}
_UNSUPPORTED = _UNSUPPORTED_COMMON_KEYWORDS.union(*_UNSUPPORTED_TYPE_KEYWORDS.values())
_CONSTRAINING = _COMMON_KEYWORDS.union(_UNSUPPORTED, *TYPE_KEYWORDS.values())
_TYPE_OF_KEYWORD = {
    keyword: type_name
    for table in (TYPE_KEYWORDS, _UNSUPPORTED_TYPE_KEYWORDS)
    for type_name, keywords in table.items()
    for keyword in keywords
}
# Where subschemas are: as the value, in a list, or by name.
_NESTING = {"items", "additionalItems", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NESTING_BY_NAME = {"properties", "patternProperties"}
# Any other is an annotation, as the standard has it.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Some generators bound every number by the largest double.
_HUGE_NUMBER = 1e308
# llguidance has no look-ahead, which pydantic writes for a Decimal and zod for an email address.
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
_DECIMAL = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
_ZOD_EMAIL_START = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
_EMAIL_START = r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@"
_DEFINITIONS = "#/$defs/"


class NotEnforceable(Exception):
    """The message says why, in the request's own terms."""


class ReducedSchema:
    """`root` and all that it refers to. Each `$ref` is rewritten to a key of `definitions`."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        # By the identity of what they point to, since one place has many spellings.
        self._references: dict[int, str] = {}
        self._unreduced: list[Any] = []
        self.definitions: dict[str, Schema] = {}
        self.root = self._reduce(document)
        while self._unreduced:
            target = self._unreduced.pop()
            self.definitions[self._references[id(target)]] = self._reduce(target)

    def standalone(self, schema: Schema) -> dict[str, Any]:
        """A part of this schema, with the definitions that it needs."""
        if isinstance(schema, bool):
            return {} if schema else {"allOf": [False]}
        needed: dict[str, Schema] = {}
        unvisited: list[Schema] = [schema]
        while unvisited:
            part = unvisited.pop()
            if not isinstance(part, dict):
                continue
            unvisited += _subschemas(part)
            if "$ref" in part and (name := part["$ref"].removeprefix(_DEFINITIONS)) not in needed:
                needed[name] = self.definitions[part["$ref"]]
                unvisited.append(needed[name])
        return schema | {"$defs": needed} if needed else schema

    def _reduce(self, schema: Any) -> Any:
        """What is no schema is left for llguidance to refuse."""
        if isinstance(schema, list):
            return [self._reduce(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        if "not" in schema and _allows_all(schema["not"]):
            return False
        reduced: dict[str, Any] = {}
        for keyword, value in schema.items():
            if _constrains_nothing(keyword, schema):
                continue
            if keyword in _UNSUPPORTED:
                raise NotEnforceable(f"the keyword `{keyword}` is not supported.")
            if keyword == "$ref":
                value = self._renamed(value)
            elif keyword == "pattern" and isinstance(value, str):
                value = _without_known_look_ahead(value)
            elif keyword in _NESTING:
                value = self._reduce(value)
            elif keyword in _NESTING_BY_NAME and isinstance(value, dict):
                value = {name: self._reduce(subschema) for name, subschema in value.items()}
            reduced[keyword] = value
        # A discriminator says that no value fits two alternatives.
        if "discriminator" in schema and "oneOf" in reduced and "anyOf" not in reduced:
            reduced["anyOf"] = reduced.pop("oneOf")
        return reduced

    def _renamed(self, reference: Any) -> str:
        if not isinstance(reference, str):
            raise NotEnforceable("a `$ref` must be a string.")
        target = self._look_up(reference)
        if id(target) not in self._references:
            self._references[id(target)] = f"{_DEFINITIONS}{len(self._references)}"
            self._unreduced.append(target)
        return self._references[id(target)]

    def _look_up(self, reference: str) -> Any:
        address, _, fragment = unquote(reference).partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named_schemas["#" + fragment]
            target: Any = self._named_schemas[address.rpartition("/")[2]] if address else self._document
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key)] if isinstance(target, list) else target[key]
        except (LookupError, TypeError, ValueError):
            raise NotEnforceable(f"the `$ref` {reference!r:.100} points to nothing in the schema.") from None
        return target

    @cached_property
    def _named_schemas(self) -> dict[str, Any]:
        """By `$anchor`, and by the last part of `$id`."""
        named = {}
        unvisited: list[Any] = [self._document]
        while unvisited:
            value = unvisited.pop()
            if isinstance(value, list):
                unvisited += value
            elif isinstance(value, dict):
                unvisited += value.values()
                if isinstance(value.get("$id"), str):
                    named[value["$id"].removesuffix("#").rpartition("/")[2]] = value
                if isinstance(value.get("$anchor"), str):
                    named["#" + value["$anchor"]] = value
        return named


def _without_known_look_ahead(pattern: str) -> str:
    if pattern.startswith(_ZOD_EMAIL_START):
        return _EMAIL_START + pattern.removeprefix(_ZOD_EMAIL_START)
    return _DECIMAL if pattern == _PYDANTIC_DECIMAL else pattern


def _subschemas(schema: dict[str, Any]) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in _NESTING:
            yield from value if isinstance(value, list) else [value]
        elif keyword in _NESTING_BY_NAME and isinstance(value, dict):
            yield from value.values()


def _allows_all(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return all(_constrains_nothing(keyword, schema) for keyword in schema)


def _may_be(type_name: str, schema: dict[str, Any]) -> bool:
    types = schema.get("type", type_name)
    types = types if isinstance(types, list) else [types]
    return type_name in types or (type_name == "number" and "integer" in types)


def _constrains_nothing(keyword: str, schema: dict[str, Any]) -> bool:
    value = schema[keyword]
    if keyword not in _CONSTRAINING:
        return True
    if keyword in _TYPE_OF_KEYWORD and not _may_be(_TYPE_OF_KEYWORD[keyword], schema):
        return True
    match keyword:
        case "format":
            return value not in FORMATS
        case "pattern":
            return value in ("", ".*")
        case "minLength" | "minItems" | "minProperties":
            return bool(value == 0)
        case "minimum" | "exclusiveMinimum":
            return isinstance(value, int | float) and value <= -_HUGE_NUMBER
        case "maximum" | "exclusiveMaximum":
            return isinstance(value, int | float) and value >= _HUGE_NUMBER
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "not":
            return value is False
        case "if":
            return _allows_all(schema.get("then", True)) and _allows_all(schema.get("else", True))
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "propertyNames":
            if isinstance(value, dict) and value.get("type") in ("string", ["string"]):
                return all(name == "type" or _constrains_nothing(name, value) for name in value)
            return _allows_all(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(each == [] or _allows_all(each) for each in value.values())
    return False
