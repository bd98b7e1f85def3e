"""Dataclasses to msgpack or JSON, and back with validation. Nothing is ever unpickled."""

from functools import cache
from typing import Any, TypeVar, get_args

import msgpack
from pydantic import ConfigDict, TypeAdapter

from tokenline.protocol.messages import PROTOCOL_VERSION, Message, StepOutput

Stored = TypeVar("Stored")

_TYPES: dict[str, type] = {cls.__name__: cls for cls in get_args(Message)}
# Fields that JSON in Redis has under another name. The stored names never change.
_STORED_NAMES = {"output_parser": "markup"}


class BadMessage(ValueError):
    pass


class ProtocolMismatch(BadMessage):
    pass


@cache
def _adapter(cls: type) -> TypeAdapter[Any]:
    # A one-element tuple, because a bare dataclass takes no config.
    return TypeAdapter(tuple[cls], config=ConfigDict(hide_input_in_errors=True))  # type: ignore[valid-type]


@cache
def _stored_adapter(cls: type) -> TypeAdapter[Any]:
    config = ConfigDict(hide_input_in_errors=True, alias_generator=lambda name: _STORED_NAMES.get(name, name))
    return TypeAdapter(tuple[cls], config=config)  # type: ignore[valid-type]


def encode(message: Message) -> bytes:
    payload: bytes = msgpack.packb((PROTOCOL_VERSION, type(message).__name__, message), default=vars)
    return payload


def decode(payload: bytes) -> Message:
    try:
        version, name, fields = msgpack.unpackb(payload, use_list=False, strict_map_key=False)
        if version != PROTOCOL_VERSION and type(version) is int:
            raise ProtocolMismatch(
                f"it speaks protocol {version}, and this release speaks {PROTOCOL_VERSION}"
            )
        message: Message = _adapter(_TYPES[name]).validate_python((fields,))[0]
    except BadMessage:
        raise
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise BadMessage(f"{type(error).__name__}: {error}"[:200]) from error
    if isinstance(message, StepOutput) and not message.has_equal_columns:
        raise BadMessage("the columns of a step differ in length")
    return message


def to_json(value: object) -> bytes:
    cls: type = type(value)
    json_array = _stored_adapter(cls).dump_json((value,), by_alias=True)
    # Without the brackets of the adapter's tuple.
    return json_array[1:-1]


def from_json(cls: type[Stored], text: bytes) -> Stored:
    plain_type: type = cls
    value: Stored = _stored_adapter(plain_type).validate_json(b"[" + text + b"]")[0]
    return value
