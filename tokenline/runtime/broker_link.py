"""A stage's one socket to the broker, with the heartbeats that it owes."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import zmq

from tokenline.errors import StartupError
from tokenline.protocol import codec
from tokenline.protocol.messages import (
    BROKER,
    HEARTBEAT_SECONDS,
    Goodbye,
    Heartbeat,
    Message,
    Refusal,
    StageStatus,
    Welcome,
)
from tokenline.runtime.sockets import connect_to_broker
from tokenline.runtime.stage import Stage
from tokenline.runtime.tracing import AttemptSpans

logger = logging.getLogger(__name__)

_MOST_PER_RECEIVE = 256
_PATIENCE_SECONDS = 10
# A little longer than the broker's own beat.
_BEAT_SECONDS = 1.2 * HEARTBEAT_SECONDS


class BrokerLink:
    """While the stage is busy, a thread repeats what it reported when it last asked for messages."""

    def __init__(
        self, stage: Stage, status: Callable[[], StageStatus], held: Callable[[], Iterable[str]] = tuple
    ) -> None:
        self._stage = stage
        self._status = status
        self._held = held
        self._epoch = 0
        self._heartbeat = Heartbeat(status(), (), 0)
        self._due = 0.0
        self._leaving = False
        self._lock = threading.Lock()
        self.identity = f"{stage.role}-{secrets.token_hex(6)}"
        self._socket = connect_to_broker(stage.settings, self.identity)
        self._spans = AttemptSpans(stage.tracer, stage.role)
        self._complain_at: float | None = time.monotonic() + _PATIENCE_SECONDS
        stage.on_stop = self._leave
        threading.Thread(target=self._beat_while_busy, name="heartbeat", daemon=True).start()

    def send(self, message: Message, to: str = BROKER) -> None:
        with self._lock:
            self._send(message, to)

    def receive(self, wait: bool) -> list[Message]:
        """The caller must have dealt with all earlier messages. Waits at most until a beat is due."""
        self._stage.report_progress()
        while self._leaving:
            # Locks are not fair: a loop that takes this one straight back could keep `_leave` out.
            time.sleep(1)
        payloads: list[bytes] = []
        self._spans.keep_only(held := tuple(self._held()))
        with self._lock:
            self._heartbeat = Heartbeat(self._status(), held, self._epoch)
            self._beat_if_due()
            if wait:
                self._socket.poll(max(1, int(1000 * (self._due - time.monotonic()))))
            with suppress(zmq.Again):
                while len(payloads) < _MOST_PER_RECEIVE:
                    payloads.append(self._socket.recv(zmq.NOBLOCK))
        return [message for message in map(self._open, payloads) if message is not None]

    def _open(self, payload: bytes) -> Message | None:
        try:
            message = codec.decode(payload)
        except codec.BadMessage as error:
            # Before any welcome, this can only be the broker's answer to our hello.
            if isinstance(error, codec.ProtocolMismatch) and self._epoch == 0:
                raise StartupError(f"Cannot join the broker: {error}.") from error
            logger.warning("Dropped a bad message: %s", error)
            return None
        if isinstance(message, Refusal):
            raise StartupError(f"The broker refused this {self._stage.role}: {message.reason}")
        if isinstance(message, Welcome):
            self._epoch, self._complain_at = message.epoch, None
            # Answering the broker's beat wakes both sides once, where our own timer would make it twice.
            if self._due - time.monotonic() < _BEAT_SECONDS / 2:
                self._due = 0.0
        self._spans.notice(message)
        return message

    def _send(self, message: Message, to: str = BROKER) -> None:
        with suppress(zmq.Again):
            self._socket.send_multipart((to.encode(), codec.encode(message)), zmq.NOBLOCK)

    def _beat_if_due(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _BEAT_SECONDS
            self._send(self._heartbeat)
            if self._complain_at and now > self._complain_at:
                # A broker says nothing at all to a stage with the wrong secret.
                self._complain_at = None
                logger.warning(
                    "No answer from a broker at %s. Check that it is up, and its --cluster-secret.",
                    self._stage.settings.broker_address,
                )

    def _beat_while_busy(self) -> None:
        while True:
            time.sleep(max(HEARTBEAT_SECONDS, self._due - time.monotonic()))
            if self._lock.acquire(blocking=False):
                try:
                    self._beat_if_due()
                finally:
                    self._lock.release()

    def _leave(self) -> None:
        self._leaving = True
        # Never released: the process is about to exit, and must say nothing after this.
        self._lock.acquire()
        self._send(Goodbye())
        self._socket.close(linger=500)
        self._socket.context.term()
