"""Makes the changes that wait in Redis. Each is made whole, or leaves the catalog as it was."""

import logging
from dataclasses import replace

from broker.models.adapter_check import AdapterCheck
from broker.models.catalog import Entry, Version
from broker.models.model_trial import ModelTrial
from broker.models.registry import ModelRegistry
from tokenline.errors import Conflict, InvalidRequest, TokenlineError
from tokenline.protocol.messages import AdapterChecked, Addressed
from tokenline.protocol.models import (
    DEFAULT_MODEL,
    MAX_NAMES,
    Adapter,
    ChangeResult,
    ModelChange,
    PendingChange,
    fingerprint_in,
)

logger = logging.getLogger(__name__)

_MAX_NAMES_IN_ERROR = 5
# In --stall-timeouts: for how long a later PUT to the same name waits for a load, before it cancels it.
_PATIENCE = 3


class ModelChanges:
    """Changes to one key are made in order. New weights are loaded one at a time, since they take memory."""

    def __init__(self, registry: ModelRegistry) -> None:
        self.trial: ModelTrial | None = None
        self._registry = registry
        self._checks: dict[str, AdapterCheck] = {}

    def on_adapter_checked(self, worker: str, answer: AdapterChecked) -> None:
        if check := self._checks.get(answer.check_id):
            check.on_answer(worker, answer)
        elif self.trial:
            self.trial.on_adapter_checked(worker, answer)

    def describe_pending(self) -> tuple[PendingChange, ...]:
        return tuple(
            PendingChange(self._name_of(each), each.source) for each in self._registry.keeper.pending.values()
        )

    def advance(self, outbox: list[Addressed], now: float) -> None:
        self._cancel_superseded_trial(now)
        busy_keys: set[str] = set()
        busy_bases: set[str] = set()
        for change in list(self._registry.keeper.pending.values()):
            is_adapter = change.action == "put_adapter"
            must_wait = change.key in busy_keys | busy_bases or (is_adapter and change.base in busy_keys)
            if must_wait or not self._advance_one(change, outbox, now):
                busy_keys.add(change.key)
                if is_adapter:
                    busy_bases.add(change.base)

    def _advance_one(self, change: ModelChange, outbox: list[Addressed], now: float) -> bool:
        """Returns whether it has ended."""
        registry = self._registry
        name = self._name_of(change)
        try:
            match change.action:
                case "put_model":
                    is_made = self._put_model(change, outbox, now)
                case "put_adapter":
                    is_made = self._put_adapter(change, outbox, now)
                case _:
                    is_made = self._delete(change, now)
        except TokenlineError as error:
            logger.warning("%s stays as it was: %s", name, error)
            result = ChangeResult(error=error.to_record())
        else:
            if not is_made:
                return False
            target = registry.table.targets.get(change.key)
            result = ChangeResult(target.public_version if target else "")
            logger.info(
                "%s is now %s", name, f"{change.source}, version {result.version}" if target else "deleted"
            )
        self._finish(change, result, now)
        return True

    def _name_of(self, change: ModelChange) -> str:
        target = self._registry.table.targets.get(change.key)
        return target.names[0] if target else change.key or self._registry.settings.model_name

    def _cancel_superseded_trial(self, now: float) -> None:
        """A load that hangs would otherwise hold up every other."""
        registry, trial = self._registry, self.trial
        if trial is None:
            return
        is_slow = now - trial.began_at > _PATIENCE * registry.settings.stall_timeout
        for later in list(registry.keeper.pending.values()):
            cancels = later.action == "delete" or (later.action == "put_model" and is_slow)
            if cancels and later.key == trial.change.key and later is not trial.change:
                error = Conflict("A later change to the same name came while this one was loading.")
                self._finish(trial.change, ChangeResult(error=error.to_record()), now)
                if later.action == "delete" and later.key not in registry.table.targets:
                    self._finish(later, ChangeResult(), now)
                return

    def _finish(self, change: ModelChange, result: ChangeResult, now: float) -> None:
        registry = self._registry
        self._checks.pop(change.id, None)
        if self.trial and self.trial.change is change:
            self.trial = None
        registry.keeper.finish(change, result, now)
        registry.has_news = True

    def _put_model(self, change: ModelChange, outbox: list[Addressed], now: float) -> bool:
        registry = self._registry
        if self.trial is None:
            self._check_name(change, is_adapter=False)
            self.trial, registry.has_news = ModelTrial(change, registry, now), True
        if self.trial.change is not change or not (loaded := self.trial.advance(outbox, now)):
            return False
        version, launched = loaded
        old, catalog = registry.table.models.get(change.key), registry.catalog
        if (
            old
            and fingerprint_in(old.version) == fingerprint_in(version)
            and registry.workers_of(old.version)
        ):
            # The same again: its workers stay, with their caches.
            if old.is_put and old.model.options == launched.model.options:
                version, launched = old.version, replace(catalog.versions[old.version], model=launched.model)
            elif old.model.source == change.source and not (old.is_put or change.options):
                return True
        self._retire_static_version(change.key, now)
        catalog.versions[version] = launched
        self._set_entry(change.key, Entry(launched.model, version), now)
        return True

    def _put_adapter(self, change: ModelChange, outbox: list[Addressed], now: float) -> bool:
        registry = self._registry
        self._check_name(change, is_adapter=True)
        base = registry.table.models.get(change.base)
        if base is None:
            raise registry.table.not_found(change.base)
        adapter = Adapter(change.source, revision=change.options.get("revision") or None)
        if change.id not in self._checks:
            self._checks[change.id] = AdapterCheck(
                change.id, adapter, registry.settings.unavailable_timeout, now
            )
        adapter_id = self._checks[change.id].advance(registry.workers_of(base.version), outbox, now)
        if adapter_id:
            self._set_entry(change.key, Entry(adapter=replace(adapter, id=adapter_id), base=change.base), now)
        return bool(adapter_id)

    def _delete(self, change: ModelChange, now: float) -> bool:
        registry, key = self._registry, change.key
        target = registry.table.targets.get(key)
        if target is None:
            raise registry.table.not_found(key)
        if change.action == "delete_adapter" and not target.adapter:
            raise InvalidRequest(f"{target.names[0]} is a model, and not an adapter.", "lora_name")
        if not target.adapter:
            if adapters := [each.key for each in registry.table.adapters_of(key)]:
                some = ", ".join(adapters[:_MAX_NAMES_IN_ERROR])
                raise Conflict(
                    f"{target.names[0]} has {len(adapters)} adapters, such as {some}. Delete them first."
                )
            if key != DEFAULT_MODEL and registry.static_models.may_yet_rejoin(key, now):
                # Forgotten now, it would come back with its worker.
                return False
            self._retire_static_version(key, now)
            static = registry.catalog.static.get(key)
            if static and key != DEFAULT_MODEL and not registry.workers_of(static.version):
                del registry.catalog.static[key]
            registry.keeper.note_edit(removed=key)
        self._set_entry(key, Entry(), now)
        return True

    def _check_name(self, change: ModelChange, is_adapter: bool) -> None:
        table = self._registry.table
        target = table.targets.get(change.key)
        owner = table.keys_by_name.get(change.key, change.key)
        if owner != change.key or (target and change.only_if_new):
            raise Conflict(f"The name {change.key} is in use.")
        if is_adapter and (change.key == DEFAULT_MODEL or change.key in table.models):
            raise Conflict("That name is a model's, so an adapter cannot have it.")
        if not is_adapter and target and target.adapter:
            raise Conflict(f"{change.key} is an adapter. Delete it first, or give the model another name.")
        if target is None and len(table.targets) >= MAX_NAMES:
            raise Conflict(f"There are already {MAX_NAMES} models and adapters, which is the limit.")

    def _retire_static_version(self, key: str, now: float) -> None:
        """Requests on it are to end on it, so launchers must be able to start it again."""
        registry = self._registry
        if (old := registry.table.models.get(key)) is None or not old.version:
            return
        registry.demand.note_active([old.version], now)
        if not old.is_put:
            static = registry.catalog.static[key]
            version = Version(
                f"old-{old.version}", old.model, key, static.is_stored, True, static.format_1_fingerprint
            )
            registry.catalog.versions.setdefault(old.version, version)

    def _set_entry(self, key: str, entry: Entry, now: float) -> None:
        registry = self._registry
        registry.catalog.entries[key] = entry
        if key == DEFAULT_MODEL:
            registry.catalog.default_source = registry.settings.model_source
        registry.edited(now)
