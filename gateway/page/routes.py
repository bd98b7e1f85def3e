"""Serves the page's files."""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath

from fastapi import Response

from gateway.http.routing import Router

# Not from `mimetypes`, which reads the host's tables: a browser runs no module that has another type.
_ASSET_TYPES = {".css": "text/css", ".js": "text/javascript", ".txt": "text/plain"}
_HEADERS = {
    # Should model text ever be taken for HTML, it could still run nothing and load nothing.
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> Router:
    router = Router()
    folder = files("gateway.page")
    _add_file(router, "/", folder / "index.html", "text/html")
    for path, file in _files_under(folder, PurePosixPath("/page")):
        if path.suffix in _ASSET_TYPES:
            _add_file(router, str(path), file, _ASSET_TYPES[path.suffix])
    return router


def _files_under(folder: Traversable, path: PurePosixPath) -> Iterator[tuple[PurePosixPath, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files_under(entry, path / entry.name)
        else:
            yield path / entry.name, entry


def _add_file(router: Router, path: str, file: Traversable, media_type: str) -> None:
    content = file.read_bytes()

    @router.get(path, needs_key=False, in_openapi=False)
    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
