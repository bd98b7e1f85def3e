"""One Redis pub/sub connection and one renewal loop, for all of a gateway's subscriptions."""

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

_RECONNECT_SECONDS = 0.1


class EventBus:
    def __init__(self, store: AsyncStore, broker: BrokerClient, settings: Settings) -> None:
        self._store = store
        self._broker = broker
        self._settings = settings
        # By request id, in bytes as it is published.
        self._subscriptions: dict[bytes, list[Subscription]] = {}
        self._shutdown_error: Unavailable | None = None

    def subscribe(self, request_id: str, after: int = 0) -> Subscription:
        """Until the subscription is closed, the request counts as having a reader."""
        if self._shutdown_error:
            raise self._shutdown_error
        subscription = Subscription(self._store, request_id, after, on_close=self._unsubscribe)
        self._subscriptions.setdefault(request_id.encode(), []).append(subscription)
        self._broker.num_subscriptions += 1
        return subscription

    def close(self) -> None:
        self._shutdown_error = Unavailable("This gateway is stopping. Resume with Last-Event-ID.")
        for subscription in self._all_subscriptions():
            subscription.fail(self._shutdown_error)

    async def renew(self, request_ids: list[str], tenant: str | None = None) -> list[Renewal | None]:
        renewals = await self._store.run(Renew(request_ids, tenant))
        for request_id, renewal in zip(request_ids, renewals, strict=True):
            if renewal and renewal.resumed:
                self._broker.notify_queued(request_id)
        return renewals

    async def listen(self) -> None:
        while True:
            with suppress(Unavailable):
                async for batch in self._store.published_events():
                    if not batch:
                        # The connection is new, so events may have been published unheard.
                        for subscription in self._all_subscriptions():
                            subscription.catch_up()
                    for request_id, first, events in batch:
                        for subscription in self._subscriptions.get(request_id, ()):
                            subscription.push(first, events)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def renew_subscriptions(self) -> None:
        """Keeps requests that have a reader from pausing, and fails those that an outage has stranded."""
        timeout = self._settings.unavailable_timeout
        redis_answered_at = time.monotonic()
        while True:
            await asyncio.sleep(min(1.0, self._settings.pause_after / 4))
            active = [each for each in self._all_subscriptions() if each.is_stored and not each.ended]
            try:
                if active:
                    await self._renew_and_reconcile(active)
                    await self._end_if_no_broker(active)
                redis_answered_at = time.monotonic()
            except Unavailable:
                for subscription in active:
                    if self._has_timed_out(subscription, redis_answered_at):
                        subscription.fail(Unavailable(f"Redis has been unavailable for {timeout:g} s."))

    async def request_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(self._settings.keep_alive)
            for subscription in self._all_subscriptions():
                subscription.request_keep_alive()

    def _unsubscribe(self, subscription: Subscription) -> None:
        key = subscription.request_id.encode()
        self._subscriptions[key].remove(subscription)
        self._broker.num_subscriptions -= 1
        if not self._subscriptions[key]:
            del self._subscriptions[key]

    async def _renew_and_reconcile(self, subscriptions: list[Subscription]) -> None:
        renewals = await self.renew([subscription.request_id for subscription in subscriptions])
        for subscription, renewal in zip(subscriptions, renewals, strict=True):
            subscription.reconcile(renewal)

    async def _end_if_no_broker(self, subscriptions: list[Subscription]) -> None:
        """With no broker, nobody else would ever end these requests."""
        for subscription in subscriptions:
            if self._has_timed_out(subscription, self._broker.heard_at):
                error = Unavailable(f"No broker has been up for {self._settings.unavailable_timeout:g} s.")
                await self._store.run(End(subscription.request_id, error_event(error.to_record())))

    def _has_timed_out(self, subscription: Subscription, outage_began_at: float) -> bool:
        waited = time.monotonic() - max(outage_began_at, subscription.created_at)
        return waited > self._settings.unavailable_timeout

    def _all_subscriptions(self) -> list[Subscription]:
        return [each for of_one_request in self._subscriptions.values() for each in of_one_request]
