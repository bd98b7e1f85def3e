import asyncio
from contextlib import suppress
from types import SimpleNamespace

from gateway.streaming.event_bus import SUBSCRIPTIONS_PER_PAGE, EventBus
from tests.support.clocked_store import TOKEN
from tokenline.runtime.settings import Settings
from tokenline.store import operations as op
from tokenline.store.connection import AsyncStore


class RecordingStore(AsyncStore):
    def __init__(self, url):
        super().__init__(url)
        self.operations = []
        self.heard = []

    async def run(self, operation):
        result = await super().run(operation)
        self.operations.append(operation)
        return result

    async def published_events(self, follower):
        async for batch in super().published_events(follower):
            self.heard.append([request_id.decode() for request_id, _, _ in batch])
            yield batch

    def done(self, operation_type):
        return [operation for operation in self.operations if isinstance(operation, operation_type)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def with_a_gateway(url, scenario):
    async def main():
        recording = RecordingStore(url)
        broker = SimpleNamespace(num_subscriptions=0, store_error="", heard_at=float("inf"))
        bus = EventBus(recording, broker, Settings(pause_after=0.1))
        loops = asyncio.gather(bus.listen(), bus.renew_subscriptions())
        await until(lambda: recording.heard)
        await scenario(bus, recording)
        loops.cancel()
        with suppress(asyncio.CancelledError):
            await loops

    asyncio.run(main())


def follow(bus, request_id):
    subscription = bus.subscribe(request_id)
    subscription.is_stored = True
    return subscription


def test_a_gateway_hears_a_request_only_while_it_has_a_reader_for_it(store, redis_url):
    def append_to_all():
        store.run(op.Append([store.entry(request_id, [TOKEN]) for request_id in ("kept", "left", "other")]))

    async def scenario(bus, recording):
        follow(bus, "kept")
        left = follow(bus, "left")
        await until(lambda: recording.done(op.Renew))
        append_to_all()
        left.close()
        await until(lambda: recording.done(op.Unfollow))
        append_to_all()
        await until(lambda: len(recording.heard) == 3)
        assert recording.heard == [[], ["kept", "left"], ["kept"]]

    for request_id in ("kept", "left", "other"):
        store.start(request_id, max_queue=3)
    with_a_gateway(redis_url, scenario)


def test_subscriptions_are_renewed_in_pages(redis_url):
    async def scenario(bus, recording):
        for index in range(3000):
            follow(bus, str(index))
        await until(lambda: sum(len(renew.ids) for renew in recording.done(op.Renew)) >= 3000)
        assert max(len(renew.ids) for renew in recording.done(op.Renew)) == SUBSCRIPTIONS_PER_PAGE

    with_a_gateway(redis_url, scenario)
