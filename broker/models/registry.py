"""The broker's view of the models: the catalog, the table made from it, and the workers of each version."""

from broker.compatibility import without_type
from broker.models.catalog import Catalog, StaticModel, Version
from broker.models.catalog_keeper import CatalogKeeper
from broker.models.demand import VersionDemand
from broker.models.static_models import StaticModels, is_static
from broker.models.table import ModelTable, Target
from broker.models.text_models import TextNeed
from broker.numerics import NumericsAffinity
from broker.peers import Peer, Peers
from broker.promises import Promises
from tokenline.protocol.models import DEFAULT_LAUNCH, DEFAULT_MODEL, LaunchStatus
from tokenline.runtime.settings import Settings


class VersionWorkers:
    """The workers that serve one version, and what depends on their numerics."""

    def __init__(self, settings: Settings) -> None:
        self.peers = Peers()
        self.affinity = NumericsAffinity(self.peers, settings)
        self.promises = Promises(self.peers)

    @property
    def all(self) -> list[Peer]:
        return list(self.peers.by_identity.values())


class ModelRegistry:
    def __init__(self, peers: Peers, settings: Settings, broker: str) -> None:
        self.peers = peers
        self.settings = settings
        self.keeper = CatalogKeeper(broker, settings.model_source)
        self.static_models = StaticModels(peers, settings)
        self.demand = VersionDemand()
        self.table = ModelTable(self.catalog, settings)
        self.by_version: dict[str, VersionWorkers] = {}
        # Gateways and other stages are told at once.
        self.has_news = False
        self._text_needs: dict[tuple[str, str], TextNeed | None] = {}
        self._versions_by_format_1: dict[str, str] = {}

    @property
    def catalog(self) -> Catalog:
        return self.keeper.catalog

    def workers_of(self, version: str) -> list[Peer]:
        return self.by_version[version].all if version in self.by_version else []

    def retired_versions(self) -> list[str]:
        current = {entry.version for entry in self.catalog.entries.values()}
        return [version for version in self.catalog.versions if version not in current]

    def is_launch_of(self, version: str, launch: LaunchStatus) -> bool:
        if launch.id == DEFAULT_LAUNCH:
            return launch.fingerprint == version
        return version in self.catalog.versions and launch.id == self.catalog.versions[version].launch_id

    def version_for(self, stored_fingerprint: str) -> str:
        """A request in stored format 1 has another kind of fingerprint."""
        return self._versions_by_format_1.get(without_type(stored_fingerprint), stored_fingerprint)

    def text_need(self, queue: str, version: str) -> TextNeed | None:
        if (queue, version) not in self._text_needs:
            self._text_needs[queue, version] = self._find_text_need(queue, version)
        return self._text_needs[queue, version]

    def edited(self, now: float, removed: str | None = None) -> None:
        """Call after changing the catalog."""
        self.keeper.note_edit(removed)
        self.refresh(now)

    def expire(self, now: float) -> None:
        """Call regularly. Forgets what nothing needs any more."""
        if not self.keeper.is_loaded:
            return
        catalog, keys_before = self.catalog, set(self.catalog.static)
        unused = [version for version in self.retired_versions() if self.demand.is_unused(version)]
        for version in unused:
            del catalog.versions[version]
        if self.static_models.update(catalog, now) or unused:
            for key in keys_before - catalog.static.keys():
                self.keeper.note_edit(removed=key)
            self.edited(now)

    def refresh(self, now: float) -> None:
        """Call when a stage has come or gone."""
        catalog = self.catalog
        if self.keeper.is_loaded and self.static_models.update(catalog, now):
            self.keeper.note_edit()
        self._drop_idle_deletions()
        self.table = ModelTable(catalog, self.settings)
        self._text_needs.clear()
        self._group_workers(now)
        described: list[tuple[str, Version | StaticModel]] = [
            *catalog.versions.items(),
            *((each.version, each) for each in catalog.static.values()),
        ]
        self._versions_by_format_1 = {
            without_type(each.format_1_fingerprint): version
            for version, each in described
            if each.format_1_fingerprint
        }
        self.has_news = True

    def _drop_idle_deletions(self) -> None:
        """A deletion is kept only while it hides something."""
        catalog = self.catalog
        hidden = {DEFAULT_MODEL, *catalog.static}.union(*(each.adapters for each in catalog.static.values()))
        for key in [key for key, entry in catalog.entries.items() if entry.is_deletion and key not in hidden]:
            del catalog.entries[key]
            self.keeper.note_edit()

    def _group_workers(self, now: float) -> None:
        """Those that are on trial serve nothing. Nor do those of a launch that has been dropped."""
        by_launch = {launched.launch_id: version for version, launched in self.catalog.versions.items()}
        serving: dict[str, dict[str, Peer]] = {}
        for peer in self.peers.with_role("worker"):
            peer.version = (
                peer.status.fingerprint if is_static(peer.status) else by_launch.get(peer.launch_id, "")
            )
            if peer.version:
                serving.setdefault(peer.version, {})[peer.identity] = peer
        known = {*self.catalog.versions, *(model.version for model in self.table.models.values())}
        for version in serving.keys() | self.by_version.keys():
            workers = self.by_version.setdefault(version, VersionWorkers(self.settings))
            workers.peers.by_identity = serving.get(version, {})
            workers.affinity.on_workers_changed(now)
            if version not in serving and version not in known and not workers.affinity:
                del self.by_version[version]

    def _find_text_need(self, queue: str, version: str) -> TextNeed | None:
        own: Target | None = self.table.models.get(queue)
        for model in filter(None, [own, *self.table.models.values()]):
            if model.version == version:
                return TextNeed(model.model, version, model.is_put)
        if retired := self.catalog.versions.get(version):
            return TextNeed(retired.model, version, not retired.was_static)
        return None
