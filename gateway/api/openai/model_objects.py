"""A model or an adapter as /v1/models shows it."""

import time
from datetime import UTC, datetime
from typing import Any

from gateway.model_directory import ModelEntry
from gateway.request_service import RequestService

_STARTED = int(time.time())
_STARTED_AT = datetime.fromtimestamp(_STARTED, UTC).isoformat()


def model_object(service: RequestService, name: str, entry: ModelEntry) -> dict[str, Any]:
    card = entry.card
    base = None if card.base is None else service.models.by_key.get(card.base)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tokenline",
        "root": service.settings.model if entry.is_checked else card.source,
        "parent": base.name if base else None,
        # These three are None until a worker has loaded the model.
        "max_model_len": entry.max_model_len,
        "version": card.version or None,
        "fingerprint": card.fingerprint,
        "ready": service.broker.is_ready(entry),
        # Anthropic's SDK reads the same route.
        "type": "model",
        "display_name": name,
        "created_at": _STARTED_AT,
        "lifecycle": "active",
    }
