"""The broker's IO: one ROUTER socket, and threads that keep Redis from holding it up."""

import logging
import os
import queue
import secrets
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import zmq

from broker.dispatcher import Dispatcher
from tokenline.errors import Unavailable
from tokenline.protocol import codec
from tokenline.protocol.messages import Assignment, Message, Refusal
from tokenline.runtime.sockets import check_broker_address, listen_as_broker
from tokenline.runtime.stage import Stage
from tokenline.store.connection import Store
from tokenline.store.operations import Lease, Operation

logger = logging.getLogger(__name__)

# How long a dead broker keeps its successor waiting. A lease that lapses unclaimed is just
# taken again, so a slow moment costs nothing.
_LEASE_MILLISECONDS = 1200
_MOST_PER_TURN = 4096


class StoreThread:
    """Runs operations in order. `wake` becomes readable when there are results."""

    def __init__(self, store: Store) -> None:
        self.requests: queue.SimpleQueue[Operation[Any]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Operation[Any], Any]] = queue.SimpleQueue()
        self.wake, self._signal = os.pipe()
        self._store = store
        self._last_problem = ""
        threading.Thread(target=self._run, name="store", daemon=True).start()

    def take_results(self) -> list[tuple[Operation[Any], Any]]:
        return [self._results.get() for _ in os.read(self.wake, _MOST_PER_TURN)]

    def _run(self) -> None:
        try:
            while True:
                self._serve(self.requests.get())
        except Exception:
            logger.exception("Crashed")
            os._exit(1)

    def _serve(self, operation: Operation[Any]) -> None:
        try:
            self._report(operation, self._store.run(operation))
        except Unavailable as error:
            if error.message != self._last_problem:
                self._last_problem = error.message
                logger.warning("%s", error)
            self._report(operation, error)
            if error.__cause__ and "Timeout" in type(error.__cause__).__name__:
                # Each of those behind it would wait out a timeout of its own.
                for _ in range(self.requests.qsize()):
                    self._report(self.requests.get(), error)

    def _report(self, operation: Operation[Any], result: Any) -> None:
        self._results.put((operation, result))
        os.write(self._signal, b".")


class BrokerService:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        check_broker_address(stage.settings)
        self._store = Store(stage.settings.required("redis_url"))
        self._dispatcher = Dispatcher(stage.settings, stage.status(), lambda: secrets.token_hex(8))

    def run(self) -> NoReturn:
        self._wait_for_lease()
        threading.Thread(target=self._keep_lease, name="lease", daemon=True).start()
        self._socket = listen_as_broker(self._stage.settings)
        dispatcher, store = self._dispatcher, StoreThread(self._store)
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(store.wake, zmq.POLLIN)
        due = 0.0
        while True:
            self._stage.report_progress()
            ready = dict(poller.poll(max(0, 1 + int(1000 * (due - time.monotonic())))))
            # Before the liveness check, or a pause of the broker's own would look like everyone's.
            self._read_socket()
            if store.wake in ready:
                for operation, result in store.take_results():
                    dispatcher.stored(operation, result, time.monotonic())
            due = dispatcher.advance(time.monotonic())
            while dispatcher.outbox:
                outbox, dispatcher.outbox = dispatcher.outbox, []
                for identity, message in outbox:
                    self._trace_queueing(identity, message)
                    if not self._send(identity.encode("latin-1"), codec.encode(message)):
                        # Its goodbye may still be on the socket.
                        self._read_socket()
                        dispatcher.lose(identity)
            for operation in dispatcher.operations:
                store.requests.put(operation)
            dispatcher.operations.clear()

    def _trace_queueing(self, identity: str, message: Message) -> None:
        if not isinstance(message, Assignment) or identity != message.worker:
            return
        if (parent := message.job.traceparent) and (
            ticket := self._dispatcher.tickets.get(message.request_id)
        ):
            self._stage.tracer.start("queue", parent, time.monotonic() - ticket.queued_at).end(ticket.id)

    def _read_socket(self) -> None:
        for _ in range(_MOST_PER_TURN):
            try:
                sender, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            try:
                if len(frames) != 2:
                    raise codec.BadMessage(f"it has {len(frames)} frames")
                destination, payload = frames
                if destination:
                    self._send(destination, payload)
                else:
                    self._dispatcher.receive(
                        sender.decode("latin-1"), codec.decode(payload), time.monotonic()
                    )
            except codec.BadMessage as error:
                logger.warning("Dropped a bad message: %s", error)
                if isinstance(error, codec.ProtocolMismatch):
                    self._send(sender, codec.encode(Refusal(str(error))))

    def _send(self, identity: bytes, payload: bytes) -> bool:
        try:
            self._socket.send_multipart((identity, payload), zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _lease(self, duration: int = _LEASE_MILLISECONDS) -> bool | None:
        """None when Redis cannot say."""
        with suppress(Unavailable):
            return self._store.run(Lease(self._dispatcher.identity, duration))
        return None

    def _wait_for_lease(self) -> None:
        started, said = time.monotonic(), False
        while not (taken := self._lease()):
            if not said and time.monotonic() - started > 5:
                said = True
                logger.warning(
                    "Waiting for %s", "Redis" if taken is None else "another broker to leave this Redis"
                )
            time.sleep(0.05)
        self._stage.on_stop = self._release_lease

    def _keep_lease(self) -> None:
        while self._lease() is not False:
            time.sleep(_LEASE_MILLISECONDS / 4000)
        logger.error("Another broker holds the lease; exiting.")
        os._exit(1)

    def _release_lease(self) -> None:
        self._lease(duration=1)
