"""Reads a body strictly, and names the field at fault."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from tokenline.errors import InvalidRequest, RequestTooLarge, UnsupportedParameter

MAX_BODY_BYTES = 8 << 20
_MAX_DEPTH = 64
# Where pydantic's parser stops.
_PARSER_DEPTH = 200

Parsed = TypeVar("Parsed", bound=BaseModel)


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestTooLarge(f"The body is over the limit of {MAX_BODY_BYTES} bytes.")


def read_json(raw: bytes) -> dict[str, Any]:
    check_body_size(len(raw))
    try:
        content = from_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(f"The body is nested more than {_PARSER_DEPTH} deep.") from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return content


def parse_body(kind: type[Parsed], content: dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:200]
    if first["type"] == "extra_forbidden":
        raise UnsupportedParameter(f"`{place}` is not supported.", place)
    problem = first["msg"].removeprefix("Value error, ")
    problem = "Input should be an object" if first["type"] == "model_type" else problem
    raise InvalidRequest(f"`{place}`: {problem}.", place)


class Strict(BaseModel):
    """Null means unset, and an unknown field is refused unless its value asks for nothing."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Unimplemented fields, with the values at which they would change nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that are notes for other systems, and cannot change a result.
    notes: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {
            # Data frames export whole numbers as 3.0.
            name: int(value)
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
            else value
            for name, value in content.items()
            if value is not None and name not in cls.notes and value not in cls.neutral.get(name, ())
        }


def _plain(value: Any, depth: int = 0) -> Any:
    """Free-form JSON must fit every format that it will travel in."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"Input is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _plain(inner, depth + 1)
    elif isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        raise ValueError("A number is out of range")
    return value


JsonObject = Annotated[dict[str, Any], BeforeValidator(_plain)]


def parse_translated(kind: type[Parsed], content: dict[str, Any], their_names: dict[str, str]) -> Parsed:
    """For fields that a dialect has renamed: an error names the one that the client wrote."""
    try:
        return parse_body(kind, content)
    except InvalidRequest as error:
        ours = re.split(r"[.\[]", error.param or "")[0]
        theirs = their_names.get(ours, ours)
        param = (error.param or "").replace(ours, theirs, 1)
        raise type(error)(error.message.replace(f"`{ours}", f"`{theirs}", 1), param) from None
