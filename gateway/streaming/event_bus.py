"""One Redis subscription and one renewal loop, for all of a gateway's open streams."""

import asyncio
import time
from contextlib import suppress

from gateway.broker_client import BrokerClient
from gateway.streaming.subscription import Subscription
from tokenline.errors import Unavailable
from tokenline.protocol.events import error_event
from tokenline.runtime.settings import Settings
from tokenline.store.connection import AsyncStore
from tokenline.store.operations import End, Renew, Renewal


class EventBus:
    def __init__(self, store: AsyncStore, cluster: BrokerClient, settings: Settings) -> None:
        self._store = store
        self._cluster = cluster
        self._settings = settings
        self._followers: dict[bytes, list[Subscription]] = {}
        self._closed: Unavailable | None = None

    def follow(self, request_id: str, after: int = 0) -> Subscription:
        """Until `unfollow`, the request counts as having a reader."""
        if self._closed:
            raise self._closed
        follower = Subscription(self._store, request_id, after)
        self._followers.setdefault(request_id.encode(), []).append(follower)
        self._cluster.readers += 1
        return follower

    def unfollow(self, follower: Subscription) -> None:
        key = follower.request_id.encode()
        self._followers[key].remove(follower)
        self._cluster.readers -= 1
        if not self._followers[key]:
            del self._followers[key]

    def close(self) -> None:
        self._closed = Unavailable("This gateway is stopping. Resume with Last-Event-ID.")
        for follower in self._all():
            follower.fail(self._closed)

    async def renew(self, request_ids: list[str], tenant: str | None = None) -> list[Renewal | None]:
        records = await self._store.run(Renew(request_ids, tenant))
        for request_id, record in zip(request_ids, records, strict=True):
            if record and record.resumed:
                self._cluster.announce(request_id)
        return records

    async def listen(self) -> None:
        while True:
            with suppress(Unavailable):
                async for batch in self._store.published_events():
                    if not batch:
                        for follower in self._all():
                            follower.catch_up()
                    for request_id, first, events in batch:
                        for follower in self._followers.get(request_id, ()):
                            follower.offer(first, events)
            await asyncio.sleep(0.1)

    async def keep_leases(self) -> None:
        patience, answered_at = self._settings.unavailable_timeout, time.monotonic()
        while True:
            await asyncio.sleep(min(1.0, self._settings.pause_after / 4))
            followers = [follower for follower in self._all() if follower.recorded and not follower.ended]
            try:
                if followers:
                    await self._check(followers)
                answered_at = time.monotonic()
            except Unavailable:
                for follower in followers:
                    if time.monotonic() - max(answered_at, follower.since) > patience:
                        follower.fail(Unavailable(f"Redis has been unavailable for {patience:g} s."))

    async def keep_streams_alive(self) -> None:
        while True:
            await asyncio.sleep(self._settings.keep_alive)
            for follower in self._all():
                follower.nudge()

    async def _check(self, followers: list[Subscription]) -> None:
        records = await self.renew([follower.request_id for follower in followers])
        for follower, record in zip(followers, records, strict=True):
            follower.compare(record)
        # With no broker, nobody else would ever end these.
        patience = self._settings.unavailable_timeout
        for follower in followers:
            if time.monotonic() - max(self._cluster.heard_at, follower.since) > patience:
                error = Unavailable(f"No broker has been up for {patience:g} s.")
                await self._store.run(End(follower.request_id, error_event(error.to_record())))

    def _all(self) -> list[Subscription]:
        return [follower for followers in self._followers.values() for follower in followers]
