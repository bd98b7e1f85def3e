"""KServe v2 over gRPC, on the stubs that tritonclient ships."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2

from gateway.api.kserve.grpc_infer import read_infer_message, to_infer_request
from gateway.api.kserve.inference import InferContext, InferenceService
from gateway.api.kserve.messages import InferRequest, InferResponse
from gateway.auth import Authenticator
from gateway.error_counts import count_error
from gateway.http.accepted import Origin
from gateway.turns import LARGE_BYTES, has_large_body, take_turn_if_large
from tokenline.errors import StartupError, TokenlineError, Unavailable
from tokenline.runtime.tracing import Span
from tokenline.schemas.limits import MAX_BODY_BYTES, MAX_NAME_CHARACTERS, MAX_REQUESTS_PER_GRPC_STREAM

# Takes a protobuf message and gRPC's context, and gives a protobuf message.
UnaryMethod = Callable[[Any, Any], Awaitable[Any]]
# Takes a protobuf message, and gives the fields of the response.
MetadataMethod = Callable[[Any], dict[str, Any]]

_SERVICE_NAME = "inference.GRPCInferenceService"
_PUBLIC_METHODS = ("ServerLive", "ServerReady")
_STOPPING_MESSAGE = "This gateway is stopping. Send the request again."
# The gateway keeps a drain's deadline itself.
_UNLIMITED_GRACE_SECONDS = 1e9
# For idle connections to close. gRPC alone would wait 20 s for a client that does not answer.
_CLOSE_SECONDS = 0.5
# By HTTP status.
_STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


async def serve_grpc(inference: InferenceService, host: str, port: int, authenticator: Authenticator) -> None:
    """Once cancelled, it takes no new call, and ends when every open one has."""
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", MAX_BODY_BYTES)])
    service = GrpcService(inference, authenticator)
    handlers = service.handlers()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE_NAME, handlers)])
    try:
        server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError as error:
        raise StartupError(
            f"Cannot listen for gRPC on port {port}. Choose another with --grpc-port."
        ) from error
    await server.start()
    try:
        # Not wait_for_termination: cancelling that would cancel the future that `stop` waits for.
        await asyncio.Future()
    except asyncio.CancelledError:
        stopping = asyncio.create_task(server.stop(_UNLIMITED_GRACE_SECONDS))
        await service.drain()
        await asyncio.wait([stopping], timeout=_CLOSE_SECONDS)
        # For a call that was already on its way.
        await service.drain()


class _Received(NamedTuple):
    """What is kept of a ModelInferRequest. Its responses repeat the first two, even if it is not valid."""

    model_name: str
    id: str
    parsed: InferRequest | TokenlineError

    def checked(self) -> InferRequest:
        if isinstance(self.parsed, TokenlineError):
            raise self.parsed
        return self.parsed


class GrpcService:
    def __init__(self, inference: InferenceService, authenticator: Authenticator) -> None:
        self._inference = inference
        self._authenticator = authenticator
        self._draining = asyncio.Event()
        # Each is done when its call's status has been sent.
        self._open_calls: set[asyncio.Future[None]] = set()

    async def drain(self) -> None:
        """Refuses new requests on open streams, and waits for every call to end."""
        self._draining.set()
        while self._open_calls:
            await asyncio.wait(self._open_calls)

    def handlers(self) -> dict[str, Any]:
        handlers = {
            name: self._unary_handler(name, _as_unary_method(name, method))
            for name, method in self._metadata_methods().items()
        }
        handlers["ModelInfer"] = self._unary_handler("ModelInfer", self._infer, parses_itself=True)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
            self._stream_infer, response_serializer=service_pb2.ModelStreamInferResponse.SerializeToString
        )
        return handlers

    def _metadata_methods(self) -> dict[str, MetadataMethod]:
        inference = self._inference
        models = inference.models
        return {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": inference.ready},
            "ServerMetadata": lambda _: inference.server_metadata(),
            "ModelReady": lambda request: {"ready": inference.is_model_ready(request.name)},
            "ModelMetadata": lambda request: models.find(request.name, request.version).metadata(),
            "ModelConfig": lambda request: {"config": models.find(request.name, request.version).config()},
            "ModelStatistics": lambda request: inference.model_statistics(request.name, request.version),
            "RepositoryIndex": lambda _: {"models": inference.repository_index()},
        }

    def _track_call(self, context: Any) -> None:
        ended = asyncio.Future[None]()
        self._open_calls.add(ended)
        ended.add_done_callback(self._open_calls.discard)
        context.add_done_callback(lambda _: ended.set_result(None))

    @asynccontextmanager
    async def _authenticated(self, method_name: str, context: Any) -> AsyncIterator[None]:
        """Checks the call's key, and turns its errors into gRPC's."""
        span = Span()
        try:
            if method_name not in _PUBLIC_METHODS:
                headers = dict(_metadata_pairs(context))
                span = self._authenticator.authenticate(headers, traced=method_name.endswith("Infer"))
            yield
        except TokenlineError as error:
            count_error(error)
            await context.abort(_STATUS_CODES.get(error.status, grpc.StatusCode.INTERNAL), error.message)
        finally:
            span.end()

    def _unary_handler(self, name: str, method: UnaryMethod, parses_itself: bool = False) -> Any:
        async def authenticated_method(request: Any, context: Any) -> Any:
            self._track_call(context)
            async with self._authenticated(name, context):
                return await method(request, context)

        return grpc.unary_unary_rpc_method_handler(
            authenticated_method,
            None if parses_itself else getattr(service_pb2, f"{name}Request").FromString,
            getattr(service_pb2, f"{name}Response").SerializeToString,
        )

    async def _receive(self, raw: bytes) -> _Received:
        has_large_body.set(len(raw) > LARGE_BYTES)
        await take_turn_if_large()
        model_name = infer_id = ""
        try:
            message = read_infer_message(raw)
            model_name, infer_id = message.model_name, message.id
            await self._inference.models.wait_if_unknown(model_name)
            return _Received(model_name, infer_id, to_infer_request(message, self._inference.models))
        except TokenlineError as error:
            return _Received(model_name[:MAX_NAME_CHARACTERS], infer_id[:MAX_NAME_CHARACTERS], error)

    async def _infer(self, raw: bytes, context: Any) -> Any:
        request = await self._receive(raw)
        infer_context = InferContext(connection=context.peer())
        response = await self._inference.infer(request.checked(), infer_context)
        context.set_trailing_metadata(list(infer_context.headers.items()))
        return _to_protobuf(request, response, infer_context.origin)

    async def _stream_infer(self, requests: AsyncIterator[bytes], context: Any) -> None:
        """Half-closing is no cancel: the call ends once every request on it has."""
        self._track_call(context)
        closes_on_error = ("triton_grpc_error", "true") in _metadata_pairs(context)
        write_lock = asyncio.Lock()

        async def write(
            request: _Received, response: InferResponse, origin: Origin, error_message: str = ""
        ) -> None:
            message = service_pb2.ModelStreamInferResponse(
                infer_response=_to_protobuf(request, response, origin), error_message=error_message
            )
            async with write_lock:
                await context.write(message)

        async def answer(request: _Received, is_refused: bool) -> None:
            try:
                infer_context = InferContext(connection=context.peer())
                infer_request = request.checked()
                if is_refused and not infer_request.is_stop_request:
                    raise Unavailable(_STOPPING_MESSAGE)
                responses = self._inference.stream_infer(infer_request, infer_context)
                async with aclosing(responses):
                    async for response in responses:
                        await write(request, response, infer_context.origin)
            except TokenlineError as error:
                if closes_on_error:
                    raise
                count_error(error)
                # Python's client drops the response that comes with an error, and its id with it.
                prefix = f"[request id: {request.id}] " if request.id else ""
                await write(request, InferResponse([], final=True), Origin(), prefix + error.message)

        answering: set[asyncio.Task[None]] = set()

        async def end_when_drained() -> None:
            """A client may keep its stream open for ever, with no request on it."""
            await self._draining.wait()
            while answering:
                await asyncio.wait(answering)
            raise Unavailable(_STOPPING_MESSAGE)

        async with self._authenticated("ModelStreamInfer", context):
            try:
                async with asyncio.TaskGroup() as tasks:
                    ending = tasks.create_task(end_when_drained())
                    async for raw in requests:
                        request = await self._receive(raw)
                        task = tasks.create_task(answer(request, is_refused=self._draining.is_set()))
                        answering.add(task)
                        task.add_done_callback(answering.discard)
                        if len(answering) >= MAX_REQUESTS_PER_GRPC_STREAM:
                            await asyncio.wait(answering, return_when=asyncio.FIRST_COMPLETED)
                    ending.cancel()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None


def _metadata_pairs(context: Any) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in context.invocation_metadata()]


def _as_unary_method(name: str, method: MetadataMethod) -> UnaryMethod:
    response_type = getattr(service_pb2, f"{name}Response")

    async def unary_method(request: Any, context: Any) -> Any:
        return ParseDict(method(request), response_type())

    return unary_method


def _to_protobuf(request: _Received, response: InferResponse, origin: Origin) -> Any:
    message = service_pb2.ModelInferResponse(model_name=request.model_name, model_version="1", id=request.id)
    message.parameters["triton_final_response"].bool_param = response.final
    if origin.model_version:
        message.parameters["tokenline_model_version"].string_param = origin.model_version
    if origin.fingerprint:
        message.parameters["tokenline_fingerprint"].string_param = origin.fingerprint
    if response.warnings:
        message.parameters["warning"].string_param = " ".join(response.warnings)
    for tensor in response.outputs:
        message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        message.raw_output_contents.append(tensor.raw())
    return message
