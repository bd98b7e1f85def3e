"""A dispatcher on real Redis, with the test playing every other stage."""

from itertools import count

from broker.dispatcher import Dispatcher
from tests.support.simulation import status_of
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Job, SamplingParams
from tokenline.runtime.settings import Settings
from tokenline.store import operations as op


class Cluster:
    def __init__(self, store, name=""):
        ids = (f"{name}{number}" for number in count())
        self.store = store
        self.now = 1000.0
        self.dispatcher = Dispatcher(Settings(unavailable_timeout=30), status_of("broker"), lambda: next(ids))
        self.statuses = {role: status_of(role) for role in ("tokenizer", "worker", "detokenizer")}
        self.assignments = []
        self.operations = []
        # By request id: the sequences that the worker reports as left.
        self.progress = {}

    def submit(self, request_id, **sampling):
        job = Job(((1,),), (9,), SamplingParams(**sampling))
        self.store.create(request_id, "background", max_queue=99)
        self.store.run(op.Begin(request_id, "tokenizing", "broker"))
        num_seqs = len(job.fresh_seq_groups())
        self.store.run(
            op.Accept(request_id, "tokenizing", codec.to_json(job), "tokenizer-weights", "{}", 1, num_seqs)
        )

    def run(self, heartbeats=3):
        dispatcher = self.dispatcher
        for _ in range(heartbeats):
            self.now += wire.HEARTBEAT_SECONDS
            attempts = {each.id: each.attempt for each in dispatcher.requests.values() if each.assigned_to}
            progress = {attempts[name]: left for name, left in self.progress.items() if name in attempts}
            for role, status in self.statuses.items():
                heartbeat = wire.Heartbeat(status, (), 0, progress if role == "worker" else {})
                dispatcher.receive(role, heartbeat, self.now)
            dispatcher.advance(self.now)
            while dispatcher.operations:
                self.operations.append(operation := dispatcher.operations.pop(0))
                dispatcher.on_store_result(operation, self.store.run(operation), self.now)
                dispatcher.advance(self.now)
            sent = [message for to, message in dispatcher.outbox if to.startswith("worker")]
            self.assignments += [message for message in sent if isinstance(message, wire.Assignment)]
            dispatcher.outbox.clear()

    def running(self):
        return {each.id for each in self.dispatcher.requests.values() if each.assigned_to}
