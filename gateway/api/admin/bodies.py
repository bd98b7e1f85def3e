"""The bodies of the admin routes, and the names that a model may be given."""

import json
import re
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, Field, create_model

from gateway.api.kserve.models import RESERVED_NAMES
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.runtime.model_options import MODEL_OPTIONS, parse_options
from tokenline.schemas.generation import PLACEHOLDER_NAMES
from tokenline.schemas.limits import MAX_MODEL_NAME_CHARACTERS, MAX_NAME_CHARACTERS, MAX_OPTION_CHARACTERS
from tokenline.schemas.reading import StrictModel, parse_body

_NAME_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@+=-]*")
_OBJECT_OPTION = "default_chat_template_kwargs"


def _printable(text: str) -> str:
    """It goes into logs, and into the environment of a worker."""
    if not text.isprintable():
        raise ValueError("Input should have no control characters")
    return text


Text = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS), AfterValidator(_printable)]


class _SourceFields(StrictModel):
    no_op_values: ClassVar = {"trust_remote_code": (False,)}

    source: Text
    base: Text | None = None


_OPTION_FIELDS: dict[str, Any] = dict.fromkeys(MODEL_OPTIONS, (Any, None))
PutModelBody = create_model("PutModelBody", __base__=_SourceFields, **_OPTION_FIELDS)


class LoadAdapterBody(StrictModel):
    no_op_values: ClassVar = {"is_3d_lora_weight": (False,)}

    lora_name: Text
    lora_path: Text
    load_inplace: bool = False


class UnloadAdapterBody(StrictModel):
    hints: ClassVar = frozenset({"lora_int_id"})

    lora_name: Text


class Wanted(NamedTuple):
    """What a name is to stand for."""

    source: str
    base: str | None
    # As in ModelSource.
    options: dict[str, str]


def parse_put_body(content: dict[str, Any]) -> Wanted:
    if content.get("trust_remote_code"):
        raise UnsupportedParameter(
            "`trust_remote_code` is not supported: a model that comes by this route never runs its own code.",
            "trust_remote_code",
        )
    body = parse_body(PutModelBody, content)
    # From `content`, since here a null is not the same as a field that is left out.
    options = {name: _option_text(name, content[name]) for name in MODEL_OPTIONS if name in content}
    parse_options(options)
    return Wanted(body.source, body.base, options)


def check_new_name(name: str, param: str) -> None:
    if name in (*PLACEHOLDER_NAMES, *RESERVED_NAMES):
        raise InvalidRequest(f"The name {name} is reserved, for the clients of TGI or Triton.", param)
    if len(name) > MAX_MODEL_NAME_CHARACTERS or not all(map(_NAME_PART.fullmatch, name.split("/"))):
        raise InvalidRequest(
            f"A name has 1 to {MAX_MODEL_NAME_CHARACTERS} letters, digits and _.:@+=-/ characters. "
            "It, and each part after a slash, starts with a letter, a digit or an underscore.",
            param,
        )


def _option_text(name: str, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, dict) and name == _OBJECT_OPTION:
        text = json.dumps(value)
    elif isinstance(value, float) and value.is_integer():
        text = str(int(value))
    elif type(value) in (str, int, float):
        text = str(value)
    else:
        expected = "an object" if name == _OBJECT_OPTION else "text, a number"
        raise InvalidRequest(f"`{name}` must be {expected} or null.", name)
    if len(text) > MAX_OPTION_CHARACTERS or not text.isprintable():
        raise InvalidRequest(
            f"`{name}` may have {MAX_OPTION_CHARACTERS} characters, and no control characters.", name
        )
    return text
