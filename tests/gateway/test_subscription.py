import asyncio

from gateway.streaming.subscription import BUFFERED_EVENTS, Subscription
from tokenline.store import operations as op
from tokenline.store.connection import AsyncStore, Store

TOKEN, DONE = b'{"type":"token"}', b'{"type":"done"}'


def test_a_slow_reader_holds_little_and_misses_nothing(redis_url):
    run = Store(redis_url).run
    run(op.Create("r", b"", "background", 0, None, 10**6, 1, 1))
    run(op.Begin("r", "a", "broker"))
    run(op.Append([op.Entry("r", "a", 1, [TOKEN.decode()] * 3000, 3000, "completed")]))

    async def read():
        subscription = Subscription(AsyncStore(redis_url), "r", 0)
        for number in range(1, 3001):
            subscription.push(number, [TOKEN])
        batches = []
        while not subscription.ended:
            batches.append([number for number, _ in await subscription.next_events()])
        return batches

    batches = asyncio.run(read())
    assert max(map(len, batches)) == BUFFERED_EVENTS
    assert [number for batch in batches for number in batch] == list(range(1, 3002))


def test_a_log_that_went_back_repeats_nothing_and_still_ends():
    subscription = Subscription(None, "r", 0)
    subscription.push(1, [TOKEN] * 5)
    subscription.push(3, [TOKEN] * 4)
    subscription.push(4, [DONE])
    assert asyncio.run(subscription.next_events()) == [
        *((number, TOKEN) for number in range(1, 7)),
        (4, DONE),
    ]
