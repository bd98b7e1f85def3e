"""Puts the dialects together in one application."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api.kserve.http_routes import triton_routes
from gateway.api.kserve.inference import Inference
from gateway.api.native.routes import native_routes
from gateway.api.openai.routes import openai_routes
from gateway.api.responses.routes import responses_routes
from gateway.api.tgi.routes import tgi_routes
from gateway.api.tokenize import token_routes
from gateway.callers import Callers
from gateway.health import health_routes
from gateway.http import error_body, error_response, json_response
from gateway.metrics import metrics_routes
from gateway.middleware.auth import AuthMiddleware
from gateway.middleware.throttle import ThrottleMiddleware
from gateway.openapi import describe
from gateway.page.routes import page_routes
from gateway.request_service import RequestService
from tokenline.errors import InvalidRequest, NotFound, TokenlineError
from tokenline.runtime.setting_values import split_list


def create_app(desk: RequestService, triton: Inference, callers: Callers) -> ASGIApp:
    app: ASGIApp = AuthMiddleware(ThrottleMiddleware(_routes(desk, triton)), callers)
    if origins := split_list(desk.settings.cors_allow_origin):
        # Outermost, since a browser's preflight carries no key.
        app = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=["x-request-id", "retry-after"])
    return app


def _routes(desk: RequestService, triton: Inference) -> FastAPI:
    app = FastAPI(title="Tokenline", version=version("tokenline"), openapi_url=None)
    for routes in (openai_routes, responses_routes, tgi_routes, native_routes, token_routes, health_routes):
        app.include_router(routes(desk))
    for router in (triton_routes(triton), metrics_routes(desk.store, desk.cluster), page_routes()):
        app.include_router(router)
    description = cache(lambda: describe(app))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(description())

    @app.exception_handler(TokenlineError)
    async def known_error(http: HttpRequest, error: TokenlineError) -> Response:
        return error_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def routing_error(http: HttpRequest, error: HTTPException) -> Response:
        kind = NotFound if error.status_code == 404 else InvalidRequest
        body = error_body(kind(f"{http.method} {http.scope['path'][:200]}: {error.detail}."))
        response = json_response(body, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def unexpected_error(http: HttpRequest, error: Exception) -> Response:
        return error_response(http.scope, TokenlineError("The gateway failed; its log has the cause."))

    return app
