"""The results file of a batch, which is also its record of what is done."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from tokenline.cli.batch_input import BatchRequest
from tokenline.errors import InvalidRequest, TokenlineError

Row = dict[str, Any]

_ID_PREFIX = "batch_req_"
_ROW_START = '{"id": "' + _ID_PREFIX


class ResultsFile:
    """Rows are appended as they come, and put in the order of the input at the end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._resume_path = path.with_name(path.name + ".resume")
        self._rows = self._read_successful_rows()
        self._rewrite(list(self._rows.values()))
        if not self._resume_path.exists():
            _replace_text(self._resume_path, secrets.token_hex(16))
        # The same until a run finishes, so that a rerun finds its requests still on the server.
        self.run_key = self._resume_path.read_text()

    def has(self, request: BatchRequest) -> bool:
        return request.error is None and _row_id(request) in self._rows

    def add_reply(self, request: BatchRequest, request_id: str, body: dict[str, Any]) -> None:
        self._append(request, response={"status_code": 200, "request_id": request_id, "body": body})

    def add_error(self, request: BatchRequest, error: TokenlineError) -> None:
        details = {"code": error.code, "message": error.message, "param": error.param}
        self._append(request, error=details | {"line": request.line_number})

    def finish(self, requests: list[BatchRequest]) -> None:
        ordered = [
            self._rows.pop(_row_id(request)) | {"custom_id": request.custom_id} for request in requests
        ]
        # What is left answers lines that were edited or removed. Only a removed line's latest row is kept.
        left_by_custom_id = {str(row.get("custom_id")): row for row in self._rows.values()}
        for request in requests:
            left_by_custom_id.pop(request.custom_id, None)
        self._rewrite([*ordered, *left_by_custom_id.values()])
        self._resume_path.unlink()

    def _append(self, request: BatchRequest, response: Row | None = None, error: Row | None = None) -> None:
        row: Row = {
            "id": _row_id(request),
            "custom_id": request.custom_id,
            "response": response,
            "error": error,
        }
        self._rows[row["id"]] = row
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _read_successful_rows(self) -> dict[str, Row]:
        """Failed rows are left out, so that their requests run again."""
        rows = {}
        raw = self._path.read_bytes() if self._path.exists() else b""
        lines = raw.decode(json.detect_encoding(raw), "replace").split("\n")
        for line_number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                if row["id"].startswith(_ID_PREFIX) and row["response"]:
                    rows[row["id"]] = row
                elif "line" not in row["error"]:
                    raise ValueError("neither a reply nor one of our errors")
            except (ValueError, LookupError, TypeError, AttributeError):
                # A crash can cut the last row short.
                is_cut_short = line_number == len(lines) and _ROW_START.startswith(line[: len(_ROW_START)])
                if line.strip() and not is_cut_short:
                    raise InvalidRequest(
                        f"Line {line_number} of {self._path} is not a batch result, "
                        "so the file is left alone. Choose another --output."
                    ) from None
        return rows

    def _rewrite(self, rows: list[Row]) -> None:
        _replace_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))


def _replace_text(path: Path, text: str) -> None:
    """A kill or a power cut leaves the old text or the new, whole."""
    target = path.resolve()
    temporary = target.with_name(target.name + ".new")
    with temporary.open("w") as file:
        if target.exists():
            shutil.copymode(target, temporary)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(target)


def _row_id(request: BatchRequest) -> str:
    return _ID_PREFIX + request.key
