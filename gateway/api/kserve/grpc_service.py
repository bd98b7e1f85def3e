"""KServe v2 over gRPC, on the stubs that tritonclient ships."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2 as wire

from gateway.api.kserve.inference import Inference, Running
from gateway.api.kserve.inputs import Call
from gateway.api.kserve.outputs import Reply
from gateway.api.kserve.tensors import Tensor
from gateway.callers import Callers
from gateway.metrics import count_refusal
from tokenline.errors import InvalidRequest, StartupError, TokenlineError, UnsupportedParameter
from tokenline.runtime.tracing import Span
from tokenline.schemas.reading import MAX_BODY_BYTES

_SERVICE = "inference.GRPCInferenceService"
_OPEN_METHODS = ("ServerLive", "ServerReady")
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def _tensor(given: Any, raw: bytes | None) -> Tensor:
    if "shared_memory_region" in given.parameters:
        raise UnsupportedParameter("Shared-memory tensors are not supported.", given.name)
    if raw is None and given.datatype == "BYTES":
        raw = b"".join(len(text).to_bytes(4, "little") + text for text in given.contents.bytes_contents)
    if raw is not None:
        return Tensor.from_raw(given.name, given.datatype, tuple(given.shape), raw)
    values = [value for _, listed in given.contents.ListFields() for value in listed]
    return Tensor(given.name, given.datatype, tuple(given.shape), values)


def _response(request: Any, reply: Reply) -> Any:
    response = wire.ModelInferResponse(model_name=request.model_name, model_version="1", id=request.id)
    response.parameters["triton_final_response"].bool_param = reply.final
    if reply.warnings:
        response.parameters["warning"].string_param = " ".join(reply.warnings)
    for tensor in reply.tensors:
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        response.raw_output_contents.append(tensor.raw())
    return response


class Service:
    def __init__(self, inference: Inference, callers: Callers) -> None:
        self._inference = inference
        self._callers = callers

    def handlers(self) -> dict[str, Any]:
        inference, find = self._inference, self._inference.models.find
        answers: dict[str, Callable[[Any], dict[str, Any]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": inference.ready},
            "ServerMetadata": lambda _: inference.server_metadata(),
            "ModelReady": lambda asked: {"ready": asked.name in inference.models.by_name and inference.ready},
            "ModelMetadata": lambda asked: find(asked.name, asked.version).metadata(),
            "ModelConfig": lambda asked: {"config": find(asked.name, asked.version).config()},
            "ModelStatistics": lambda asked: inference.report(asked.name, asked.version),
            "RepositoryIndex": lambda _: {"models": inference.index()},
        }
        handlers = {name: self._unary(name, _from_dict(name, answer)) for name, answer in answers.items()}
        handlers["ModelInfer"] = self._unary("ModelInfer", self._infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self._stream, wire.ModelInferRequest.FromString, wire.ModelStreamInferResponse.SerializeToString
        )
        return handlers

    @asynccontextmanager
    async def _admitted(self, name: str, context: Any) -> AsyncIterator[None]:
        """Checks the call's key, and turns its errors into gRPC's."""
        metadata, span = dict(map(tuple, context.invocation_metadata())), Span()
        try:
            if name not in _OPEN_METHODS:
                span = self._callers.admit(metadata, traced=name.endswith("Infer"))
            yield
        except TokenlineError as error:
            count_refusal(error)
            await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), error.message)
        finally:
            span.end()

    def _unary(self, name: str, method: Callable[[Any, Any], Awaitable[Any]]) -> Any:
        async def guarded(request: Any, context: Any) -> Any:
            async with self._admitted(name, context):
                return await method(request, context)

        return grpc.unary_unary_rpc_method_handler(
            guarded,
            getattr(wire, f"{name}Request").FromString,
            getattr(wire, f"{name}Response").SerializeToString,
        )

    def _call(self, request: Any) -> Call:
        raws = list(request.raw_input_contents) or [None] * len(request.inputs)
        if len(raws) != len(request.inputs):
            raise InvalidRequest("`raw_input_contents` must have one entry for each input.")
        model = self._inference.models.find(request.model_name, request.model_version)
        return Call(
            model, request.id, list(map(_tensor, request.inputs, raws)), [out.name for out in request.outputs]
        )

    async def _infer(self, request: Any, context: Any) -> Any:
        running = Running(context.peer())
        reply = await self._inference.once(self._call(request), running)
        context.set_trailing_metadata([("x-request-id", ",".join(running.request_ids))])
        return _response(request, reply)

    async def _stream(self, requests: AsyncIterator[Any], context: Any) -> None:
        """Half-closing is no cancel: the call ends once every request on it has."""
        closes_on_error = ("triton_grpc_error", "true") in map(tuple, context.invocation_metadata())
        writing = asyncio.Lock()

        async def write(response: Any, problem: str = "") -> None:
            async with writing:
                await context.write(
                    wire.ModelStreamInferResponse(infer_response=response, error_message=problem)
                )

        async def answer(request: Any) -> None:
            try:
                async with aclosing(
                    self._inference.run(self._call(request), True, Running(context.peer()))
                ) as replies:
                    async for reply in replies:
                        await write(_response(request, reply))
            except TokenlineError as error:
                if closes_on_error:
                    raise
                count_refusal(error)
                # Python's client drops the response that comes with an error, and its id with it.
                named = f"[request id: {request.id}] " if request.id else ""
                await write(_response(request, Reply([], final=True)), named + error.message)

        async with self._admitted("ModelStreamInfer", context):
            try:
                async with asyncio.TaskGroup() as answers:
                    async for request in requests:
                        answers.create_task(answer(request))
            except ExceptionGroup as group:
                raise group.exceptions[0] from None


def _from_dict(name: str, answer: Callable[[Any], dict[str, Any]]) -> Callable[[Any, Any], Awaitable[Any]]:
    async def method(request: Any, context: Any) -> Any:
        return ParseDict(answer(request), getattr(wire, f"{name}Response")())

    return method


async def serve_grpc(inference: Inference, callers: Callers, host: str, port: int) -> None:
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_BODY_BYTES)])
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE, Service(inference, callers).handlers())]
    )
    try:
        server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError as error:
        raise StartupError(
            f"Cannot listen for gRPC on port {port}. Choose another with --grpc-port."
        ) from error
    await server.start()
    await server.wait_for_termination()
