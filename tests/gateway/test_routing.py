"""One declaration gives a route its key check, its error format and its entry in /openapi.json."""

import asyncio

import httpx2
import pytest
from fastapi import Response

from gateway.app import create_app
from gateway.auth import Authenticator
from gateway.http.routing import Router
from gateway.streaming.sse import SseFrame, serialize_event
from tokenline.errors import Overloaded
from tokenline.runtime.settings import Settings
from tokenline.runtime.tracing import Tracer
from tokenline.schemas.reading import StrictModel

KEY = {"authorization": "Bearer key"}


class NewBody(StrictModel):
    text: str


@pytest.fixture(scope="module")
def call():
    router = Router("/new", error_format=lambda error: ({"problem": error.message}, 529))

    @router.post("/generate", body=NewBody, resumable=True)
    async def generate():
        raise Overloaded("Full.")

    @router.get("/ping", query={"times": "integer"}, needs_key=False)
    async def ping():
        return Response()

    app = create_app([router], Authenticator(["key"], Tracer("gateway", None)), Settings())

    async def request(method, path, headers):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://gateway") as http:
            return await http.request(method, path, headers=headers)

    return lambda method, path, headers=None: asyncio.run(request(method, path, headers))


def test_a_route_needs_a_key_unless_it_says_otherwise(call):
    assert call("GET", "/new/ping").status_code == 200
    assert call("POST", "/new/ping").status_code == 401
    assert call("POST", "/new/generate").status_code == 401


def test_errors_have_the_format_of_the_router(call):
    response = call("POST", "/new/generate", KEY)
    assert (response.status_code, response.json()) == (529, {"problem": "Full."})


def test_openapi_has_what_the_routes_declare(call):
    paths = call("GET", "/openapi.json", KEY).json()["paths"]
    generate = paths["/new/generate"]["post"]
    assert generate["requestBody"]["content"]["application/json"]["schema"]["$ref"].endswith("/NewBody")
    assert [parameter["name"] for parameter in generate["parameters"]] == ["Idempotency-Key", "Last-Event-ID"]
    assert {"key": []} in generate["security"]
    ping = paths["/new/ping"]["get"]
    assert ping["parameters"] == [{"name": "times", "in": "query", "schema": {"type": "integer"}}]
    assert ping["security"] == []


def test_only_the_last_frame_of_an_event_has_its_id():
    frames = [SseFrame("1"), SseFrame("2", event="named")]
    assert serialize_event(frames, "r", 5) == "data: 1\n\nid: r:5\ndata: 2\nevent: named\n\n"
