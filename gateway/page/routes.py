"""Serves the page's files."""

from importlib.resources import files
from mimetypes import guess_type

from fastapi import Response

from gateway.http.routing import Router

_ASSETS = ("page.css", "api.js", "chat.js", "stages.js")
_HEADERS = {
    # Should model text ever be taken for HTML, it could still run nothing and load nothing.
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> Router:
    router = Router()
    _add_file(router, "/", "index.html")
    for name in _ASSETS:
        _add_file(router, f"/page/{name}", name)
    return router


def _add_file(router: Router, path: str, file_name: str) -> None:
    content = files("gateway.page").joinpath(file_name).read_bytes()

    @router.get(path, needs_key=False, in_openapi=False)
    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=guess_type(file_name)[0])
