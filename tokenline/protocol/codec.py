"""Dataclasses to msgpack or JSON, and back with validation. Nothing is ever unpickled."""

from functools import cache
from typing import Any, TypeVar, get_args

import msgpack
from pydantic import ConfigDict, TypeAdapter

from tokenline.protocol.messages import PROTOCOL_VERSION, Message, StepOutput

Stored = TypeVar("Stored")

_TYPES: dict[str, type] = {kind.__name__: kind for kind in get_args(Message)}
# Fields that JSON in Redis has under another name. The stored names never change.
_STORED_NAMES = {"output_parser": "markup"}


class BadMessage(ValueError):
    pass


class ProtocolMismatch(BadMessage):
    pass


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    # A one-element tuple, because a bare dataclass takes no config.
    return TypeAdapter(tuple[kind], config=ConfigDict(hide_input_in_errors=True))  # type: ignore[valid-type]


@cache
def _stored_adapter(kind: type) -> TypeAdapter[Any]:
    config = ConfigDict(hide_input_in_errors=True, alias_generator=lambda name: _STORED_NAMES.get(name, name))
    return TypeAdapter(tuple[kind], config=config)  # type: ignore[valid-type]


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
    if isinstance(message, StepOutput) and len(set(map(len, message.columns))) > 1:
        raise BadMessage("the columns of a step differ in length")
    return message


def to_json(value: object) -> bytes:
    kind: type = type(value)
    return _stored_adapter(kind).dump_json((value,), by_alias=True)[1:-1]


def from_json(kind: type[Stored], text: bytes) -> Stored:
    known: type = kind
    value: Stored = _stored_adapter(known).validate_json(b"[" + text + b"]")[0]
    return value
