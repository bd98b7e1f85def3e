"""Finds the request that crashes a stage, by running each suspect alone."""

from collections.abc import Callable
from functools import cache

from broker.peers import Peers
from broker.request_queue import RequestQueue
from broker.request_state import RequestState, Route
from tokenline.store.operations import NoteProgress, Summary

# A request that was on this many crashed processes without progress runs in isolation next.
ISOLATE_AFTER_CRASHES = 2
# Work that logs nothing, as a long prefill or `best_of` does, is progress once it has lasted this many
# heartbeats. But a crash loses it, and it may lead up to that same crash, so it counts only a few times.
PROGRESS_HEARTBEATS = 4
MAX_REPRIEVES = 4


class Isolation:
    """One suspect at a time."""

    def __init__(self, peers: Peers) -> None:
        self.queue = RequestQueue()
        # It has left the queue, and is waiting for Redis to begin its attempt.
        self.starting: RequestState | None = None
        self._peers = peers

    @property
    def is_in_use(self) -> bool:
        if self.starting:
            return True
        return any(peer.isolated_request for peer in self._peers.by_identity.values())

    def start_next(self, can_start: Callable[[Route], bool]) -> RequestState | None:
        first = self.queue.peek()
        if first is None or self.is_in_use:
            return None
        # One whose model is down does not hold up the others.
        suspects = [first] if can_start(first.route) else self.queue.requests()
        can_start = cache(can_start)
        suspect = next((each for each in suspects if can_start(each.route)), None)
        if suspect is None:
            return None
        self.queue.discard(suspect)
        self.starting = suspect
        return suspect

    def discard(self, req_state: RequestState) -> None:
        self.queue.discard(req_state)
        if self.starting is req_state:
            self.starting = None

    def on_progress_report(self, req_state: RequestState, attempt: str) -> NoteProgress | None:
        req_state.progress_reports += 1
        if req_state.summary.crashes and req_state.progress_reports == PROGRESS_HEARTBEATS:
            return NoteProgress(req_state.id, attempt, MAX_REPRIEVES)
        return None

    def end_if_cleared(self, req_state: RequestState, summary: Summary) -> None:
        """`summary` is fresh from Redis, where progress clears a request's count of crashes."""
        if not req_state.assigned_to or summary.crashes >= req_state.summary.crashes:
            return
        req_state.summary = summary
        for identity in req_state.assigned_to.values():
            peer = self._peers.by_identity[identity]
            if peer.isolated_request is req_state:
                peer.isolated_request = None
