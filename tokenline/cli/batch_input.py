"""Reads a file of requests, one to a line, however it was saved."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenline.errors import InvalidRequest

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class Line:
    number: int
    # From the content, so that editing one line does not make the others look new.
    key: str
    custom_id: str
    route: str = ""
    body: dict[str, Any] | None = None
    problem: InvalidRequest | None = None


def read_lines(path: Path) -> list[Line]:
    try:
        raw = path.read_bytes()
        encoding = json.detect_encoding(raw)
        # Bytes that are not UTF-8 spoil only their own line.
        text = raw.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"Cannot read {path}: it starts as {encoding}, but {error.reason}.") from error
    lines = []
    repeats: Counter[str] = Counter()
    first_use: dict[str, int] = {}
    for number, untrimmed in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        # Files that were joined have a BOM at the start of each part.
        if not (trimmed := untrimmed.strip().strip("\ufeff\0\x1a")):
            continue
        custom_id, identity = f"line-{number}", trimmed
        try:
            content = _parse(trimmed)
            identity = json.dumps(content, sort_keys=True)
            if (given := content.pop("custom_id", None)) is not None:
                custom_id = str(given)
                if first_use.setdefault(custom_id, number) != number:
                    raise InvalidRequest(
                        f"`custom_id` is the same as on line {first_use[custom_id]}.", "custom_id"
                    )
            details: dict[str, Any] = dict(zip(("route", "body"), _request(content), strict=True))
        except InvalidRequest as error:
            details = {"problem": error}
        repeats[identity] += 1
        key = hashlib.sha256(f"{repeats[identity]} {identity}".encode(errors="replace")).hexdigest()[:24]
        lines.append(Line(number, key, custom_id, **details))
    return lines


def _parse(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text.encode())
    except UnicodeError:
        raise InvalidRequest("It is not UTF-8. Save the file as UTF-8 or UTF-16.") from None
    except (ValueError, RecursionError) as error:
        where = f" ({error.msg} at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidRequest(f"It is not valid JSON{where}. Each line must be one whole object.") from None
    if not isinstance(content, dict):
        raise InvalidRequest("Each line must be one JSON object.")
    return content


def _request(content: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    body, route = content, None
    if "body" in content:
        body, route = content["body"], content.get("url")
        for name in sorted(content.keys() - {"body", "url", "method"}):
            raise InvalidRequest(f"`{name}` belongs inside `body`.", name)
        if not isinstance(body, dict):
            raise InvalidRequest("`body` must be an object.", "body")
        if str(content.get("method", "POST")).upper() != "POST":
            raise InvalidRequest("`method` must be POST.", "method")
        if route not in (None, _CHAT, _COMPLETIONS):
            raise InvalidRequest(f"`url` must be {_CHAT} or {_COMPLETIONS}.", "url")
    return route or (_CHAT if "messages" in body else _COMPLETIONS), body
