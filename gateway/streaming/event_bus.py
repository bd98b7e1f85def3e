"""One Redis pub/sub connection and one renewal loop, for all of a gateway's subscriptions.

The gateway has a channel of its own, which carries only the events of requests that it follows.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from gateway.broker_client import BrokerClient
from gateway.streaming.subscription import Subscription
from tokenline.errors import TokenlineError, Unavailable
from tokenline.protocol.events import error_event
from tokenline.runtime.settings import Settings
from tokenline.store.connection import AsyncStore
from tokenline.store.failures import summary_of
from tokenline.store.operations import End, Probe, Renew, Renewal, Unfollow

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_RECONNECT_SECONDS = 0.1
# In one call to Redis, or one turn of the event loop.
SUBSCRIPTIONS_PER_PAGE = 256


class EventBus:
    def __init__(self, store: AsyncStore, broker: BrokerClient, settings: Settings) -> None:
        self.follower = secrets.token_hex(6)
        self._store = store
        self._broker = broker
        self._settings = settings
        # By request id, in bytes as it is published. The inner dicts are ordered sets.
        self._subscriptions: dict[bytes, dict[Subscription, None]] = {}
        # Requests that go on without their last reader here.
        self._to_unfollow: set[str] = set()
        self._shutdown_error: Unavailable | None = None

    def subscribe(self, request_id: str, after: int = 0) -> Subscription:
        """Until the subscription is closed, the request counts as having a reader."""
        if self._shutdown_error:
            raise self._shutdown_error
        subscription = Subscription(self._store, request_id, after, on_close=self._unsubscribe)
        self._subscriptions.setdefault(request_id.encode(), {})[subscription] = None
        self._to_unfollow.discard(request_id)
        self._broker.num_subscriptions += 1
        return subscription

    def close(self) -> None:
        self._shutdown_error = Unavailable("This gateway is stopping. Resume with Last-Event-ID.")
        for subscription in self._all_subscriptions():
            subscription.fail(self._shutdown_error)

    async def renew(
        self, request_ids: list[str], tenant: str | None = None, follow: bool = False
    ) -> list[Renewal | None]:
        renew = Renew(
            request_ids,
            max_queue=self._settings.max_queue,
            max_tenant_requests=self._settings.max_key_requests,
            tenant=tenant,
            follower=self.follower if follow else None,
        )
        renewals = await self._store.run(renew)
        for request_id, renewal in zip(request_ids, renewals, strict=True):
            if renewal and renewal.resumed:
                self._broker.notify_queued(request_id)
        return renewals

    async def listen(self) -> None:
        while True:
            with suppress(TokenlineError):
                async for batch in self._store.published_events(self.follower):
                    if not batch:
                        await self._catch_up_all()
                    for request_id, first, events in batch:
                        for subscription in self._subscriptions.get(request_id, ()):
                            subscription.push(first, events)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def renew_subscriptions(self) -> None:
        """Keeps requests that have a reader from pausing, and fails those that an outage has stranded."""
        interval = min(1.0, self._settings.pause_after / 4)
        redis_answered_at = time.monotonic()
        broker_heard_at = self._broker.heard_at
        was_silent = False
        while True:
            active = [each for each in self._all_subscriptions() if each.is_stored and not each.ended]
            try:
                # At `maxmemory` this passes. The broker reports that, and the gateway stays ready, since
                # deleting results through it is how room can return.
                await self._store.run(Probe())
                self._set_store_error("")
                # Twice in a row: a gateway that was itself paused has read its socket by the second time.
                broker_is_silent = self._broker.heard_at == broker_heard_at
                broker_heard_at = self._broker.heard_at
                for page in _pages(active):
                    await self._renew_and_reconcile(page)
                    if broker_is_silent and was_silent:
                        await self._end_if_no_broker(page)
                was_silent = broker_is_silent
                await self._unfollow()
                redis_answered_at = time.monotonic()
            except TokenlineError as error:
                self._set_store_error(error.message)
                self._fail_stranded(active, error, redis_answered_at)
            await asyncio.sleep(interval / 4 if self._broker.store_error else interval)

    async def request_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(self._settings.keep_alive)
            for page in _pages(self._all_subscriptions()):
                for subscription in page:
                    subscription.request_keep_alive()
                await asyncio.sleep(0)

    def _set_store_error(self, message: str) -> None:
        summary = summary_of(message)
        if summary and summary != self._broker.store_error:
            logger.warning("%s", message)
        self._broker.store_error = summary

    def _unsubscribe(self, subscription: Subscription) -> None:
        key = subscription.request_id.encode()
        del self._subscriptions[key][subscription]
        self._broker.num_subscriptions -= 1
        if self._subscriptions[key]:
            return
        del self._subscriptions[key]
        if subscription.is_stored and not subscription.ended:
            self._to_unfollow.add(subscription.request_id)

    async def _unfollow(self) -> None:
        for page in _pages(list(self._to_unfollow)):
            request_ids = list(self._to_unfollow.intersection(page))
            self._to_unfollow.difference_update(page)
            await self._store.run(Unfollow(request_ids, self.follower))

    async def _catch_up_all(self) -> None:
        """The connection is new, so events may have been published unheard."""
        for page in _pages(self._all_subscriptions()):
            for subscription in page:
                subscription.catch_up()
            await asyncio.sleep(0)

    async def _renew_and_reconcile(self, subscriptions: list[Subscription]) -> None:
        # Some have closed since the sweep began, and must not be followed again.
        still_open = [each for each in subscriptions if each.request_id.encode() in self._subscriptions]
        renewals = await self.renew([each.request_id for each in still_open], follow=True)
        for subscription, renewal in zip(still_open, renewals, strict=True):
            subscription.reconcile(renewal)

    async def _end_if_no_broker(self, subscriptions: list[Subscription]) -> None:
        """With no broker, nobody else would ever end these requests."""
        for subscription in subscriptions:
            if self._has_timed_out(subscription, self._broker.heard_at):
                error = Unavailable(f"No broker has been up for {self._settings.unavailable_timeout:g} s.")
                await self._store.run(End(subscription.request_id, error_event(error.to_record())))

    def _fail_stranded(self, subscriptions: list[Subscription], cause: TokenlineError, since: float) -> None:
        message = f"Redis has been unavailable for {self._settings.unavailable_timeout:g} s. {cause.message}"
        for subscription in subscriptions:
            if self._has_timed_out(subscription, since):
                subscription.fail(Unavailable(message))

    def _has_timed_out(self, subscription: Subscription, outage_began_at: float) -> bool:
        waited = time.monotonic() - max(outage_began_at, subscription.created_at)
        return waited > self._settings.unavailable_timeout

    def _all_subscriptions(self) -> list[Subscription]:
        return [each for of_one_request in self._subscriptions.values() for each in of_one_request]


def _pages(items: list[Item]) -> Iterator[list[Item]]:
    for start in range(0, len(items), SUBSCRIPTIONS_PER_PAGE):
        yield items[start : start + SUBSCRIPTIONS_PER_PAGE]
