"""The results file of a batch, which is also its record of what is done."""

import json
import secrets
from pathlib import Path
from typing import Any

from tokenline.cli.batch_input import Line
from tokenline.errors import InvalidRequest, TokenlineError

Row = dict[str, Any]
_ID_PREFIX = "batch_req_"


class Results:
    """Rows are appended as they come, and put in the order of the input at the end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marker = path.with_name(path.name + ".resume")
        self._rows = self._successes()
        self._rewrite(list(self._rows.values()))
        if not self._marker.exists():
            self._marker.write_text(secrets.token_hex(16))
        # The same until a run finishes, so that a rerun finds its requests still on the server.
        self.run_key = self._marker.read_text()

    def has(self, line: Line) -> bool:
        return _ID_PREFIX + line.key in self._rows

    def add_reply(self, line: Line, request_id: str, body: dict[str, Any]) -> None:
        self._add(line, {"status_code": 200, "request_id": request_id, "body": body}, None)

    def add_error(self, line: Line, error: TokenlineError) -> None:
        self._add(
            line,
            None,
            {"code": error.code, "message": error.message, "param": error.param, "line": line.number},
        )

    def finish(self, lines: list[Line]) -> None:
        ordered = [self._rows.pop(_ID_PREFIX + line.key) | {"custom_id": line.custom_id} for line in lines]
        # What is left answers lines that the input no longer has. It is kept.
        self._rewrite(ordered + list(self._rows.values()))
        self._marker.unlink()

    def _add(self, line: Line, response: Row | None, error: Row | None) -> None:
        row: Row = {
            "id": _ID_PREFIX + line.key,
            "custom_id": line.custom_id,
            "response": response,
            "error": error,
        }
        self._rows[row["id"]] = row
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _successes(self) -> dict[str, Row]:
        rows = {}
        raw = self._path.read_bytes() if self._path.exists() else b""
        texts = raw.decode(json.detect_encoding(raw), "replace").split("\n")
        for number, text in enumerate(texts, 1):
            try:
                row = json.loads(text)
                if row["id"].startswith(_ID_PREFIX) and row["response"]:
                    rows[row["id"]] = row
                elif "line" not in row["error"]:
                    raise ValueError
            except (ValueError, LookupError, TypeError, AttributeError):
                # A crash can cut the last row short.
                torn = number == len(texts) and f'{{"id": "{_ID_PREFIX}'.startswith(
                    text[: 8 + len(_ID_PREFIX)]
                )
                if text.strip() and not torn:
                    raise InvalidRequest(
                        f"Line {number} of {self._path} is not a batch result, so the file is left alone. "
                        "Choose another --output."
                    ) from None
        return rows

    def _rewrite(self, rows: list[Row]) -> None:
        target = self._path.resolve()
        fresh = target.with_name(target.name + ".new")
        fresh.write_text("".join(json.dumps(row) + "\n" for row in rows))
        fresh.replace(target)
