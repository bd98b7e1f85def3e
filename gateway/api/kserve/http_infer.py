"""The HTTP form of an inference: JSON, and after it any tensors of Triton's binary extension."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from gateway.api.kserve.messages import InferRequest, collect_inputs
from gateway.api.kserve.models import Model
from gateway.api.kserve.tensors import Tensor, flatten
from gateway.api.kserve.unknown_inputs import check_request_parameters
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.free_form import JsonObject
from tokenline.schemas.limits import MAX_NAME_CHARACTERS, MAX_TENSOR_DIMS, MAX_TENSORS
from tokenline.schemas.reading import StrictModel, parse_body, read_json

JSON_LENGTH_HEADER = "inference-header-content-length"


Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]
Shape = Annotated[list[Annotated[int, Field(ge=-(2**63), lt=2**63)]], Field(max_length=MAX_TENSOR_DIMS)]


class WireTensor(StrictModel):
    name: Name
    datatype: Name = ""
    shape: Shape = Field(default_factory=list)
    data: list[Any] | None = None
    parameters: JsonObject = Field(default_factory=dict)


WireTensors = Annotated[list[WireTensor], Field(max_length=MAX_TENSORS)]


class InferBody(StrictModel):
    id: Name = ""
    inputs: WireTensors
    outputs: WireTensors = Field(default_factory=list)
    parameters: JsonObject = Field(default_factory=dict)

    def to_infer_request(self, model: Model, binary: memoryview) -> InferRequest:
        """Lets go of `binary` and of its own data, which would otherwise be held until the response."""
        with binary:
            check_request_parameters(self.parameters)
            inputs = collect_inputs(_input_tensors(self.inputs, binary))
        self.inputs.clear()
        for output in self.outputs:
            output.data = None
        return InferRequest(model, self.id, inputs, [output.name for output in self.outputs])

    def wants_binary(self, output_name: str) -> bool:
        by_output = {output.name: output.parameters.get("binary_data") for output in self.outputs}
        if by_output.get(output_name) is None:
            return bool(self.parameters.get("binary_data_output"))
        return bool(by_output[output_name])


def parse_infer_body(raw: bytes, json_length_header: str | None) -> tuple[InferBody, memoryview]:
    """Gives the JSON part, and the binary part that follows it."""
    text = str(len(raw)) if json_length_header is None else json_length_header
    if not (text.isdecimal() and len(text) < 12 and int(text) <= len(raw)):
        raise InvalidRequest("Inference-Header-Content-Length is not a length within the body.")
    json_length = int(text)
    return parse_body(InferBody, read_json(raw[:json_length])), memoryview(raw)[json_length:]


def _input_tensors(inputs: list[WireTensor], binary: memoryview) -> Iterator[Tensor]:
    offset = 0
    for wire in inputs:
        if "shared_memory_region" in wire.parameters:
            raise UnsupportedParameter("Shared-memory tensors are not supported.", wire.name)
        shape = tuple(wire.shape)
        size = wire.parameters.get("binary_data_size")
        if size is None:
            yield Tensor(wire.name, wire.datatype, shape, flatten(wire.name, wire.data or []))
            continue
        if type(size) is not int or not 0 <= size <= len(binary) - offset:
            raise InvalidRequest(f"The `binary_data_size` of `{wire.name}` runs past the body.", wire.name)
        yield Tensor.from_raw(wire.name, wire.datatype, shape, bytes(binary[offset : offset + size]))
        offset += size
