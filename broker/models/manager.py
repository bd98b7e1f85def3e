"""All that the dispatcher asks about models, and the work that goes on beside its requests."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from broker.models import plans
from broker.models.cards import model_cards
from broker.models.changes import ModelChanges
from broker.models.registry import ModelRegistry
from broker.models.router import Router
from broker.peers import Peer, Peers
from tokenline.protocol import messages as wire
from tokenline.protocol.models import ModelCard
from tokenline.runtime.settings import Settings
from tokenline.store.model_operations import ReadCatalog, SaveCatalog, ScanPaused
from tokenline.store.operations import Operation

_KEEP_ADAPTERS_SECONDS = 30

ModelOperation = ReadCatalog | SaveCatalog | ScanPaused


class ModelManager:
    def __init__(self, peers: Peers, settings: Settings, broker: str) -> None:
        self.registry = ModelRegistry(peers, settings, broker)
        self.changes = ModelChanges(self.registry)
        self.router = Router(self.registry, self.changes)
        self._adapters_kept_at = 0.0

    def note_needed(self, stored_fingerprints: Iterable[str], now: float) -> None:
        """Of requests that are queued or running."""
        registry = self.registry
        versions = {registry.version_for(each) for each in stored_fingerprints if each}
        if any(
            version in registry.catalog.versions and not registry.demand.is_active(version, now)
            for version in versions
        ):
            registry.has_news = True
        registry.demand.note_active(versions, now)

    def after_sweep(self, now: float) -> ScanPaused | None:
        registry, trial = self.registry, self.changes.trial
        registry.expire(now)
        to_finish = plans.versions_to_finish(registry, trial)
        watched = {*registry.retired_versions(), *to_finish}
        return registry.demand.after_sweep(watched, to_finish, now)

    def on_store_result(self, operation: ModelOperation, result: Any, now: float) -> Operation[Any] | None:
        """`result` is None after an error. Gives the operation that follows, if any."""
        registry = self.registry
        if isinstance(operation, ScanPaused):
            return registry.demand.on_page(
                result, map(registry.version_for, result.versions if result else ())
            )
        if isinstance(operation, SaveCatalog):
            registry.keeper.on_saved(operation, bool(result), now)
        elif registry.keeper.on_read(result):
            registry.refresh(now)
        return None

    def advance(self, outbox: list[wire.Addressed], now: float) -> Operation[Any] | None:
        registry = self.registry
        if registry.keeper.pending:
            self.changes.advance(outbox, now)
        if now - self._adapters_kept_at > _KEEP_ADAPTERS_SECONDS and registry.keeper.is_loaded:
            self._adapters_kept_at = now
            adapter_ids = tuple({each.adapter.id for each in registry.table.targets.values() if each.adapter})
            workers = registry.peers.with_role("worker") if adapter_ids else []
            outbox += [(worker.identity, wire.KeepAdapters(adapter_ids)) for worker in workers]
        return registry.keeper.next_operation(now)

    def cards(self, num_queued: Counter[str]) -> tuple[ModelCard, ...] | None:
        return model_cards(self.registry, self.router, num_queued) if self.registry.keeper.is_loaded else None

    def welcome_for(self, peer: Peer, epoch: int, now: float) -> wire.Welcome:
        """For any stage but a gateway."""
        registry, trial, role = self.registry, self.changes.trial, peer.status.role
        if registry.keeper.is_loaded and role in ("tokenizer", "detokenizer"):
            return wire.Welcome(epoch, text_models=plans.text_models_for(peer, registry, trial))
        # A new broker would otherwise stop the workers that requests it has yet to see are running on.
        if registry.keeper.is_loaded and role == "launcher" and registry.demand.has_swept:
            return wire.Welcome(epoch, plan=plans.LaunchPlanner(peer, registry, trial, now).plan())
        return wire.Welcome(epoch)
