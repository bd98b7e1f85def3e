"""Reads a file of requests, one to a line, however it was saved."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenline.errors import InvalidRequest

_CHAT_ROUTE = "/v1/chat/completions"
_COMPLETIONS_ROUTE = "/v1/completions"
# Files that were joined have a BOM at the start of each part, and may have padding or DOS's end mark.
_STRAY_CHARACTERS = "\ufeff\0\x1a"


@dataclass(frozen=True)
class BatchRequest:
    """One line of the input. It has a `route` and a `body`, or else an `error`."""

    line_number: int
    # From the content, so that editing one line does not make the others look new.
    key: str
    custom_id: str
    route: str = ""
    body: dict[str, Any] | None = None
    error: InvalidRequest | None = None


def read_requests(path: Path) -> list[BatchRequest]:
    requests = []
    occurrences: Counter[str] = Counter()
    line_of_custom_id: dict[str, int] = {}
    for line_number, raw_line in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1):
        line = raw_line.strip().strip(_STRAY_CHARACTERS)
        if not line:
            continue
        custom_id = f"line-{line_number}"
        canonical_line = line
        route = ""
        body = None
        error = None
        try:
            content = _parse_line(line)
            canonical_line = json.dumps(content, sort_keys=True)
            given_id = content.pop("custom_id", None)
            if given_id is not None:
                custom_id = str(given_id)
                first_line = line_of_custom_id.setdefault(custom_id, line_number)
                if first_line != line_number:
                    raise InvalidRequest(f"`custom_id` is the same as on line {first_line}.", "custom_id")
            route, body = _route_and_body(content)
        except InvalidRequest as line_error:
            error = line_error
        occurrences[canonical_line] += 1
        key = _key(canonical_line, occurrences[canonical_line])
        requests.append(BatchRequest(line_number, key, custom_id, route=route, body=body, error=error))
    return requests


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        encoding = json.detect_encoding(raw)
        # Bytes that are not UTF-8 spoil only the line that they are on.
        return raw.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"Cannot read {path}: it starts as {encoding}, but {error.reason}.") from error


def _key(canonical_line: str, occurrence: int) -> str:
    return hashlib.sha256(f"{occurrence} {canonical_line}".encode(errors="replace")).hexdigest()[:24]


def _parse_line(line: str) -> dict[str, Any]:
    try:
        content = json.loads(line.encode())
    except UnicodeError:
        raise InvalidRequest("It is not UTF-8. Save the file as UTF-8 or UTF-16.") from None
    except (ValueError, RecursionError) as error:
        where = f" ({error.msg} at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidRequest(f"It is not valid JSON{where}. Each line must be one whole object.") from None
    if not isinstance(content, dict):
        raise InvalidRequest("Each line must be one JSON object.")
    return content


def _route_and_body(content: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A line is a bare request body, or OpenAI's batch envelope around one."""
    if "body" not in content:
        return _default_route(content), content
    if misplaced_fields := content.keys() - {"body", "url", "method"}:
        name = min(misplaced_fields)
        raise InvalidRequest(f"`{name}` belongs inside `body`.", name)
    body = content["body"]
    if not isinstance(body, dict):
        raise InvalidRequest("`body` must be an object.", "body")
    if str(content.get("method", "POST")).upper() != "POST":
        raise InvalidRequest("`method` must be POST.", "method")
    route = content.get("url")
    if route not in (None, _CHAT_ROUTE, _COMPLETIONS_ROUTE):
        raise InvalidRequest(f"`url` must be {_CHAT_ROUTE} or {_COMPLETIONS_ROUTE}.", "url")
    return route or _default_route(body), body


def _default_route(body: dict[str, Any]) -> str:
    return _CHAT_ROUTE if "messages" in body else _COMPLETIONS_ROUTE
