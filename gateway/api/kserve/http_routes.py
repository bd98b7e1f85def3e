"""KServe v2 over HTTP, with Triton's binary-tensor and generate extensions."""

import json
import re
import time
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from gateway.api.kserve.inference import Inference, Running, Statistics
from gateway.api.kserve.inputs import Call, Row, rows_of
from gateway.api.kserve.models import Model
from gateway.api.kserve.outputs import Reply, Responder
from gateway.api.kserve.tensors import Tensor, flatten
from gateway.http import json_response, read_body, read_content, submission_of, word_errors
from gateway.streaming.delivery import EventStream, WholeReply, raise_if_failed, unless_disconnected
from tokenline.errors import Cancelled, InvalidRequest, NotFound, TokenlineError, UnsupportedParameter
from tokenline.protocol.events import Event, compact_json
from tokenline.schemas.reading import Strict, parse_body, read_json

# The served model's name may hold slashes.
_MODEL_PATH = re.compile(
    r"(.*?)(?:/versions/([^/]+))?(?:/(ready|config|stats|infer|generate|generate_stream))?", re.S
)
_HEADER_LENGTH = "inference-header-content-length"


class WireTensor(Strict):
    name: str
    datatype: str = ""
    shape: list[int] = Field(default_factory=list)
    data: list[Any] | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)


class InferBody(Strict):
    id: str = ""
    inputs: list[WireTensor]
    outputs: list[WireTensor] = Field(default_factory=list)
    parameters: dict[str, Any] = Field(default_factory=dict)


def _wording(error: TokenlineError) -> tuple[object, int]:
    return {"error": error.message}, error.status


def _input_tensors(body: InferBody, binary: bytes) -> list[Tensor]:
    tensors, offset = [], 0
    for wire in body.inputs:
        if "shared_memory_region" in wire.parameters:
            raise UnsupportedParameter("Shared-memory tensors are not supported.", wire.name)
        size = wire.parameters.get("binary_data_size")
        if size is None:
            tensors.append(Tensor(wire.name, wire.datatype, tuple(wire.shape), flatten(wire.data or [])))
            continue
        if type(size) is not int or not 0 <= size <= len(binary) - offset:
            raise InvalidRequest(f"The `binary_data_size` of `{wire.name}` runs past the body.", wire.name)
        tensors.append(
            Tensor.from_raw(wire.name, wire.datatype, tuple(wire.shape), binary[offset : offset + size])
        )
        offset += size
    return tensors


def _heading(call: Call, reply: Reply) -> dict[str, Any]:
    heading: dict[str, Any] = {"model_name": call.model.name, "model_version": "1"}
    heading |= {"id": call.id} if call.id else {}
    return heading | {"parameters": {"warning": " ".join(reply.warnings)}} if reply.warnings else heading


def _infer_response(call: Call, body: InferBody, reply: Reply) -> Response:
    as_binary = {wire.name: wire.parameters.get("binary_data") for wire in body.outputs}
    outputs, binary = [], b""
    for tensor in reply.tensors:
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        choice = as_binary.get(tensor.name)
        if body.parameters.get("binary_data_output") if choice is None else choice:
            binary += (raw := tensor.raw())
            output["parameters"] = {"binary_data_size": len(raw)}
        else:
            output["data"] = tensor.values
        outputs.append(output)
    header = compact_json(_heading(call, reply) | {"outputs": outputs}).encode()
    if all("data" in output for output in outputs):
        return Response(header, media_type="application/json")
    return Response(
        header + binary, headers={_HEADER_LENGTH: str(len(header))}, media_type="application/octet-stream"
    )


def _generate_call(model: Model, content: dict[str, Any]) -> Call:
    """Flat JSON, in which each key is a tensor."""
    given = dict(content)
    nested, call_id = given.pop("parameters", None) or {}, given.pop("id", None) or ""
    if not isinstance(nested, dict):
        raise InvalidRequest("`parameters` must be an object.", "parameters")
    flat = {name: flatten(value) for name, value in (nested | given).items() if value is not None}
    return Call(
        model, str(call_id), [Tensor(name, "BYTES", (len(values),), values) for name, values in flat.items()]
    )


class Generated:
    """One row's log as the generate routes show it."""

    def __init__(self, call: Call, row: Row, many: bool, statistics: Statistics) -> None:
        self._call = call
        self._responder = Responder(call, [row], many)
        self._statistics = statistics
        self._started = time.monotonic_ns()
        self._first_token: int | None = None

    def whole(self, events: list[Event]) -> dict[str, Any]:
        (only,) = [shown for event in events for shown in self._take(event)]
        return only

    def frames(self, data: bytes) -> list[str]:
        try:
            raise_if_failed(event := json.loads(data))
        except TokenlineError as error:
            return [self.failure(error)]
        return list(map(compact_json, self._take(event)))

    def failure(self, error: TokenlineError) -> str:
        return compact_json({"error": error.message})

    def _take(self, event: Event) -> list[dict[str, Any]]:
        if event["type"] == "done":
            self._statistics.record(1, self._started, self._first_token, True)
        elif event["type"] != "accepted":
            self._first_token = self._first_token or time.monotonic_ns()
        return [
            _heading(self._call, reply)
            | {t.name: t.values[0] if len(t.values) == 1 else t.values for t in reply.tensors}
            for reply in self._responder.take(0, event)
        ]


def triton_routes(inference: Inference) -> APIRouter:
    router, desk = APIRouter(prefix="/v2"), inference.desk

    def readiness() -> Response:
        return Response(status_code=200 if inference.ready else 400)

    async def infer(http: HttpRequest, model: Model) -> Response:
        raw = await read_body(http)
        length = http.headers.get(_HEADER_LENGTH, str(len(raw)))
        if not (length.isdecimal() and len(length) < 12 and int(length) <= len(raw)):
            raise InvalidRequest("Inference-Header-Content-Length is not a length within the body.")
        body = parse_body(InferBody, read_json(raw[: int(length)]))
        call = Call(
            model, body.id, _input_tensors(body, raw[int(length) :]), [wire.name for wire in body.outputs]
        )
        running = Running(http.client)
        if (reply := await unless_disconnected(http.receive, inference.once(call, running))) is None:
            raise Cancelled("The client has gone.")
        response = _infer_response(call, body, reply)
        response.headers["x-request-id"] = ",".join(running.request_ids)
        return response

    async def generate(http: HttpRequest, model: Model, many: bool) -> Response:
        content = await read_content(http)
        call = _generate_call(model, content)
        row, *more = rows_of(call, desk.settings.model)
        if more:
            raise InvalidRequest("The generate routes take one prompt.", "text_input")
        submission = submission_of(http, content, row.request)
        shown = Generated(call, row, many, inference.statistics[model.name])
        follower = await desk.submit(submission)
        return (
            EventStream(desk, follower, shown, submission.after)
            if many
            else WholeReply(desk, follower, shown.whole)
        )

    @router.get("")
    async def server_metadata() -> Response:
        return json_response(inference.server_metadata())

    @router.get("/health/live")
    async def live() -> Response:
        return Response()

    @router.get("/health/ready")
    async def ready() -> Response:
        return readiness()

    @router.post("/repository/index")
    async def index() -> Response:
        return json_response(inference.index())

    @router.api_route("/models/{path:path}", methods=["GET", "POST"], include_in_schema=False)
    async def model_route(path: str, http: HttpRequest) -> Response:
        word_errors(http, _wording)
        if path == "stats":
            return json_response(inference.report("", ""))
        parts = _MODEL_PATH.fullmatch(path)
        assert parts is not None
        name, version, action = parts.groups("")
        model = inference.models.find(name, version)
        match http.method, action:
            case "GET", "":
                return json_response(model.metadata())
            case "GET", "config":
                return json_response(model.config())
            case "GET", "stats":
                return json_response(inference.report(name, version))
            case "GET", "ready":
                return readiness()
            case "POST", "infer":
                return await infer(http, model)
            case "POST", "generate" | "generate_stream":
                return await generate(http, model, many=action == "generate_stream")
        raise NotFound(f"There is no {http.method} route for /v2/models/{path[:200]}.")

    return router
