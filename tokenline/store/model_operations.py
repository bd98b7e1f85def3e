"""The store's operations on the catalog of models, and on the changes to it that wait. See lua/models.lua."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenline.store.operations import Operation


@dataclass(frozen=True)
class AddChange(Operation[bool]):
    """`change` is a ModelChange. False if too many are waiting."""

    id: str
    change: bytes
    max_pending: int


class ChangeState(NamedTuple):
    """Neither, if Redis has lost it."""

    is_pending: bool
    # A ChangeResult. It is kept for some minutes.
    result: bytes | None


@dataclass(frozen=True)
class ReadChange(Operation[ChangeState]):
    id: str

    def parse(self, reply: Any) -> ChangeState:
        is_pending, result = reply
        return ChangeState(is_pending, result or None)


class StoredCatalog(NamedTuple):
    # 0 if there is none.
    revision: int
    # Only if its revision is above the known one.
    catalog: bytes | None
    # Oldest first.
    changes: list[bytes]


@dataclass(frozen=True)
class ReadCatalog(Operation[StoredCatalog]):
    known_revision: int

    def parse(self, reply: Any) -> StoredCatalog:
        revision, catalog, changes = reply
        return StoredCatalog(revision, catalog or None, changes)


@dataclass(frozen=True)
class SaveCatalog(Operation[bool]):
    """Also ends the changes that have `results`. False if another broker has the lease."""

    broker: str
    revision: int
    catalog: bytes
    results: dict[str, bytes] = field(default_factory=dict)
    # Keys of models that are gone, whose metrics go too.
    removed: list[str] = field(default_factory=list)


class PausedPage(NamedTuple):
    versions: set[str]
    # None on the last page.
    cursor: str | None


@dataclass(frozen=True)
class ScanPaused(Operation[PausedPage]):
    """Gives the versions that a page of the paused requests need.

    Those that need one of `versions_to_finish` are queued again, and then run with no reader.
    """

    cursor: str | None
    versions_to_finish: list[str]

    def parse(self, reply: Any) -> PausedPage:
        versions, cursor = reply
        return PausedPage({version.decode() for version in versions}, cursor.decode() if cursor else None)
