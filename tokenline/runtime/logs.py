"""Log lines, for people or as JSON. They name requests by id, and never hold a prompt, a reply or a key."""

import json
import logging
from datetime import UTC, datetime

from tokenline.runtime.settings import Settings

_PACKAGES = ("__main__", "tokenline", "gateway", "broker", "tokenizer_workers", "gpu_workers", "detokenizer")


def with_request_id(request_id: str | None) -> dict[str, str | None]:
    """For a log call's `extra`."""
    return {"request_id": request_id}


class _TextFormatter(logging.Formatter):
    def __init__(self, stage: str) -> None:
        super().__init__(f"%(asctime)s {stage}: %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" [request {request_id}]" if request_id else "")


class _JsonFormatter(logging.Formatter):
    def __init__(self, stage: str) -> None:
        super().__init__()
        self._stage = stage

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "stage": self._stage,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", None),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def configure_logging(stage: str, settings: Settings) -> None:
    handler = logging.StreamHandler()
    formatter = _JsonFormatter(stage) if settings.log_format == "json" else _TextFormatter(stage)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(settings.log_level.upper())
