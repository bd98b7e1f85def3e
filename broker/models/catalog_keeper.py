"""Keeps the broker's catalog and the one in Redis the same, and brings in the changes that wait there."""

import logging
from typing import Any

from broker.models.catalog import Catalog
from tokenline.protocol import codec
from tokenline.protocol.models import DEFAULT_MODEL, ChangeResult, ModelChange
from tokenline.store.model_operations import ReadCatalog, SaveCatalog, StoredCatalog
from tokenline.store.operations import Operation

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# In case Redis loses the write. An id that comes again after Redis has forgotten it is a new change.
_REMEMBER_SECONDS = 60


class CatalogKeeper:
    """A change takes effect at once. Until it is saved it still waits in Redis, for a next broker to make."""

    def __init__(self, broker: str, default_source: str) -> None:
        self.catalog = Catalog()
        self.is_loaded = False
        # By id, oldest first.
        self.pending: dict[str, ModelChange] = {}
        self._broker = broker
        self._default_source = default_source
        self._revision = 0
        self._has_unsaved_edits = False
        self._results: dict[str, bytes] = {}
        self._finished_at: dict[str, float] = {}
        self._unsaved_results: set[str] = set()
        self._removed: set[str] = set()
        self._in_flight: Operation[Any] | None = None
        self._read_at = self._save_at = 0.0

    def note_edit(self, removed: str | None = None) -> None:
        """`removed` is the key of a model that is gone."""
        self._has_unsaved_edits = bool(self._revision) or self.catalog.is_worth_storing()
        if removed is not None:
            self._removed.add(removed)

    def finish(self, change: ModelChange, result: ChangeResult, now: float) -> None:
        del self.pending[change.id]
        self._results[change.id], self._finished_at[change.id] = codec.to_json(result), now
        self._unsaved_results.add(change.id)

    def read_soon(self) -> None:
        self._read_at = 0.0

    def next_operation(self, now: float) -> Operation[Any] | None:
        if self._in_flight:
            return None
        if (self._has_unsaved_edits or self._unsaved_results) and now >= self._save_at:
            self._revision += 1
            self._has_unsaved_edits = False
            results = {
                name: result for name, result in self._results.items() if name in self._unsaved_results
            }
            self._in_flight = SaveCatalog(
                self._broker, self._revision, codec.to_json(self.catalog), results, sorted(self._removed)
            )
        elif now >= self._read_at:
            self._read_at = now + _POLL_SECONDS
            self._forget_old_results(now)
            self._in_flight = ReadCatalog(self._revision)
        return self._in_flight

    def on_saved(self, operation: SaveCatalog, succeeded: bool, now: float) -> None:
        self._in_flight = None
        if succeeded:
            self._unsaved_results -= operation.results.keys()
            self._removed.difference_update(operation.removed)
        else:
            self._has_unsaved_edits, self._save_at = True, now + _POLL_SECONDS

    def on_read(self, stored: StoredCatalog | None) -> bool:
        """Returns whether the catalog is another than before."""
        self._in_flight = None
        if stored is None:
            return False
        is_new = stored.catalog is not None or not self.is_loaded
        self.is_loaded = True
        if stored.catalog is not None:
            self._revision = stored.revision
            self._load(stored.catalog)
        elif stored.revision < self._revision:
            # Redis has lost its last writes.
            self._has_unsaved_edits = True
        for text in stored.changes:
            self._add_pending(text)
        return is_new

    def _load(self, text: bytes) -> None:
        try:
            self.catalog = catalog = codec.from_json(Catalog, text)
        except ValueError as error:
            logger.error("The catalog of models in Redis is damaged, and is passed over: %s", error)
            return
        if DEFAULT_MODEL in catalog.entries and catalog.default_source != self._default_source:
            logger.warning(
                "--model is now %s, which replaces what was put in its place.", self._default_source
            )
            del catalog.entries[DEFAULT_MODEL]
            catalog.static.pop(DEFAULT_MODEL, None)
            self.note_edit()
        elif entry := catalog.entries.get(DEFAULT_MODEL):
            fate = f"replaced by {entry.model.source}" if entry.model else "deleted"
            logger.info("%s has been %s, through /v1/models.", self._default_source, fate)

    def _add_pending(self, text: bytes) -> None:
        try:
            change = codec.from_json(ModelChange, text)
        except ValueError:
            return
        if change.id in self._results:
            self._unsaved_results.add(change.id)
        else:
            self.pending.setdefault(change.id, change)

    def _forget_old_results(self, now: float) -> None:
        for change_id in self._finished_at.keys() - self._unsaved_results:
            if now - self._finished_at[change_id] > _REMEMBER_SECONDS:
                del self._results[change_id], self._finished_at[change_id]
