"""Reads a body strictly, and names the field at fault."""

import re
from codecs import BOM_UTF8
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
        content = from_json(raw.removeprefix(BOM_UTF8))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(f"The body is nested more than {_PARSER_DEPTH} deep.") from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return content


def parse_body(body_type: type[Parsed], content: dict[str, Any]) -> Parsed:
    try:
        return body_type.model_validate(content)
    except ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
    param = _field_path(first_error["loc"])
    if first_error["type"] == "extra_forbidden":
        raise UnsupportedParameter(f"`{param}` is not supported.", param)
    if first_error["type"] == "model_type":
        # Pydantic's message would name one of our classes.
        problem = "Input should be an object"
    else:
        problem = first_error["msg"].removeprefix("Value error, ")
    raise InvalidRequest(f"`{param}`: {problem}.", param)


def parse_translated(
    body_type: type[Parsed], content: dict[str, Any], client_names: dict[str, str]
) -> Parsed:
    """For fields that a dialect has renamed: an error names the one that the client wrote."""
    try:
        return parse_body(body_type, content)
    except InvalidRequest as error:
        path = error.param or ""
        native_name = re.split(r"[.\[]", path)[0]
        client_name = client_names.get(native_name, native_name)
        message = error.message.replace(f"`{native_name}", f"`{client_name}", 1)
        raise type(error)(message, path.replace(native_name, client_name, 1)) from None


def _field_path(location: tuple[int | str, ...]) -> str:
    """Such as `messages[0].role`."""
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in location]
    return "".join(steps)[1:200]


class StrictModel(BaseModel):
    """Null means unset, and an unknown field is refused unless its value asks for nothing.

    A subclass's name and docstring are public: /openapi.json has them.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Unimplemented fields, with the values at which they would change nothing.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that are meant for other systems, and cannot change a result.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        kept = {}
        for name, value in content.items():
            if value is None or name in cls.ignored_fields or value in cls.no_op_values.get(name, ()):
                continue
            kept[name] = _int_if_whole(value)
        return kept


def _int_if_whole(value: Any) -> Any:
    """Data frames export whole numbers as 3.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _check_json_limits(value: Any, depth: int = 0) -> Any:
    """Free-form JSON must fit every format that it will travel in."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"Input is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            _check_json_limits(child, depth + 1)
    elif isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        raise ValueError("A number is out of range")
    return value


JsonObject = Annotated[dict[str, Any], BeforeValidator(_check_json_limits)]
