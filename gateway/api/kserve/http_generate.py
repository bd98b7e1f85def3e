"""Triton's generate extension: one prompt, in flat JSON where each key is a tensor."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from gateway.api.kserve.messages import InferRequest, check_tensor_count, collect_inputs
from gateway.api.kserve.models import Model
from gateway.api.kserve.tensors import Tensor, check_name, flatten
from tokenline.errors import InvalidRequest


# Only for /openapi.json: `parse_generate_body` takes any input.
class TritonGenerateBody(BaseModel):
    """Each key is the name of one of the model's inputs."""

    model_config = ConfigDict(extra="allow")

    text_input: str = ""
    max_tokens: int = 16


def parse_generate_body(model: Model, content: dict[str, Any]) -> InferRequest:
    check_tensor_count(len(content), "body")
    top_level = dict(content)
    parameters = top_level.pop("parameters", None) or {}
    infer_id = top_level.pop("id", None) or ""
    if not isinstance(parameters, dict):
        raise InvalidRequest("`parameters` must be an object.", "parameters")
    if isinstance(infer_id, dict | list):
        raise InvalidRequest("`id` must be a string.", "id")
    check_tensor_count(len(parameters), "parameters")
    given = parameters | top_level
    inputs = collect_inputs(_input_tensor(name, data) for name, data in given.items() if data is not None)
    return InferRequest(model, str(infer_id), inputs)


def _input_tensor(name: str, data: Any) -> Tensor:
    check_name(name, "body")
    values = flatten(name, data)
    # JSON names no datatype, and nothing reads an input's.
    return Tensor(name, "BYTES", (len(values),), values)
