"""Decides what each launcher is to run, and what each text stage is to have loaded."""

from dataclasses import replace

from broker.models.catalog import Version
from broker.models.model_trial import ModelTrial
from broker.models.registry import ModelRegistry
from broker.peers import Peer
from tokenline.protocol.models import DEFAULT_LAUNCH, Launch, LaunchPlan, TextModel


def text_models_for(stage: Peer, registry: ModelRegistry, trial: ModelTrial | None) -> tuple[TextModel, ...]:
    needs = [
        registry.text_need(key, model.version)
        for key, model in registry.table.models.items()
        if model.version
    ]
    if stage.status.role == "detokenizer":
        needs += [registry.text_need("", version) for version in registry.retired_versions()]
    needs.append(trial.text_need() if trial else None)
    to_load = filter(None, (need.to_load_on(stage) for need in needs if need))
    return tuple({model.id: model for model in to_load}.values())


def versions_to_finish(registry: ModelRegistry, trial: ModelTrial | None) -> list[str]:
    """Those whose paused requests cannot wait, since their workers could not be started again."""
    retired = registry.retired_versions()
    if trial and trial.phase == "draining":
        return [trial.displaced_version, *retired]
    return [version for version in retired if not registry.catalog.versions[version].is_stored]


class LaunchPlanner:
    """For one launcher, at one moment."""

    def __init__(self, launcher: Peer, registry: ModelRegistry, trial: ModelTrial | None, now: float) -> None:
        self._launcher = launcher.status
        self._registry = registry
        self._trial = trial
        self._now = now
        self._key = registry.static_models.key_of_launcher(launcher.status, registry.catalog)
        self._stopped_version = (
            trial.displaced_version if trial and trial.phase in ("stopping", "alone") else None
        )
        self._workers_here = [
            peer for peer in registry.peers.with_role("worker") if peer.status.host == launcher.status.host
        ]

    def plan(self) -> LaunchPlan:
        registry, trial, own_version = self._registry, self._trial, self._own_version()
        launches = []
        if self._key not in registry.catalog.entries and own_version != self._stopped_version:
            launches.append((Launch(DEFAULT_LAUNCH, version=own_version), self._key))
        retired = registry.retired_versions()
        for fingerprint, version in registry.catalog.versions.items():
            is_wanted = fingerprint not in retired or self._is_still_wanted(fingerprint, version)
            if not is_wanted or fingerprint == self._stopped_version:
                continue
            if not (version.was_static and fingerprint == own_version):
                launches.append((Launch(version.launch_id, version.model, fingerprint), version.key))
            elif all(launch.id != DEFAULT_LAUNCH for launch, _ in launches):
                launches.append((Launch(DEFAULT_LAUNCH, version=fingerprint), self._key))
        if trial and trial.launch_id:
            launches.append((Launch(trial.launch_id, trial.model, is_trial=True), trial.change.key))
        pinned = {*registry.catalog.versions, *(model.version for model in registry.table.models.values())}
        return LaunchPlan(
            tuple(self._with_neighbours(*each) for each in launches), tuple(sorted(pinned - {""}))
        )

    def _own_version(self) -> str:
        """What its own `--model` was when it first loaded, where models are changed through the API.

        Elsewhere a worker that restarts takes the files as they are, which is then how a model is changed.
        """
        registry = self._registry
        if not (registry.settings.admin_key or registry.catalog.entries or self._trial):
            return ""
        for launch in self._launcher.launches:
            if launch.id == DEFAULT_LAUNCH and launch.version:
                return launch.version
        if self._stopped_version and self._trial and self._trial.change.key == self._key:
            return self._stopped_version
        own_workers = (peer for peer in self._workers_here if peer.launch_id == DEFAULT_LAUNCH)
        return next(
            (peer.status.fingerprint for peer in own_workers if peer.status.model == self._launcher.model), ""
        )

    def _is_still_wanted(self, fingerprint: str, version: Version) -> bool:
        workers = self._registry.workers_of(fingerprint)
        if any(not worker.launch_id for worker in workers):
            # It has workers that were started by hand.
            is_running_here = any(launch.version == fingerprint for launch in self._launcher.launches)
            if not is_running_here:
                return False
        return self._registry.demand.is_active(fingerprint, self._now) or (
            bool(workers) and not version.is_stored
        )

    def _with_neighbours(self, launch: Launch, key: str) -> Launch:
        """To a worker, mapped weights and the unused part of a cache look like free memory."""
        models = self._registry.table.models
        of_other_models = {model.version for other_key, model in models.items() if other_key != key}
        weight_bytes: dict[str, int] = {}
        cache_bytes = 0
        for peer in self._workers_here:
            worker, version = peer.status.worker, peer.status.fingerprint
            if worker is None or peer.launch_id == launch.id or version == launch.version:
                continue
            if worker.is_stored:
                weight_bytes[version] = sum(rank.weight_bytes for rank in worker.ranks)
            if version in of_other_models:
                cache_bytes += sum(rank.kv_bytes for rank in worker.ranks)
        return replace(launch, other_weight_bytes=sum(weight_bytes.values()), other_cache_bytes=cache_bytes)
