"""Serves the page's files."""

from importlib.resources import files
from mimetypes import guess_type

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

FILES = {"/": "index.html"} | {
    f"/page/{name}": name for name in ("page.css", "api.js", "chat.js", "stages.js")
}
_HEADERS = {
    # Should model text ever be taken for markup, it could still run nothing and load nothing.
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {path: files("gateway.page").joinpath(name).read_bytes() for path, name in FILES.items()}

    async def send_file(http: HttpRequest) -> Response:
        path = http.scope["path"]
        return Response(contents[path], headers=_HEADERS, media_type=guess_type(FILES[path])[0])

    for path in FILES:
        router.add_api_route(path, send_file)
    return router
