"""Puts the routes and the middleware together in one application."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.api.registry import DIALECTS
from gateway.auth import Authenticator
from gateway.http.accepted import FINGERPRINT_HEADER, MODEL_VERSION_HEADER
from gateway.http.errors import error_response, format_error
from gateway.http.openapi import openapi_document
from gateway.http.routing import Router
from gateway.http.writing import json_response
from gateway.middleware.access_log import AccessLogMiddleware
from gateway.middleware.auth import AuthMiddleware
from gateway.middleware.content_encoding import ContentEncodingMiddleware
from gateway.middleware.dialect import DialectMiddleware
from gateway.middleware.drain import DrainMiddleware, HttpDrain
from gateway.middleware.ignored_fields import IGNORED_HEADER, IgnoredFieldsMiddleware
from gateway.middleware.throttle import ThrottleMiddleware
from gateway.monitoring.health import health_routes
from gateway.monitoring.metrics import metrics_routes
from gateway.page.routes import page_routes
from gateway.request_service import RequestService
from tokenline.errors import InvalidRequest, NotFound, TokenlineError
from tokenline.runtime.setting_values import split_list
from tokenline.runtime.settings import Settings


def create_routers(service: RequestService) -> list[Router]:
    dialects = [dialect_routes(service) for dialect_routes in DIALECTS]
    return [*dialects, health_routes(service), metrics_routes(service), page_routes()]


def create_app(
    routers: list[Router], authenticator: Authenticator, settings: Settings, drain: HttpDrain | None = None
) -> ASGIApp:
    routes = [route for router in routers for route in router.routes]
    public_routes = {(route.method, route.path) for route in routes if not route.needs_key}
    app: ASGIApp = _create_fastapi(routers)
    app = IgnoredFieldsMiddleware(app, settings.strict_fields)
    app = ThrottleMiddleware(app)
    app = ContentEncodingMiddleware(app)
    app = DrainMiddleware(app, drain or HttpDrain())
    app = AuthMiddleware(app, authenticator, routes)
    app = DialectMiddleware(app, routers)
    # Probes and scrapes would drown the log.
    app = AccessLogMiddleware(app, unlogged_routes=public_routes)
    if origins := split_list(settings.cors_allow_origin):
        # Outermost, since a browser's preflight carries no key.
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[
                "x-request-id",
                "request-id",
                "retry-after",
                IGNORED_HEADER,
                FINGERPRINT_HEADER,
                MODEL_VERSION_HEADER,
            ],
        )
    return app


def _create_fastapi(routers: list[Router]) -> FastAPI:
    app = FastAPI(title="Tokenline", version=version("tokenline"), openapi_url=None)
    for router in routers:
        app.include_router(router.handlers)
    routes = [route for router in routers for route in router.routes]
    document = cache(lambda: openapi_document(app, routes))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return json_response(document())

    @app.exception_handler(TokenlineError)
    async def known_error(http: HttpRequest, error: TokenlineError) -> Response:
        return error_response(http.scope, error)

    @app.exception_handler(HTTPException)
    async def routing_error(http: HttpRequest, error: HTTPException) -> Response:
        error_type = NotFound if error.status_code == 404 else InvalidRequest
        message = f"{http.method} {http.scope['path'][:200]}: {error.detail}."
        body, _ = format_error(http.scope, error_type(message))
        response = json_response(body, error.status_code)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def unexpected_error(http: HttpRequest, error: Exception) -> Response:
        return error_response(http.scope, TokenlineError("The gateway failed; its log has the cause."))

    return app
