"""Reads a body strictly, and names the field at fault."""

import re
from codecs import BOM_UTF8
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from tokenline.errors import InvalidRequest, RequestTooLarge, UnsupportedParameter
from tokenline.schemas.field_policy import current_field_policy, near_miss
from tokenline.schemas.free_form import FreeFormBudget
from tokenline.schemas.json_text import parse_json
from tokenline.schemas.limits import MAX_BODY_BYTES as MAX_BODY_BYTES
from tokenline.schemas.limits import MAX_BODY_DEPTH, MAX_FIELDS
from tokenline.schemas.paused_gc import paused_gc

Parsed = TypeVar("Parsed", bound=BaseModel)


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestTooLarge(f"The body is over the limit of {MAX_BODY_BYTES} bytes.")


def read_json(raw: bytes) -> dict[str, Any]:
    check_body_size(len(raw))
    try:
        content = parse_json(raw.removeprefix(BOM_UTF8))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise InvalidRequest(f"The body is nested more than {MAX_BODY_DEPTH} deep.") from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return content


def parse_body(
    body_type: type[Parsed], content: dict[str, Any], budget: FreeFormBudget | None = None
) -> Parsed:
    """`budget` is for a request that is parsed in several parts."""
    try:
        with paused_gc():
            return body_type.model_validate(content, context=budget or FreeFormBudget())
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
    if not first_error["loc"]:
        raise InvalidRequest(f"The body: {problem}.")
    raise InvalidRequest(f"`{param}`: {problem}.", param)


def parse_translated(
    body_type: type[Parsed],
    content: dict[str, Any],
    client_names: dict[str, str],
    budget: FreeFormBudget | None = None,
) -> Parsed:
    """For fields that a dialect has renamed: an error names the one that the client wrote."""
    try:
        return parse_body(body_type, content, budget)
    except InvalidRequest as error:
        path = error.param or ""
        native_name = re.split(r"[.\[]", path)[0]
        client_name = client_names.get(native_name, native_name)
        message = error.message.replace(f"`{native_name}", f"`{client_name}", 1)
        raise type(error)(message, path.replace(native_name, client_name, 1)) from None


def _field_path(location: tuple[int | str, ...]) -> str:
    """Such as `messages[0].role`."""
    steps = [f"[{step}]" if isinstance(step, int) else f".{step[:200]}" for step in location]
    return "".join(steps)[1:200]


def _stop_at_first_error(schema: Any) -> None:
    """Makes every list and mapping fail fast. Pydantic would otherwise build an error for each element."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for name, part in schema.items():
            # A field's default is data, though it may look like a schema.
            if name != "default":
                _stop_at_first_error(part)
    elif isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_error(part)


class StrictModel(BaseModel):
    """Null means unset. Any other field that is not declared is refused, unless the `FieldPolicy` takes it.

    A subclass's name and docstring are public: /openapi.json has them.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Unimplemented fields, with the values at which they would change nothing.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that are meant for other systems, and cannot change a result.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Accepted on other servers' dialects, even with --strict-fields, and named as ignored.
    hints: ClassVar[frozenset[str]] = frozenset()
    # Known to change the result, and not implemented. Those in `no_op_values` are too.
    unsupported_fields: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        if len(content) > MAX_FIELDS:
            raise ValueError(f"Input has {len(content)} fields, over the limit of {MAX_FIELDS}")
        ignored_fields, no_op_values = cls.ignored_fields, cls.no_op_values
        declared = _declared_names(cls)
        kept = {}
        for name, value in content.items():
            if value is None or name in ignored_fields or value in no_op_values.get(name, ()):
                continue
            if name not in declared and cls._policy_ignores(name):
                continue
            kept[name] = _int_if_whole(value) if type(value) is float else value
        return kept

    @classmethod
    def _policy_ignores(cls, name: str) -> bool:
        policy = current_field_policy.get()
        if policy is None or name in cls.unsupported_fields or name in cls.no_op_values:
            return False
        if name not in cls.hints:
            if not policy.accepts_unknown or cls.model_config.get("extra") == "allow":
                return False
            if name not in policy.ignored and near_miss(name, _declared_names(cls)):
                return False
        policy.ignore(name)
        return True


@cache
def _declared_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def _int_if_whole(value: float) -> float:
    """Data frames export whole numbers as 3.0."""
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
