"""The models and adapters of /v1/status, and which of them each worker runs."""

import asyncio
from collections import Counter
from typing import Any

from gateway.broker_client import BrokerClient


async def old_version_names(broker: BrokerClient) -> dict[str, str]:
    """Cards give an old version only as its workers' fingerprint. By that, what its replies call it."""
    fingerprints = [each for card in broker.models.cards or () for each in card.old_worker_fingerprints]
    return await asyncio.to_thread(_version_names, fingerprints) if fingerprints else {}


def _version_names(worker_fingerprints: list[str]) -> dict[str, str]:
    # Most gateways never get here, and it brings the hub's client, which is slow to import.
    from tokenline.runtime.fingerprints import fingerprint_of

    return {each: fingerprint_of([each, ""]) for each in worker_fingerprints}


def worker_models(broker: BrokerClient, old_names: dict[str, str]) -> dict[str, dict[str, str | None]]:
    """By a worker's fingerprint, its `model` and `version`. One that is on trial has neither yet."""
    fields: dict[str, dict[str, str | None]] = {}
    for entry in broker.models.by_key.values():
        card = entry.card
        if card.base is None:
            fields.setdefault(card.worker_fingerprint, {"model": entry.name, "version": card.version})
            for each in card.old_worker_fingerprints:
                fields.setdefault(each, {"model": entry.name, "version": old_names.get(each)})
    return fields


def model_statuses(broker: BrokerClient, old_names: dict[str, str]) -> list[dict[str, Any]]:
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
                    {"version": old_names.get(each), "workers": num_workers[each]}
                    for each in card.old_worker_fingerprints
                ],
            }
        )
    return statuses
