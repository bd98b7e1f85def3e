"""Reads a file of requests, however it was saved."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenline.cli.batch_json import Entry, read_entries
from tokenline.errors import InvalidRequest

_CHAT_ROUTE = "/v1/chat/completions"
_COMPLETIONS_ROUTE = "/v1/completions"


@dataclass(frozen=True)
class BatchRequest:
    """One object of the input. It has a `route` and a `body`, or else an `error`."""

    # The line that it starts on.
    line_number: int
    # For messages: "Line 3", or "Line 1, item 2" where several start on one line.
    place: str
    # From the content, so that editing one line does not make the others look new.
    key: str
    custom_id: str
    route: str = ""
    body: dict[str, Any] | None = None
    error: InvalidRequest | None = None


def read_requests(path: Path) -> list[BatchRequest]:
    entries = list(read_entries(_read_text(path)))
    requests = []
    occurrences: Counter[str] = Counter()
    place_of_custom_id: dict[str, str] = {}
    for entry, place in zip(entries, _places(entries), strict=True):
        canonical_text = entry.problem or json.dumps(entry.content, sort_keys=True)
        occurrences[canonical_text] += 1
        key = _key(canonical_text, occurrences[canonical_text])
        custom_id = place.lower().replace(",", "").replace(" ", "-")
        route = ""
        body = None
        error = None
        try:
            if entry.content is None:
                raise InvalidRequest(entry.problem)
            given_id = entry.content.pop("custom_id", None)
            if given_id is not None:
                first_place = place_of_custom_id.setdefault(str(given_id), place)
                if first_place != place:
                    raise InvalidRequest(f"`custom_id` is the same as on {first_place.lower()}.", "custom_id")
                custom_id = str(given_id)
            route, body = _route_and_body(entry.content)
        except InvalidRequest as entry_error:
            error = entry_error
        requests.append(BatchRequest(entry.line_number, place, key, custom_id, route, body, error))
    return requests


def _places(entries: list[Entry]) -> list[str]:
    places = []
    for line_number, num_items in Counter(entry.line_number for entry in entries).items():
        if num_items == 1:
            places.append(f"Line {line_number}")
        else:
            places += [f"Line {line_number}, item {item}" for item in range(1, num_items + 1)]
    return places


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


def _key(canonical_text: str, occurrence: int) -> str:
    return hashlib.sha256(f"{occurrence} {canonical_text}".encode(errors="replace")).hexdigest()[:24]


def _route_and_body(content: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An object is a bare request body, or OpenAI's batch envelope around one."""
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
