"""KServe v2's HTTP routes, with Triton's binary-tensor, generate and statistics extensions."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import get_args

from fastapi import Request as HttpRequest
from fastapi import Response
from pydantic import BaseModel

from gateway.api.kserve.generate_renderer import GenerateRenderer
from gateway.api.kserve.http_generate import TritonGenerateBody, parse_generate_body
from gateway.api.kserve.http_infer import JSON_LENGTH_HEADER, InferBody, parse_infer_body
from gateway.api.kserve.http_outputs import infer_response
from gateway.api.kserve.inference import InferContext, InferenceService
from gateway.api.kserve.inputs import split_batch
from gateway.api.kserve.models import Model, ModelKind, ModelRepository
from gateway.http.log_responses import DeferredResponse, FullResponse, SseResponse
from gateway.http.reading import read_json_body, read_raw_body, resumable_submission
from gateway.http.routing import Route, Router
from gateway.http.spool import Spool
from gateway.http.writing import json_response
from gateway.request_service import RequestService
from gateway.turns import take_turn_if_large
from tokenline.errors import InvalidRequest, NotFound, TokenlineError
from tokenline.runtime.listening import grpc_port

ModelHandler = Callable[[HttpRequest, Model], Awaitable[Response]]


class _ModelRoutes:
    """The routes /v2/models/NAME[/versions/VERSION][/ACTION]. A name may hold slashes."""

    def __init__(self, models: ModelRepository) -> None:
        self.routes: list[Route] = []
        self._models = models
        self._handlers: dict[tuple[str, str], ModelHandler] = {}
        self._suffixes: list[str] = []
        self._resumable_suffixes: set[str] = set()

    def add(
        self, method: str, suffix: str, body: type[BaseModel] | None = None, resumable: bool = False
    ) -> Callable[[ModelHandler], ModelHandler]:
        path = "/v2/models/{name}" + suffix
        names = {"name": get_args(ModelKind)}
        self.routes.append(Route(method, path, body=body, resumable=resumable, path_choices=names))
        self._suffixes.append(suffix)
        if resumable:
            self._resumable_suffixes.add(suffix)

        def register(handler: ModelHandler) -> ModelHandler:
            self._handlers[method, suffix] = handler
            return handler

        return register

    async def dispatch(self, http: HttpRequest, path: str) -> Response:
        any_suffix = "|".join(self._suffixes)
        match = re.fullmatch(rf"(.*?)(?:/versions/([^/]+))?({any_suffix})", path, re.DOTALL)
        assert match is not None, "one suffix is empty, so every path matches"
        name, version, suffix = match.groups("")
        await self._models.wait_if_unknown(name)
        may_resume = "last-event-id" in http.headers or "idempotency-key" in http.headers
        if may_resume and suffix in self._resumable_suffixes:
            model = self._models.find_to_resume(name, version)
        else:
            model = self._models.find(name, version)
        handler = self._handlers.get((http.method, suffix))
        if handler is None:
            raise NotFound(f"There is no {http.method} route for /v2/models/{path[:200]}.")
        return await handler(http, model)


def _kserve_error_format(error: TokenlineError) -> tuple[object, int]:
    return {"error": error.message}, error.status


def _readiness(is_ready: bool) -> Response:
    return Response(status_code=200 if is_ready else 400)


def kserve_routes(service: RequestService) -> Router:
    router = Router("/v2", error_format=_kserve_error_format)
    inference = InferenceService(service)
    model_routes = _model_routes(service, inference)

    @router.get("")
    async def server_metadata() -> Response:
        return json_response(inference.server_metadata())

    @router.get("/health/live", needs_key=False)
    async def live() -> Response:
        return Response()

    @router.get("/health/ready", needs_key=False)
    async def ready() -> Response:
        return _readiness(inference.ready)

    @router.post("/repository/index")
    async def index() -> Response:
        return json_response(inference.repository_index())

    @router.catch_all("/models/{path:path}", model_routes.routes)
    async def models(path: str, http: HttpRequest) -> Response:
        if path == "stats":
            return json_response(inference.model_statistics())
        return await model_routes.dispatch(http, path)

    if port := grpc_port(service.settings):
        # gRPC is an optional extra.
        from gateway.api.kserve.grpc_service import serve_grpc

        router.other_transports.append(partial(serve_grpc, inference, service.settings.host, port))
    return router


def _model_routes(service: RequestService, inference: InferenceService) -> _ModelRoutes:
    routes = _ModelRoutes(inference.models)

    @routes.add("GET", "")
    async def metadata(http: HttpRequest, model: Model) -> Response:
        return json_response(model.metadata())

    @routes.add("GET", "/ready")
    async def ready(http: HttpRequest, model: Model) -> Response:
        return _readiness(inference.is_model_ready(model.name))

    @routes.add("GET", "/config")
    async def config(http: HttpRequest, model: Model) -> Response:
        return json_response(model.config())

    @routes.add("GET", "/stats")
    async def stats(http: HttpRequest, model: Model) -> Response:
        return json_response(inference.model_statistics(model.name))

    @routes.add("POST", "/infer", body=InferBody)
    async def infer(http: HttpRequest, model: Model) -> Response:
        body, binary = parse_infer_body(await read_raw_body(http), http.headers.get(JSON_LENGTH_HEADER))
        await take_turn_if_large()
        infer_request = body.to_infer_request(model, binary)

        async def run_inference(spool: Spool) -> Response:
            context = InferContext(connection=http.client)
            output = await inference.full_output(infer_request, context, spool)
            response = await infer_response(infer_request, output, body.wants_binary)
            response.headers.update(context.headers)
            return response

        return DeferredResponse(run_inference)

    async def run_generate(http: HttpRequest, model: Model, streamed: bool) -> Response:
        content = await read_json_body(http)
        infer_request = parse_generate_body(model, content)
        row, *other_rows = split_batch(infer_request)
        if other_rows:
            raise InvalidRequest("The generate routes take one prompt.", "text_input")
        submission = resumable_submission(http, content, row.request, model.served_name)
        statistics = inference.statistics_of(model.name)
        renderer = GenerateRenderer(infer_request, row, can_stream=streamed, statistics=statistics)
        subscription = await service.submit(submission)
        if streamed:
            return SseResponse(subscription, renderer, submission.resume_after)
        return FullResponse(subscription, renderer)

    @routes.add("POST", "/generate", body=TritonGenerateBody, resumable=True)
    async def generate(http: HttpRequest, model: Model) -> Response:
        return await run_generate(http, model, streamed=False)

    @routes.add("POST", "/generate_stream", body=TritonGenerateBody, resumable=True)
    async def generate_stream(http: HttpRequest, model: Model) -> Response:
        return await run_generate(http, model, streamed=True)

    return routes
