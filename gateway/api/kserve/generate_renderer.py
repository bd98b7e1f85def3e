"""Logged events as the replies of Triton's generate extension: flat JSON where each key is a tensor."""

from typing import Any

from gateway.api.kserve.http_outputs import response_metadata
from gateway.api.kserve.messages import InferRequest
from gateway.api.kserve.output_tensors import InferOutput
from gateway.api.kserve.outputs import ResponseBuilder
from gateway.api.kserve.parameters import BatchRow
from gateway.api.kserve.statistics import InferTimer, ModelStatistics
from gateway.http.renderers import BodyRenderer, StreamRenderer, json_frame, parse_json
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json


class GenerateRenderer(BodyRenderer, StreamRenderer):
    def __init__(
        self, infer: InferRequest, row: BatchRow, can_stream: bool, statistics: ModelStatistics
    ) -> None:
        super().__init__()
        self._infer = infer
        self._builder = ResponseBuilder(infer, [row], can_stream, self.spool)
        self._statistics = statistics
        self._timer = InferTimer()

    def apply(self, event: Event) -> None:
        if event["type"] == "done":
            self._statistics.record_success(self._timer, num_rows=1)
        else:
            self._timer.observe(event)
        self._builder.apply(0, event)

    def body(self) -> dict[str, Any]:
        output = self._builder.next_output()
        assert output is not None, "the row is done"
        return self._flat_body(output)

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = parse_json(data)
        if error := failure_of(event):
            return [self.error_frame(error)]
        self.apply(event)
        # With one row, an event ends at most one step.
        output = self._builder.next_output()
        return [json_frame(self._flat_body(output))] if output else []

    def skip(self, data: bytes) -> None:
        self.apply(parse_json(data))
        self._builder.next_step()

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(compact_json({"error": error.message}))

    def _flat_body(self, output: InferOutput) -> dict[str, Any]:
        body = response_metadata(self._infer, output)
        for tensor in output.tensors:
            values = tensor.json_values()
            body[tensor.name] = values[0] if isinstance(values, list) and len(values) == 1 else values
        return body
