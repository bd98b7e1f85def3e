"""Tells which versions requests still need: now, or only if a paused one returns."""

from collections import Counter
from collections.abc import Iterable

from tokenline.store.model_operations import PausedPage, ScanPaused

# It covers the moments in which a request is between the queues that the broker sees.
_LINGER_SECONDS = 2.0
# A request that pauses or returns during one scan may be missed by it, and by the sweep before it.
_SCANS_TO_BE_SURE = 2


class VersionDemand:
    """While a version is watched, each sweep of the active requests is followed by a scan of the paused."""

    def __init__(self) -> None:
        self.has_swept = False
        self.is_scanning = False
        self._active_at: dict[str, float] = {}
        self._seen: set[str] = set()
        self._empty_scans: Counter[str] = Counter()
        self._watched: set[str] = set()
        self._to_finish: list[str] = []

    def note_active(self, versions: Iterable[str], now: float) -> None:
        for version in versions:
            self._active_at[version] = now
            self._seen.add(version)
            self._empty_scans.pop(version, None)

    def is_active(self, version: str, now: float) -> bool:
        return version in self._active_at and now - self._active_at[version] < _LINGER_SECONDS

    def is_unused(self, version: str) -> bool:
        """No request needs it, paused or not. Only a watched version can be."""
        return self._empty_scans[version] >= _SCANS_TO_BE_SURE

    def after_sweep(self, watched: set[str], to_finish: list[str], now: float) -> ScanPaused | None:
        """Paused requests on the versions `to_finish` are run to their end."""
        self.has_swept = True
        self._active_at = {name: at for name, at in self._active_at.items() if now - at < _LINGER_SECONDS}
        if self.is_scanning:
            return None
        self._empty_scans = Counter(
            {name: count for name, count in self._empty_scans.items() if name in watched}
        )
        self._watched, self._to_finish, self.is_scanning = watched, to_finish, bool(watched)
        if not watched:
            self._seen.clear()
        return ScanPaused(None, to_finish) if watched else None

    def on_page(self, page: PausedPage | None, versions: Iterable[str]) -> ScanPaused | None:
        """`versions` are the page's, under the names that they have now. No page is a failed one."""
        self._seen.update(versions)
        if page and page.cursor:
            return ScanPaused(page.cursor, self._to_finish)
        self.is_scanning = False
        for version in self._watched if page else ():
            self._empty_scans[version] = 0 if version in self._seen else self._empty_scans[version] + 1
        if page:
            self._seen.clear()
        return None
