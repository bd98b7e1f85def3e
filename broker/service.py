"""The broker's loop: carries messages and store results to the dispatcher, and its decisions back out."""

import logging
import secrets
from typing import NoReturn

import zmq

from broker.dispatcher import Dispatcher
from broker.lease import BrokerLease
from broker.store_thread import StoreThread
from tokenline.protocol import codec
from tokenline.protocol.messages import HEARTBEAT_SECONDS, Assignment, Message, Refusal
from tokenline.runtime.liveness import RunningClock
from tokenline.runtime.sockets import check_broker_address, listen_as_broker
from tokenline.runtime.stage import Stage
from tokenline.store.connection import Store, check_permissions

logger = logging.getLogger(__name__)

_MAX_MESSAGES_PER_TURN = 4096
# The loop turns for each of its heartbeats, so the rest of a longer gap is a pause.
_LONGEST_TURN_SECONDS = 1.2 * HEARTBEAT_SECONDS


def serve(stage: Stage) -> NoReturn:
    check_broker_address(stage.settings)
    check_permissions(stage.settings.required("redis_url"))
    store = Store(stage.settings.required("redis_url"))
    dispatcher = Dispatcher(stage.settings, stage.status(), lambda: secrets.token_hex(8))
    lease = BrokerLease(store, dispatcher.identity)
    lease.acquire()
    stage.on_stop = lease.release
    service = BrokerService(stage, dispatcher, store)
    # It now holds the lease and listens.
    stage.is_ready = lambda: not dispatcher.store_error
    service.run()


class BrokerService:
    def __init__(self, stage: Stage, dispatcher: Dispatcher, store: Store) -> None:
        self._stage = stage
        self._dispatcher = dispatcher
        self._socket = listen_as_broker(stage.settings)
        self._store_thread = StoreThread(store)
        # When a whole machine was paused, its stages have sent nothing, and are not to blame for that.
        self._clock = RunningClock(_LONGEST_TURN_SECONDS)

    def run(self) -> NoReturn:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._store_thread.results_fd, zmq.POLLIN)
        due_at = 0.0
        while True:
            self._stage.report_progress()
            timeout_milliseconds = max(0, 1 + int(1000 * (due_at - self._clock.now())))
            readable = dict(poller.poll(timeout_milliseconds))
            # Before the liveness check, or a pause of the broker would look like a pause of all its peers.
            self._read_socket()
            if self._store_thread.results_fd in readable:
                for operation, result in self._store_thread.take_results():
                    self._dispatcher.on_store_result(operation, result, self._clock.now())
            due_at = self._dispatcher.advance(self._clock.now())
            self._flush_outbox()
            for operation in self._dispatcher.operations:
                self._store_thread.submit(operation)
            self._dispatcher.operations.clear()

    def _read_socket(self) -> None:
        for _ in range(_MAX_MESSAGES_PER_TURN):
            try:
                sender, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            try:
                self._route(sender, frames)
            except codec.BadMessage as error:
                logger.warning("Dropped a bad message: %s", error)
                if isinstance(error, codec.ProtocolMismatch):
                    self._send(sender, codec.encode(Refusal(str(error))))

    def _route(self, sender: bytes, frames: list[bytes]) -> None:
        """A message for another stage is forwarded unread."""
        if len(frames) != 2:
            raise codec.BadMessage(f"it has {len(frames)} frames")
        destination, payload = frames
        if destination:
            self._send(destination, payload)
        else:
            self._dispatcher.receive(sender.decode("latin-1"), codec.decode(payload), self._clock.now())

    def _flush_outbox(self) -> None:
        # A failed send removes its peer, which can add more messages.
        while outbox := self._dispatcher.outbox:
            self._dispatcher.outbox = []
            for identity, message in outbox:
                self._trace_queue_time(identity, message)
                if not self._send(identity.encode("latin-1"), codec.encode(message)):
                    # Read its Goodbye first, if it sent one, so that a clean exit is not taken for a crash.
                    self._read_socket()
                    self._dispatcher.remove_peer(identity)

    def _send(self, identity: bytes, payload: bytes) -> bool:
        try:
            self._socket.send_multipart((identity, payload), zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _trace_queue_time(self, identity: str, message: Message) -> None:
        if not isinstance(message, Assignment) or identity != message.worker:
            return
        req_state = self._dispatcher.requests.get(message.request_id)
        if req_state and message.job.traceparent:
            seconds_queued = self._clock.now() - req_state.queued_at
            self._stage.tracer.start("queue", message.job.traceparent, seconds_queued).end(req_state.id)
