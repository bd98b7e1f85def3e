"""Tells which model each worker is for that was started with a `--model` of its own."""

import math
from dataclasses import replace

from broker.models.catalog import Catalog, StaticModel
from broker.peers import Peers
from tokenline.protocol.messages import StageStatus
from tokenline.protocol.models import DEFAULT_LAUNCH, DEFAULT_MODEL, ModelSource
from tokenline.runtime.settings import Settings

# After a broker starts, a worker in the middle of a long step may take this long to be heard from.
_REJOIN_SECONDS = 5.0


def is_static(status: StageStatus) -> bool:
    return status.worker is not None and status.worker.launch_id in ("", DEFAULT_LAUNCH)


def names_of(status: StageStatus) -> tuple[str, ...]:
    return status.model_names or (status.model,)


class StaticModels:
    def __init__(self, peers: Peers, settings: Settings) -> None:
        self._peers = peers
        self._settings = settings
        self._own = StageStatus(
            "broker", 0, "", model=settings.model_source, model_names=settings.model_names
        )
        self._last_seen_at: dict[str, float] = {}
        # Those that this broker has only read of.
        self._unheard: set[str] = set()

    def update(self, catalog: Catalog, now: float) -> bool:
        """Makes the catalog say what the live workers do. Returns whether that changed it."""
        before, live = dict(catalog.static), self._live_models(catalog)
        for key, model in live.items():
            # A worker that has loaded from the store has no files to take that fingerprint of.
            if key in before and before[key].version == model.version and not model.format_1_fingerprint:
                model = replace(model, format_1_fingerprint=before[key].format_1_fingerprint)
            catalog.static[key] = model
        for key in list(catalog.static):
            if key in live:
                self._last_seen_at[key] = now
                self._unheard.discard(key)
            elif key not in self._last_seen_at:
                self._last_seen_at[key] = now
                self._unheard.add(key)
            is_long_gone = now - self._last_seen_at[key] > self._settings.unavailable_timeout
            entry = catalog.entries.get(key)
            is_replaced = entry is not None and not entry.is_deletion
            if (
                is_long_gone
                and key != DEFAULT_MODEL
                and not is_replaced
                and not self._has_launcher(key, catalog)
            ):
                del catalog.static[key], self._last_seen_at[key]
        return catalog.static != before

    def may_yet_rejoin(self, key: str, now: float) -> bool:
        """Whether its workers may be running, and have not found this broker yet."""
        return key in self._unheard and now - self._last_seen_at.get(key, -math.inf) < _REJOIN_SECONDS

    def key_of_launcher(self, launcher: StageStatus, catalog: Catalog) -> str:
        """Of the model that its own `--model` is."""
        name = names_of(launcher)[0]
        return name if name in catalog.static else DEFAULT_MODEL

    def refusal_reason(self, joining: StageStatus, catalog: Catalog) -> str | None:
        if (joining.role == "worker") != (joining.worker is not None):
            return "its role and its status disagree."
        if is_static(joining):
            for other in self._static_workers():
                if set(names_of(joining)) & set(names_of(other)) and joining.fingerprint != other.fingerprint:
                    return (
                        f"{_difference(joining, other)} Give it that model, or another --served-model-name."
                    )
        # Where models come and go, a stage's own files may well have been overwritten.
        elif joining.tokenizer_fingerprint and not (
            joining.worker or catalog.entries or self._settings.admin_key
        ):
            workers = [peer.status for peer in self._peers.with_role("worker")]
            is_for_no_worker = all(
                joining.tokenizer_fingerprint != each.tokenizer_fingerprint for each in workers
            )
            if workers and is_for_no_worker and catalog.static.keys() == {DEFAULT_MODEL}:
                return f"{_difference(joining, workers[0])} Give every stage the same model."
        return None

    def _static_workers(self) -> list[StageStatus]:
        return [peer.status for peer in self._peers.with_role("worker") if is_static(peer.status)]

    def _has_launcher(self, key: str, catalog: Catalog) -> bool:
        launchers = self._peers.with_role("launcher")
        return any(self.key_of_launcher(launcher.status, catalog) == key for launcher in launchers)

    def _live_models(self, catalog: Catalog) -> dict[str, StaticModel]:
        workers = self._static_workers()
        default, live = self._find_default(workers, catalog), {}
        if default:
            names = self._own.model_names if _is_namesake(default, self._own) else names_of(default)
            live[DEFAULT_MODEL] = _describe(default, names, is_default=True)
        known_default = live.get(DEFAULT_MODEL) or catalog.static.get(DEFAULT_MODEL)
        default_names = {*self._own.model_names, *(known_default.names if default and known_default else ())}
        for worker in workers:
            is_copy = (
                known_default and worker.fingerprint == known_default.version and not _has_own_name(worker)
            )
            key = names_of(worker)[0]
            if worker is default or is_copy or default_names & set(names_of(worker)):
                key = DEFAULT_MODEL
            else:
                live.setdefault(key, _describe(worker, names_of(worker), is_default=False))
            if worker.worker and key in live and live[key].version == worker.fingerprint:
                live[key] = replace(live[key], adapters=worker.worker.adapters | live[key].adapters)
        return live

    def _find_default(self, workers: list[StageStatus], catalog: Catalog) -> StageStatus | None:
        """The worker that other stages were given the name of, or else one that has come in its place."""
        unregistered = [worker for worker in workers if names_of(worker)[0] not in catalog.static]
        unnamed = [worker for worker in unregistered if not _has_own_name(worker)]
        for stage in [self._own, *(peer.status for peer in self._peers.with_role("gateway"))]:
            by_name = (worker for worker in workers if set(names_of(worker)) & set(names_of(stage)))
            by_source = (worker for worker in unnamed if worker.model == stage.model)
            namesake = next(by_name, None) or next(by_source, None)
            # A gateway may be for a model that is not the default.
            if namesake and (stage is self._own or namesake in unregistered):
                return namesake
        known = catalog.static.get(DEFAULT_MODEL)
        if copy := next((each for each in unnamed if known and each.fingerprint == known.version), None):
            return copy
        launchers = [peer.status for peer in self._peers.with_role("launcher")]
        is_expected = any(_is_namesake(launcher, self._own) for launcher in launchers)
        return None if is_expected or DEFAULT_MODEL in catalog.entries else next(iter(unregistered), None)


def _is_namesake(one: StageStatus, other: StageStatus) -> bool:
    return one.model == other.model or bool(set(names_of(one)) & set(names_of(other)))


def _has_own_name(worker: StageStatus) -> bool:
    return names_of(worker)[0] != _source_of(worker).source


def _source_of(worker: StageStatus) -> ModelSource:
    return (worker.worker and worker.worker.source) or ModelSource(worker.model)


def _describe(worker: StageStatus, names: tuple[str, ...], is_default: bool) -> StaticModel:
    assert worker.worker
    return StaticModel(
        names=names,
        model=replace(_source_of(worker), is_default=is_default),
        version=worker.fingerprint,
        format_1_fingerprint=worker.format_1_fingerprint,
        is_stored=worker.worker.is_stored,
    )


def _difference(joining: StageStatus, other: StageStatus) -> str:
    part, actual, expected = "tokenizer", joining.tokenizer_fingerprint, other.tokenizer_fingerprint
    if actual == expected:
        part, actual, expected = "weights", joining.weights_fingerprint, other.weights_fingerprint
    return f"its {part} fingerprint is {actual}, and the {other.role} on {other.host} has {expected}."
