"""Decides what each launcher is to run, and what each text stage is to have loaded."""

from dataclasses import replace

from broker.models.catalog import Version
from broker.models.model_trial import ModelTrial
from broker.models.registry import ModelRegistry
from broker.peers import Peer
from tokenline.protocol.messages import StageStatus
from tokenline.protocol.models import (
    DEFAULT_LAUNCH,
    Launch,
    LaunchPlan,
    ModelSource,
    TextModel,
    fingerprint_in,
)
from tokenline.runtime.model_options import TEMPLATE_TEXT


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


def _for_workers(model: ModelSource) -> ModelSource:
    """A command line has no room for a template, which they do not use."""
    return replace(
        model, options={name: text for name, text in model.options.items() if name != TEMPLATE_TEXT}
    )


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
        registry, trial, own = self._registry, self._trial, self._own_fingerprint()
        own_launch, launches = (
            Launch(DEFAULT_LAUNCH, fingerprint=own, adapter_ids=self._own_adapter_ids()),
            [],
        )
        if self._key not in registry.catalog.entries and own != self._stopped_version:
            launches.append((own_launch, self._key))
        retired = registry.retired_versions()
        for version, launched in registry.catalog.versions.items():
            is_wanted = version not in retired or self._is_still_wanted(version, launched)
            if not is_wanted or version == self._stopped_version:
                continue
            if version != own:
                launches.append(
                    (
                        Launch(launched.launch_id, _for_workers(launched.model), fingerprint_in(version)),
                        launched.key,
                    )
                )
            elif all(launch.id != DEFAULT_LAUNCH for launch, _ in launches):
                launches.append((own_launch, self._key))
        if trial and trial.launch_id:
            launches.append(
                (Launch(trial.launch_id, _for_workers(trial.model), is_trial=True), trial.change.key)
            )
        versions = {*registry.catalog.versions, *(model.version for model in registry.table.models.values())}
        pinned = sorted(set(map(fingerprint_in, versions - {""})))
        return LaunchPlan(tuple(self._with_neighbours(*each) for each in launches), tuple(pinned))

    def _own_fingerprint(self) -> str:
        """What its own `--model` was when it first loaded, where models are changed through the API.

        Elsewhere a worker that restarts takes the files as they are, which is then how a model is changed.
        """
        registry = self._registry
        if not (registry.settings.admin_key or registry.catalog.entries or self._trial):
            return ""
        for launch in self._launcher.launches:
            if launch.id == DEFAULT_LAUNCH and launch.fingerprint:
                return launch.fingerprint
        if self._stopped_version and self._trial and self._trial.change.key == self._key:
            return self._stopped_version
        return next((worker.fingerprint for worker in self._own_workers()), "")

    def _own_adapter_ids(self) -> dict[str, str]:
        workers = filter(None, (status.worker for status in self._own_workers()))
        return {name: adapter.id for worker in workers for name, adapter in worker.adapters.items()}

    def _own_workers(self) -> list[StageStatus]:
        launched = [peer.status for peer in self._workers_here if peer.launch_id == DEFAULT_LAUNCH]
        return [status for status in launched if status.model == self._launcher.model]

    def _is_still_wanted(self, version: str, launched: Version) -> bool:
        registry = self._registry
        workers = registry.workers_of(version)
        is_running_here = any(registry.is_launch_of(version, launch) for launch in self._launcher.launches)
        has_workers_started_by_hand = any(not worker.launch_id for worker in workers)
        if has_workers_started_by_hand and not is_running_here:
            return False
        return registry.demand.is_active(version, self._now) or (is_running_here and not launched.is_stored)

    def _with_neighbours(self, launch: Launch, key: str) -> Launch:
        """To a worker, mapped weights and the unused part of a cache look like free memory."""
        models = self._registry.table.models
        of_other_models = {model.version for other_key, model in models.items() if other_key != key}
        weight_bytes: dict[str, int] = {}
        cache_bytes = 0
        for peer in self._workers_here:
            worker, fingerprint = peer.status.worker, peer.status.fingerprint
            if worker is None or peer.launch_id == launch.id:
                continue
            if worker.is_stored and fingerprint != launch.fingerprint:
                weight_bytes[fingerprint] = sum(rank.weight_bytes for rank in worker.ranks)
            if peer.version in of_other_models:
                cache_bytes += sum(rank.kv_bytes for rank in worker.ranks)
        return replace(launch, other_weight_bytes=sum(weight_bytes.values()), other_cache_bytes=cache_bytes)
