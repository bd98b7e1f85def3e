"""Reads a body strictly, and names the field at fault."""

import re
from codecs import BOM_UTF8
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, PydanticCustomError

from tokenline.errors import InvalidRequest, RequestTooLarge, UnsupportedParameter
from tokenline.schemas.field_paths import path_prefixes
from tokenline.schemas.field_policy import HINTS_ANYWHERE, current_field_policy
from tokenline.schemas.free_form import FreeFormBudget
from tokenline.schemas.json_text import parse_json
from tokenline.schemas.limits import MAX_BODY_BYTES as MAX_BODY_BYTES
from tokenline.schemas.limits import MAX_BODY_DEPTH, MAX_FIELD_NAME_CHARACTERS, MAX_FIELDS
from tokenline.schemas.near_miss import near_miss, synonym
from tokenline.schemas.paused_gc import paused_gc

Parsed = TypeVar("Parsed", bound=BaseModel)

# Of the body that is being parsed.
_path_prefixes: ContextVar[dict[type[BaseModel], str]] = ContextVar("path_prefixes")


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
    prefixes_token = _path_prefixes.set(path_prefixes(body_type))
    try:
        with paused_gc():
            return body_type.model_validate(content, context=budget or FreeFormBudget())
    except ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
    finally:
        _path_prefixes.reset(prefixes_token)
    if first_error["type"] == "refused_name":
        param = _field_path((*first_error["loc"], first_error["ctx"]["name"]))
        meant = first_error["ctx"]["meant"]
        advice = f" Did you mean `{meant}`?" if meant else ""
        raise UnsupportedParameter(f"`{param}` is not supported.{advice}", param)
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

    A subclass's name and docstring are public: /openapi.json has them. Each of its lists of fields adds to
    those of its bases.
    """

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Unimplemented fields, with the values at which they would change nothing.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that are meant for other systems, and cannot change a result. Every route takes them.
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
        kinds = _field_kinds(cls)
        kept = {}
        has_refused_field = False
        for name, value in content.items():
            if value is None or value in kinds.no_op_values.get(name, ()):
                continue
            if name not in kinds.declared:
                # Pydantic refuses the first that is kept, so later ones need no judging.
                if has_refused_field or cls._ignores(name, kinds):
                    continue
                has_refused_field = not kinds.passes_on_extras
            kept[name] = _int_if_whole(value) if type(value) is float else value
        return kept

    @classmethod
    def _ignores(cls, name: str, kinds: "_FieldKinds") -> bool:
        """For a name that is not declared. May raise its refusal."""
        policy = current_field_policy.get()
        is_hint = policy is not None and name in kinds.hints
        if name in kinds.ignored and not is_hint:
            return True
        path = (_path_prefixes.get({}).get(cls, "") + name)[:MAX_FIELD_NAME_CHARACTERS]
        if policy and (cls, path) in policy.judged:
            return True
        if not is_hint:
            kinds.check_name(name)
        if policy is None:
            return False
        is_unknown = name not in kinds.unsupported and not kinds.passes_on_extras
        if is_hint or (is_unknown and policy.accepts_unknown):
            policy.ignore(path)
            policy.judged.add((cls, path))
            return True
        return False


@dataclass(frozen=True)
class _FieldKinds:
    """A model's lists of fields, joined with those of its bases."""

    declared: frozenset[str]
    no_op_values: dict[str, tuple[Any, ...]]
    ignored: frozenset[str]
    hints: frozenset[str]
    unsupported: frozenset[str]
    # To another model, which judges them.
    passes_on_extras: bool

    def check_name(self, name: str) -> None:
        """Makes the refusals that pydantic cannot: with advice, or of a field that it would pass on."""
        meant = None if self.passes_on_extras else synonym(name, self.declared)
        if meant is None and name not in self.unsupported:
            meant = near_miss(name, self.declared) or near_miss(name, self.unsupported)
        if meant or (self.passes_on_extras and name in self.unsupported):
            raise PydanticCustomError("refused_name", "Not supported", {"name": name, "meant": meant})


@cache
def _field_kinds(model: type[StrictModel]) -> _FieldKinds:
    bases = [base for base in reversed(model.__mro__) if issubclass(base, StrictModel)]
    no_op_values = {
        name: values for base in bases for name, values in vars(base).get("no_op_values", {}).items()
    }
    return _FieldKinds(
        declared=frozenset(field.alias or name for name, field in model.model_fields.items()),
        no_op_values=no_op_values,
        ignored=frozenset(name for base in bases for name in base.ignored_fields),
        hints=HINTS_ANYWHERE.union(*(base.hints for base in bases)),
        unsupported=frozenset(no_op_values).union(*(base.unsupported_fields for base in bases)),
        passes_on_extras=model.model_config.get("extra") == "allow",
    )


def _int_if_whole(value: float) -> float:
    """Data frames export whole numbers as 3.0."""
    return int(value) if value.is_integer() and abs(value) < 2**53 else value
