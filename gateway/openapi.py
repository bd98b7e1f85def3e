"""The OpenAPI description. Routes read their own bodies, so FastAPI has to be told of those."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema

from gateway.api.kserve.http_routes import InferBody
from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.responses.bodies import ResponseBody
from gateway.api.tgi.bodies import GenerateBody
from gateway.api.tokenize import DetokenizeBody, TokenizeBody
from gateway.middleware.auth import OPEN_PATHS
from tokenline.schemas.native import NativeBody


class TritonGenerateBody(BaseModel):
    """Each key is the name of one of the model's inputs."""

    model_config = ConfigDict(extra="allow")

    text_input: str = ""
    max_tokens: int = 16


_MODEL = "/v2/models/{name}"
_BODIES: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/requests": NativeBody,
    "/v1/responses": ResponseBody,
    "/": GenerateBody,
    "/generate": GenerateBody,
    "/generate_stream": GenerateBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    f"{_MODEL}/infer": InferBody,
    f"{_MODEL}/generate": TritonGenerateBody,
    f"{_MODEL}/generate_stream": TritonGenerateBody,
}
_QUERIES = {
    "/v1/requests/{request_id}/events": {"after": "integer"},
    "/v1/responses/{response_id}": {"stream": "boolean", "starting_after": "integer"},
}
_RESUMING = [
    {"name": name, "in": "header", "schema": {"type": "string"}}
    for name in ("Idempotency-Key", "Last-Event-ID")
]


def describe(app: FastAPI) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    paths = spec["paths"]
    # One handler serves all of these, since a model's name may hold slashes.
    name = {"name": "name", "in": "path", "required": True}
    name["schema"] = {"type": "string", "enum": ["ensemble", "tensorrt_llm", "fastertransformer"]}
    for ending in ("", "/ready", "/config", "/stats", "/infer", "/generate", "/generate_stream"):
        paths[_MODEL + ending] = {"post" if _MODEL + ending in _BODIES else "get": {"parameters": [name]}}

    references, schemas = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(_BODIES.values())],
        ref_template="#/components/schemas/{model}",
    )
    for path, body in _BODIES.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        paths[path]["post"]["requestBody"] = {"required": True, "content": content}
        if not path.endswith(("tokenize", "infer")):
            paths[path]["post"]["parameters"] = paths[path]["post"].get("parameters", []) + _RESUMING
    for path, queries in _QUERIES.items():
        for query, kind in queries.items():
            paths[path]["get"]["parameters"].append({"name": query, "in": "query", "schema": {"type": kind}})
    for path, operations in paths.items():
        for method, operation in operations.items():
            operation["responses"] = {
                "2XX": {"description": "The result, or a stream of server-sent events"},
                "default": {"description": "An error, in the route's own dialect"},
            }
            operation["security"] = [] if method == "get" and path in OPEN_PATHS else [{"key": []}, {}]
    spec["components"] = {
        "schemas": schemas["$defs"],
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    return spec
