"""The HTTP form of an inference's response: JSON, and after it any tensors of Triton's binary extension."""

from collections.abc import Callable, Iterator
from typing import Any

from fastapi import Response

from gateway.api.kserve.http_infer import JSON_LENGTH_HEADER
from gateway.api.kserve.messages import InferRequest
from gateway.api.kserve.output_tensors import InferOutput
from gateway.http.long_json import JsonTemplate
from gateway.http.writing import long_json_response, long_response, measure


def response_metadata(infer: InferRequest, output: InferOutput) -> dict[str, Any]:
    metadata: dict[str, Any] = {"model_name": infer.model.name, "model_version": "1"}
    if infer.id:
        metadata["id"] = infer.id
    if output.warnings:
        metadata["parameters"] = {"warning": " ".join(output.warnings)}
    return metadata


async def infer_response(
    infer: InferRequest, output: InferOutput, wants_binary: Callable[[str], bool]
) -> Response:
    """`wants_binary` takes a tensor's name."""
    outputs = []
    binary_tensors = []
    for tensor in output.tensors:
        fields: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if wants_binary(tensor.name):
            binary_tensors.append(tensor)
            fields["parameters"] = {"binary_data_size": tensor.raw_size}
        else:
            fields["data"] = tensor.json_values()
        outputs.append(fields)
    content = response_metadata(infer, output) | {"outputs": outputs}
    if not binary_tensors:
        return await long_json_response(content)

    json_part = JsonTemplate.of(content)

    def make_chunks() -> Iterator[bytes]:
        yield from json_part.chunks()
        for tensor in binary_tensors:
            yield from tensor.raw_chunks()

    json_size, _ = await measure(json_part.chunks())
    headers = {JSON_LENGTH_HEADER: str(json_size)}
    return await long_response(make_chunks, 200, headers, "application/octet-stream")
