"""Puts the dialects together in one application."""

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException

from gateway.desk import Desk
from gateway.health import health_routes
from gateway.http import error_body, error_response, json_response
from gateway.native import native_routes
from gateway.openai.routes import openai_routes
from gateway.responses.routes import responses_routes
from gateway.tgi.routes import tgi_routes
from gateway.tokens import token_routes
from gateway.triton.http_routes import triton_routes
from gateway.triton.inference import Inference
from tokenline.errors import InvalidRequest, NotFound, TokenlineError


def create_app(desk: Desk, triton: Inference) -> FastAPI:
    app = FastAPI(title="Tokenline", docs_url=None, redoc_url=None, openapi_url=None)
    for routes in (openai_routes, responses_routes, tgi_routes, native_routes, token_routes, health_routes):
        app.include_router(routes(desk))
    app.include_router(triton_routes(triton))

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
