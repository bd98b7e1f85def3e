"""Paces the broker's sweeps of Redis, each of which is one or more pages."""

from tokenline.errors import DeadlineExceeded, TokenlineError
from tokenline.protocol.events import error_event
from tokenline.runtime.settings import Settings
from tokenline.store.failures import AT_MAXMEMORY, summary_of
from tokenline.store.operations import Sweep, SweepPage

_DEADLINE_EVENT = error_event(DeadlineExceeded("The request's `timeout` passed.", "timeout").to_record())


class Sweeper:
    def __init__(self, settings: Settings) -> None:
        self.due_at = 0.0
        self.is_running = False
        # The broker's epoch when the latest sweep began, and the requests that it has listed.
        self.epoch = 0
        self.listed: set[str] = set()
        # Why Redis took no writes at the last page. Empty if it did.
        self.store_error = "Redis has not answered yet"
        self._settings = settings

    def begin(self, epoch: int, next_due_at: float) -> Sweep:
        self.due_at = next_due_at
        self.is_running = True
        self.epoch = epoch
        self.listed = set()
        return self._page_at(None)

    def on_page(self, page: SweepPage, now: float) -> Sweep | None:
        """Gives the operation for the next page, unless this was the last."""
        self.store_error = AT_MAXMEMORY if page.at_maxmemory else ""
        self.listed.update(summary.id for summary in page.summaries)
        if page.cursor:
            return self._page_at(page.cursor)
        self.is_running = False
        if page.more_timers_are_due:
            self.due_at = now
        return None

    def on_error(self, error: TokenlineError) -> None:
        self.store_error = summary_of(error.message)
        self.is_running = False

    def _page_at(self, cursor: str | None) -> Sweep:
        return Sweep(_DEADLINE_EVENT, cursor, self._settings.redis_memory, self._settings.evict_finished)
