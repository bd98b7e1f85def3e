"""Builds a client's HTTP calls, and reads their responses."""

import json
import os
import secrets
from typing import Any
from urllib.parse import quote

import httpx2

from tokenline.errors import TokenlineError, Unavailable
from tokenline.protocol.events import error_of
from tokenline.runtime.setting_values import split_list
from tokenline.runtime.settings import URL_VARIABLE

# A live stream has keep-alives far more often than this.
TIMEOUT = httpx2.Timeout(30.0, connect=5.0, pool=None)
# Loading weights takes as long as it takes, and a deletion may wait behind it.
_CHANGE_TIMEOUT = httpx2.Timeout(30.0, connect=5.0, read=None, pool=None)
LIMITS = httpx2.Limits(max_connections=None)


def default_url() -> str:
    return os.environ.get(URL_VARIABLE) or "http://127.0.0.1:8000"


def auth_headers(api_key: str | None) -> dict[str, str]:
    """TOKENLINE_API_KEY is also the server's setting, so it may list several keys, of which any will do."""
    keys = split_list(api_key or os.environ.get("TOKENLINE_API_KEY"))
    return {"authorization": f"Bearer {keys[0]}"} if keys else {}


def request_path(request_id: str, suffix: str = "") -> str:
    return f"/v1/requests/{quote(request_id, safe='')}{suffix}"


def call_options(method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    if body is None:
        return {"method": method, "url": path}
    body = dict(body)
    # Every try carries the same key, so a submit that is repeated runs once.
    headers = {"idempotency-key": body.pop("idempotency_key", None) or secrets.token_hex(16)}
    return {"method": method, "url": path, "content": json.dumps(body), "headers": headers}


def put_model_options(name: str, source: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    fields = {"source": source, **options}
    body = {key: os.fspath(each) if isinstance(each, os.PathLike) else each for key, each in fields.items()}
    return call_options("PUT", _model_path(name), body) | {"timeout": _CHANGE_TIMEOUT}


def delete_model_options(name: str) -> dict[str, Any]:
    # With the key, a try that is repeated does not find the name gone.
    headers = {"idempotency-key": secrets.token_hex(16)}
    return call_options("DELETE", _model_path(name)) | {"headers": headers, "timeout": _CHANGE_TIMEOUT}


def _model_path(name: str) -> str:
    return f"/v1/models/{quote(name, safe='')}"


def json_or_raise(response: httpx2.Response) -> dict[str, Any]:
    try:
        content: dict[str, Any] = response.json()
        if response.is_success:
            return content
        error = error_of(content)
    except (ValueError, LookupError, TypeError):
        error_type = Unavailable if response.status_code in (502, 503, 504) else TokenlineError
        error = error_type(f"{response.url} answered {response.status_code}, and not as Tokenline does.")
    raise error
