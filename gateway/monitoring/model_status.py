"""The models and adapters of /v1/status, and which of them each worker runs."""

from collections import Counter
from typing import Any

from gateway.broker_client import BrokerClient


def worker_models(broker: BrokerClient) -> dict[str, dict[str, str | None]]:
    """By a worker's fingerprint, its `model` and `version`. One that is on trial has neither yet."""
    fields: dict[str, dict[str, str | None]] = {}
    for entry in broker.models.by_key.values():
        card = entry.card
        if card.base is None:
            fields.setdefault(card.worker_fingerprint, {"model": entry.name, "version": card.version})
            for each, version in card.old_versions.items():
                fields.setdefault(each, {"model": entry.name, "version": version})
    return fields


def model_statuses(broker: BrokerClient) -> list[dict[str, Any]]:
    num_workers = Counter(stage.fingerprint for stage in broker.cluster_status.stages if stage.worker)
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
                "workers": num_workers[card.worker_fingerprint],
                "old_versions": [
                    {"version": version, "workers": num_workers[each]}
                    for each, version in card.old_versions.items()
                ],
            }
        )
    return statuses
