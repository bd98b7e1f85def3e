"""Triton's generate extension: one prompt, in flat JSON where each key is a tensor."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from gateway.api.kserve.http_infer import response_metadata
from gateway.api.kserve.messages import InferRequest, InferResponse, check_tensor_count, collect_inputs
from gateway.api.kserve.models import Model
from gateway.api.kserve.outputs import ResponseBuilder
from gateway.api.kserve.parameters import BatchRow
from gateway.api.kserve.statistics import InferTimer, ModelStatistics
from gateway.api.kserve.tensors import Tensor, check_name, flatten
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import InvalidRequest, TokenlineError
from tokenline.protocol.events import Event, compact_json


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


class GenerateRenderer:
    def __init__(
        self, infer: InferRequest, row: BatchRow, can_stream: bool, statistics: ModelStatistics
    ) -> None:
        self._infer = infer
        self._builder = ResponseBuilder(infer, [row], can_stream)
        self._statistics = statistics
        self._timer = InferTimer()

    def full_body(self, events: list[Event]) -> dict[str, Any]:
        (body,) = [body for event in events for body in self._apply(event)]
        return body

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = json.loads(data)
        if error := failure_of(event):
            return [self.error_frame(error)]
        return [SseFrame(compact_json(body)) for body in self._apply(event)]

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(compact_json({"error": error.message}))

    def _apply(self, event: Event) -> list[dict[str, Any]]:
        if event["type"] == "done":
            self._statistics.record_success(self._timer, num_rows=1)
        else:
            self._timer.observe(event)
        return [self._flat_body(response) for response in self._builder.apply(0, event)]

    def _flat_body(self, response: InferResponse) -> dict[str, Any]:
        body = response_metadata(self._infer, response)
        for tensor in response.outputs:
            body[tensor.name] = tensor.values[0] if len(tensor.values) == 1 else tensor.values
        return body
