"""What the cluster lacks in order to serve, and whether it has lacked that for too long."""

from broker.peers import Peers
from broker.request_state import Route
from broker.sweeper import Sweeper
from tokenline.errors import Unavailable


class Availability:
    def __init__(self, peers: Peers, sweeper: Sweeper, timeout: float) -> None:
        self._peers = peers
        self._sweeper = sweeper
        self._timeout = timeout
        self._could_serve_at: float | None = None
        self._down_since: dict[Route, float] = {}

    @property
    def store_error(self) -> str:
        return self._sweeper.store_error or self._peers.detokenizers_store_error()

    @property
    def missing(self) -> tuple[str, ...]:
        return self._peers.missing_roles() + (("redis",) if self.store_error else ())

    def overdue_error(self, now: float) -> Unavailable | None:
        """Call regularly. Once the timeout has passed, gives the error for requests that waited it out."""
        missing_roles = self._peers.missing_roles()
        # When the broker cannot write either, it can end nothing, and the gateways tell their readers.
        store_error = "" if self._sweeper.store_error else self._peers.detokenizers_store_error()
        if not (missing_roles or store_error) or self._could_serve_at is None:
            self._could_serve_at = now
        if now - self._could_serve_at <= self._timeout:
            return None
        if missing_roles:
            return Unavailable(f"No {' or '.join(missing_roles)} has been up for {self._timeout:g} s.")
        return Unavailable(f"No detokenizer could write to Redis for {self._timeout:g} s. {store_error}.")

    def overdue_routes(self, down: set[Route], now: float) -> set[Route]:
        """Call regularly, with the routes whose requests wait for stages that are not there."""
        self._down_since = {route: self._down_since.get(route, now) for route in down}
        return {route for route, since in self._down_since.items() if now - since > self._timeout}
