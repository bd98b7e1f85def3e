"""The dialects that the gateway serves. To add one, write a package beside this file and list it here."""

from collections.abc import Callable

from gateway.api.admin.routes import admin_routes
from gateway.api.anthropic.routes import anthropic_routes
from gateway.api.kserve.routes import kserve_routes
from gateway.api.native.routes import native_routes
from gateway.api.openai.routes import openai_routes
from gateway.api.responses.routes import responses_routes
from gateway.api.tgi.routes import tgi_routes
from gateway.api.tokenize import tokenize_routes
from gateway.http.routing import Router
from gateway.request_service import RequestService

DIALECTS: tuple[Callable[[RequestService], Router], ...] = (
    openai_routes,
    responses_routes,
    anthropic_routes,
    tgi_routes,
    native_routes,
    tokenize_routes,
    kserve_routes,
    admin_routes,
)
