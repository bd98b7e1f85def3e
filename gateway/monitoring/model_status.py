"""The models and adapters of /v1/status, and which of them each worker runs."""

from collections import Counter
from typing import Any

from gateway.broker_client import BrokerClient


def worker_models(broker: BrokerClient) -> dict[str, dict[str, str | None]]:
    """By the version in a worker's status, its `model` and the `version` in replies."""
    fields: dict[str, dict[str, str | None]] = {}
    for entry in broker.models.by_key.values():
        card = entry.card
        if card.base is None and card.worker_version:
            fields.setdefault(card.worker_version, {"model": entry.name, "version": card.version})
            for each, version in card.old_versions.items():
                fields.setdefault(each, {"model": entry.name, "version": version})
    return fields


def model_statuses(broker: BrokerClient) -> list[dict[str, Any]]:
    num_workers = Counter(stage.version for stage in broker.cluster_status.stages if stage.worker)
    entries = broker.models.by_key
    statuses = []
    for entry in entries.values():
        card = entry.card
        mismatch = broker.served_model.problem if entry.is_checked else ""
        statuses.append(
            {
                "name": entry.name,
                "base": None if card.base is None else entries[card.base].name,
                "source": card.source,
                "version": card.version or None,
                "fingerprint": card.fingerprint,
                "ready": broker.is_ready(entry),
                "problem": mismatch or card.problem or None,
                "queued": card.queued,
                "workers": num_workers[card.worker_version] if card.worker_version else 0,
                "old_versions": [
                    {"version": version, "workers": num_workers[each]}
                    for each, version in card.old_versions.items()
                ],
            }
        )
    return statuses
