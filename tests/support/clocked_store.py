"""The real script on real Redis, with a clock that the test moves."""

import json

from tokenline.store import operations as op
from tokenline.store.connection import Store

FAILURE = '{"type":"error"}'
TOKEN = '{"type":"token"}'
RETENTION = 3_600_000


class ClockedStore:
    def __init__(self, url, client):
        self.now = 1_000_000
        self.run = Store(url, lambda: self.now).run
        self.redis = client
        # What the broker's sweeps say of the memory budget.
        self.memory_settings = {}

    def create(self, id="r", queue_class="interactive", request=b"{}", timeout=None, **more):
        limits = {"retention": RETENTION, "pause_after": 10_000, "max_queue": 2} | more
        return self.run(op.Create(id, request, queue_class, priority=0, timeout=timeout, **limits))

    def start(self, id="r", **options):
        """Leaves it running, on the attempt "first". Gives the refusal if there is one."""
        created = self.create(id, **options)
        if isinstance(created, str):
            return created
        self.run(op.Begin(id, "tokenizing", "broker"))
        self.run(op.Accept(id, "tokenizing", b"{}", "model", '{"type":"accepted"}', 3))
        self.run(op.Begin(id, "first", "broker"))

    def append(self, attempt, first, state=None):
        return self.run(op.Append([op.Entry("r", attempt, first, [TOKEN], 1, state)])) == [True]

    def entry(self, id, events, state=None, **more):
        """The next one of a request that `start` started."""
        first = int(self.redis.hget(f"tokenline:request:{id}", "events")) + 1
        return op.Entry(id, "first", first, events, len(events), state, tokens=bytes(8 * len(events)), **more)

    def log(self, id, events, state=None, **more):
        return self.run(op.Append([self.entry(id, events, state, **more)])) == [True]

    def sweep(self, cursor=None):
        return self.run(op.Sweep(FAILURE, cursor, **self.memory_settings))

    def state(self, id="r"):
        page = self.run(op.Read(id, 1, 0))
        return page and page.state

    def state_after(self, milliseconds):
        self.now += milliseconds
        self.sweep()
        return self.state()

    def types(self):
        return [json.loads(data)["type"] for data in self.run(op.Read("r", 1, 99)).events]

    def error(self, id):
        ((_, fields),) = self.redis.xrevrange(f"tokenline:events:{id}", count=1)
        return json.loads(fields["data"])["error"]

    def commands_run_by(self, operation):
        """Its result, and how many commands the script ran for it."""
        self.redis.config_resetstat()
        result = self.run(operation)
        return result, sum(stats["calls"] for stats in self.redis.info("commandstats").values())
