"""The gRPC form of an inference request."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from gateway.api.kserve.messages import InferRequest, check_tensor_count, collect_inputs
from gateway.api.kserve.models import ModelRepository
from gateway.api.kserve.tensors import Tensor, check_name, check_value_count, pack_strings
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.limits import (
    MAX_OPTION_VALUES,
    MAX_PROMPT_TOKENS,
    MAX_PROTOBUF_FIELDS,
    MAX_TENSOR_DIMS,
)

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))
_VARINT_TYPES = {
    FieldDescriptor.TYPE_BOOL,
    FieldDescriptor.TYPE_INT32,
    FieldDescriptor.TYPE_INT64,
    FieldDescriptor.TYPE_UINT32,
    FieldDescriptor.TYPE_UINT64,
}
# `input_ids`, the other inputs, and as much again for shapes.
_MAX_PACKED_INTEGERS = MAX_PROMPT_TOKENS + 2 * MAX_OPTION_VALUES


def read_infer_message(raw: bytes) -> Any:
    """A ModelInferRequest. Its fields are counted first, since 8 MiB of empty tensors parse to 700 MB."""
    message_type = service_pb2.ModelInferRequest
    try:
        num_packed_integers = 0
        for num_fields, num_integers in enumerate(_walk_fields(raw, message_type.DESCRIPTOR), start=1):
            num_packed_integers += num_integers
            if num_fields > MAX_PROTOBUF_FIELDS:
                raise InvalidRequest(
                    f"The request is over the limit of {MAX_PROTOBUF_FIELDS} protobuf fields. "
                    f"Inputs other than `input_ids` may have {MAX_OPTION_VALUES} values in all."
                )
        if num_packed_integers > _MAX_PACKED_INTEGERS:
            raise InvalidRequest(
                f"`inputs` is over the limit of {MAX_PROMPT_TOKENS} values in `input_ids`, "
                f"and {MAX_OPTION_VALUES} in the others.",
                "inputs",
            )
        return message_type.FromString(raw)
    except DecodeError:
        raise InvalidRequest("The request is not a ModelInferRequest.") from None


def to_infer_request(message: Any, models: ModelRepository) -> InferRequest:
    check_tensor_count(len(message.inputs), "inputs")
    check_tensor_count(len(message.outputs), "outputs")
    if len(message.raw_input_contents) not in (0, len(message.inputs)):
        raise InvalidRequest("`raw_input_contents` must have one entry for each input.")
    raw_contents = message.raw_input_contents or [None] * len(message.inputs)
    return InferRequest(
        model=models.find(message.model_name, message.model_version),
        id=message.id,
        inputs=collect_inputs(map(_input_tensor, message.inputs, raw_contents)),
        requested_outputs=[output.name for output in message.outputs],
    )


def _input_tensor(message: Any, raw: bytes | None) -> Tensor:
    name = message.name
    check_name(name, "inputs")
    if "shared_memory_region" in message.parameters:
        raise UnsupportedParameter("Shared-memory tensors are not supported.", name)
    # One more than is valid is enough for `Tensor` to refuse it.
    shape = tuple(message.shape[: MAX_TENSOR_DIMS + 1])
    if raw is None and message.datatype == "BYTES":
        raw = pack_strings(message.contents.bytes_contents)
    if raw is not None:
        return Tensor.from_raw(name, message.datatype, shape, raw)
    contents = [field_values for _, field_values in message.contents.ListFields()]
    check_value_count(name, sum(map(len, contents)))
    values = []
    for field_values in contents:
        values += field_values[:]
    return Tensor(name, message.datatype, shape, values)


def _walk_fields(raw: bytes, descriptor: Any) -> Iterator[int]:
    """For each field of a serialized message and of the messages in it, how many integers it has packed."""
    offset = 0
    while offset < len(raw):
        tag, offset = _read_varint(raw, offset)
        number, wire_type = divmod(tag, 8)
        num_integers = 0
        if wire_type == _VARINT:
            _, offset = _read_varint(raw, offset)
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(raw, offset)
            offset = start + length
            field = descriptor.fields_by_number.get(number)
            if field and field.message_type:
                yield from _walk_fields(raw[start:offset], field.message_type)
            elif field and field.type in _VARINT_TYPES:
                num_integers = len(raw[start:offset].translate(None, _CONTINUATION_BYTES))
        else:
            offset += _FIXED_SIZES.get(wire_type, 0)
        yield num_integers


def _read_varint(raw: bytes, offset: int) -> tuple[int, int]:
    """Its value, and the offset after it."""
    if offset < len(raw) and raw[offset] < 0x80:
        return raw[offset], offset + 1
    value = 0
    for index, byte in enumerate(raw[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError
