"""Loads new weights beside the old ones, or failing that in their place, and finds out whether they serve."""

import logging
from typing import Literal

from broker.models.adapter_check import AdapterCheck
from broker.models.catalog import Version
from broker.models.registry import ModelRegistry
from broker.models.text_models import TextNeed
from broker.peers import Peer
from tokenline.errors import Conflict, ModelLoadFailed, Unavailable
from tokenline.protocol.messages import AdapterChecked, Addressed
from tokenline.protocol.models import DEFAULT_MODEL, LaunchStatus, ModelChange, ModelSource, launched_version
from tokenline.runtime.model_options import SOURCE_OPTIONS

logger = logging.getLogger(__name__)

_MAX_CHECKS_AT_ONCE = 8
# A large model may have to be downloaded first.
_MAX_LOAD_SECONDS = 4 * 3600

# Draining waits for the old version's requests, and stopping for its workers.
Phase = Literal["beside", "draining", "stopping", "alone"]


class ModelTrial:
    def __init__(self, change: ModelChange, registry: ModelRegistry, now: float) -> None:
        self.change = change
        self.began_at = now
        self.phase: Phase = "beside"
        self._registry = registry
        self._settings = registry.settings
        self._phase_began_at = self._had_launcher_at = now
        old = registry.table.models.get(change.key)
        # The default model has the stages' own flags to fall back on.
        inherited = old.model.options if old and (old.is_put or change.key != DEFAULT_MODEL) else {}
        options = {name: text for name, text in inherited.items() if name not in SOURCE_OPTIONS}
        self.model = ModelSource(
            change.source, options | change.options, is_default=change.key == DEFAULT_MODEL
        )
        # The version that must make room, from the drain on.
        self.displaced_version = ""
        self._checks: dict[str, AdapterCheck] = {}
        self._checked: set[str] = set()
        # When its workers had all joined.
        self._loaded_at = 0.0

    @property
    def launch_id(self) -> str | None:
        """None while it waits for room."""
        return f"{self.change.id}-{self.phase}" if self.phase in ("beside", "alone") else None

    @property
    def workers(self) -> list[Peer]:
        return [peer for peer in self._registry.peers.with_role("worker") if peer.launch_id == self.launch_id]

    def text_need(self) -> TextNeed | None:
        workers = self.workers
        return TextNeed(self.model, workers[0].status.fingerprint, has_own_options=True) if workers else None

    def on_adapter_checked(self, worker: str, answer: AdapterChecked) -> None:
        if check := self._checks.get(answer.check_id):
            check.on_answer(worker, answer)

    def advance(self, outbox: list[Addressed], now: float) -> tuple[str, Version] | None:
        """The new version, once it can serve. Raises the reason why it never will."""
        self._check_time(now)
        if self.launch_id is None:
            self._make_room(now)
            return None
        launches = self._launch_statuses()
        if failed := next((launch for launch in launches if launch and launch.error), None):
            self._on_failure(failed, now)
            return None
        workers = self.workers
        num_wanted = sum(launch.num_workers for launch in launches if launch)
        if not (launches and all(launches) and workers and len(workers) >= num_wanted):
            return None
        if len({worker.status.fingerprint for worker in workers}) > 1:
            raise ModelLoadFailed(f"The workers found different files at {self.model.source}.", "source")
        self._loaded_at = self._loaded_at or now
        if not (self._text_stages_are_ready() and self._adapters_fit(workers, outbox, now)):
            if now - self._loaded_at > self._settings.unavailable_timeout:
                raise Unavailable(
                    f"The small files and adapters of {self.model.source} were not read in time."
                )
            return None
        is_stored = all(worker.status.worker and worker.status.worker.is_stored for worker in workers)
        return launched_version(workers[0].status.fingerprint, self.launch_id), Version(
            self.launch_id, self.model, self.change.key, is_stored
        )

    def _launch_statuses(self) -> list[LaunchStatus | None]:
        """One for each launcher."""
        return [
            next((launch for launch in launcher.status.launches if launch.id == self.launch_id), None)
            for launcher in self._registry.peers.with_role("launcher")
        ]

    def _check_time(self, now: float) -> None:
        settings, elapsed = self._settings, now - self._phase_began_at
        if self._registry.peers.with_role("launcher"):
            self._had_launcher_at = now
        elif now - self._had_launcher_at > settings.stall_timeout / 4:
            raise Conflict(
                "Nothing here can start workers for new weights. That takes `tokenline serve`, or "
                "`tokenline stage launcher` in place of `tokenline stage worker`."
            )
        # New requests are waiting meanwhile, and must not run out of time.
        if self.launch_id is None and elapsed > settings.unavailable_timeout / 2:
            raise Conflict(
                f"Both versions do not fit in memory, and the old one's requests did not end in "
                f"{settings.unavailable_timeout / 2:g} s (half of --unavailable-timeout)."
            )
        if elapsed > _MAX_LOAD_SECONDS:
            raise Unavailable(f"{self.model.source} was not loaded in {_MAX_LOAD_SECONDS // 3600} hours.")

    def _on_failure(self, launch: LaunchStatus, now: float) -> None:
        models = self._registry.table.models
        old = models.get(self.change.key)
        if self.phase == "beside" and launch.is_out_of_memory and old and old.version:
            is_shared = any(other.version == old.version for other in models.values() if other is not old)
            can_be_stopped = all(worker.launch_id for worker in self._registry.workers_of(old.version))
            if can_be_stopped and not is_shared:
                logger.warning(
                    "Both versions of %s do not fit in memory, so it is drained first.", old.names[0]
                )
                self.displaced_version = old.version
                self._enter("draining", now)
                return
        if "--trust-remote-code" in launch.error:
            raise ModelLoadFailed(
                f"{self.model.source} needs remote code, which this route never runs.", "source"
            )
        rollback = " The old version is starting again." if self.phase == "alone" else ""
        raise ModelLoadFailed(launch.error + rollback, "source")

    def _make_room(self, now: float) -> None:
        registry, version = self._registry, self.displaced_version
        if self.phase == "draining":
            if registry.demand.is_unused(version) and not registry.retired_versions():
                self._enter("stopping", now)
            return
        current = {model.version for model in registry.table.models.values()} - {version}
        launches = [
            launch for each in registry.peers.with_role("launcher") for launch in each.status.launches
        ]
        are_current = all(any(registry.is_launch_of(each, launch) for each in current) for launch in launches)
        if are_current and not registry.workers_of(version):
            self._enter("alone", now)

    def _enter(self, phase: Phase, now: float) -> None:
        self.phase, self._phase_began_at = phase, now
        self._registry.has_news = True

    def _text_stages_are_ready(self) -> bool:
        need = self.text_need()
        assert need
        by_role = [self._registry.peers.with_role(role) for role in ("tokenizer", "detokenizer")]
        for stages in by_role:
            for error in need.errors_on(stages):
                raise ModelLoadFailed(error, "source")
        return all(stages and len(need.loaded_on(stages)) == len(stages) for stages in by_role)

    def _adapters_fit(self, workers: list[Peer], outbox: list[Addressed], now: float) -> bool:
        """They stay with the name, so the new weights must be able to run them."""
        unchecked = [
            each
            for each in self._registry.table.adapters_of(self.change.key)
            if each.key not in self._checked
        ]
        for target in unchecked[:_MAX_CHECKS_AT_ONCE]:
            assert target.adapter
            check_id = f"{self.change.id} {target.key}"
            if check_id not in self._checks:
                self._checks[check_id] = AdapterCheck(
                    check_id, target.adapter, self._settings.unavailable_timeout, now
                )
            try:
                if self._checks[check_id].advance(workers, outbox, now):
                    self._checked.add(target.key)
            except ModelLoadFailed as error:
                raise Conflict(
                    f"The new weights cannot run the adapter {target.key}, so delete it first. {error}"
                ) from None
        return all(target.key in self._checked for target in unchecked)
