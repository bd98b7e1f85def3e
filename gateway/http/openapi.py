"""The OpenAPI document: what FastAPI sees of the handlers, and what the routes declare."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from gateway.http.routing import Route

_RESUME_HEADERS = ("Idempotency-Key", "Last-Event-ID")
_RESPONSES = {
    "2XX": {"description": "The result, or a stream of server-sent events"},
    "default": {"description": "An error, in the route's own dialect"},
}
# The empty alternative is for a server that has no keys.
_KEY_IF_CONFIGURED: list[dict[str, list[str]]] = [{"key": []}, {}]


def openapi_document(app: FastAPI, routes: list[Route]) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    routes = [route for route in routes if route.in_openapi]
    bodies = dict.fromkeys(route.body for route in routes if route.body)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    for route in routes:
        # Without converters: {name:path} becomes {name}.
        _, path, _ = compile_path(route.path)
        operation = document["paths"].setdefault(path, {}).setdefault(route.method.lower(), {})
        if parameters := _declared_parameters(route):
            operation.setdefault("parameters", []).extend(parameters)
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        operation["responses"] = _RESPONSES
        operation["security"] = _KEY_IF_CONFIGURED if route.needs_key else []
        if route.keys == "admin":
            operation["security"] = [{"admin_key": []}]
    key_names = ["key", "admin_key"] if any(route.keys == "admin" for route in routes) else ["key"]
    document["components"] = {
        "schemas": schemas["$defs"],
        "securitySchemes": {name: {"type": "http", "scheme": "bearer"} for name in key_names},
    }
    return document


def _declared_parameters(route: Route) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = []
    for name, choices in route.path_choices.items():
        schema = {"type": "string", "enum": list(choices)}
        parameters.append({"name": name, "in": "path", "required": True, "schema": schema})
    for name, json_type in route.query.items():
        parameters.append({"name": name, "in": "query", "schema": {"type": json_type}})
    if route.resumable:
        for name in _RESUME_HEADERS:
            parameters.append({"name": name, "in": "header", "schema": {"type": "string"}})
    return parameters
