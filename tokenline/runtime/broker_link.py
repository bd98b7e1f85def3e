"""A stage's one socket to the broker, and its heartbeats."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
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

_MAX_MESSAGES_PER_RECEIVE = 256
_WARN_AFTER_SECONDS = 10
# How long a Welcome makes a stage ready. The broker repeats it with each of its heartbeats.
_WELCOME_SECONDS = 2.0
# A little longer than the broker's, so that a stage's heartbeat is usually an answer to the broker's.
_HEARTBEAT_INTERVAL_SECONDS = 1.2 * HEARTBEAT_SECONDS


class BaseBrokerLink:
    """All of the protocol but the waiting, which a subclass does by blocking or on an event loop.

    Three threads use the socket, and so do it under `_lock`: the stage's own; one that repeats the last
    heartbeat while the stage is busy; and the one that handles signals, which says goodbye.
    """

    def __init__(
        self,
        stage: Stage,
        status: Callable[[], StageStatus],
        held: Callable[[], Iterable[str]] = tuple,
        progress: Callable[[], Mapping[str, int]] = dict,
        set_aside: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        """`held` gives the attempts that the stage is working on, and the rest as a Heartbeat has them."""
        self.identity = f"{stage.role}-{secrets.token_hex(6)}"
        self._stage = stage
        self._get_status = status
        self._get_held_attempts = held
        self._get_progress = progress
        self._get_set_aside = set_aside
        self._epoch = 0
        self._heartbeat = Heartbeat(status(), held=(), epoch=0)
        self._heartbeat_due_at = 0.0
        # None once the broker has answered, or the warning has been given.
        self._warn_at: float | None = time.monotonic() + _WARN_AFTER_SECONDS
        self._welcome_expires_at = 0.0
        # As of the last time that the socket was emptied, so that it holds through a long step.
        self._is_welcomed = False
        # Whether the last heartbeat had a connection to leave by.
        self._is_connected = False
        self._stopping = False
        self._lock = threading.Lock()
        self._socket = connect_to_broker(stage.settings, self.identity)
        self._spans = AttemptSpans(stage.tracer, stage.role)
        stage.on_stop = self._say_goodbye
        stage.is_ready = self._is_ready
        threading.Thread(target=self._send_heartbeats_while_busy, name="heartbeat", daemon=True).start()

    def send(self, message: Message, to: str = BROKER) -> None:
        with self._lock:
            self._send_locked(message, to)

    def _is_ready(self) -> bool:
        return self._is_welcomed and self._is_connected and not self._heartbeat.status.store_error

    def _begin_receive(self) -> None:
        """Records that the stage has dealt with every message so far."""
        self._stage.report_progress()
        while self._stopping:
            # Locks are not fair: a loop that takes this one straight back could keep the goodbye out.
            time.sleep(1)
        held = tuple(self._get_held_attempts())
        self._spans.keep_only(held)
        with self._lock:
            progress, set_aside = dict(self._get_progress()), tuple(self._get_set_aside())
            self._heartbeat = Heartbeat(self._get_status(), held, self._epoch, progress, set_aside)
            self._send_heartbeat_if_due_locked()

    def _milliseconds_until_heartbeat(self) -> int:
        return max(1, int(1000 * (self._heartbeat_due_at - time.monotonic())))

    def _read_messages(self) -> list[Message]:
        """Those that have arrived. Never waits."""
        payloads: list[bytes] = []
        with self._lock, suppress(zmq.Again):
            while len(payloads) < _MAX_MESSAGES_PER_RECEIVE:
                payloads.append(self._socket.recv(zmq.NOBLOCK))
        messages = []
        for payload in payloads:
            message = self._decode(payload)
            if message is not None:
                self._observe(message)
                messages.append(message)
        if len(payloads) < _MAX_MESSAGES_PER_RECEIVE:
            self._is_welcomed = time.monotonic() < self._welcome_expires_at
        return messages

    def _decode(self, payload: bytes) -> Message | None:
        try:
            return codec.decode(payload)
        except codec.BadMessage as error:
            # Before any welcome, this can only be the broker's answer to our first heartbeat.
            if isinstance(error, codec.ProtocolMismatch) and self._epoch == 0:
                raise StartupError(f"Cannot join the broker: {error}.") from error
            logger.warning("Dropped a bad message: %s", error)
            return None

    def _observe(self, message: Message) -> None:
        if isinstance(message, Refusal):
            raise StartupError(f"The broker refused this {self._stage.role}: {message.reason}")
        if isinstance(message, Welcome):
            self._epoch = message.epoch
            self._welcome_expires_at = time.monotonic() + _WELCOME_SECONDS
            self._warn_at = None
            # Answering now wakes both sides once, where waiting for our own timer would make it twice.
            if self._heartbeat_due_at - time.monotonic() < _HEARTBEAT_INTERVAL_SECONDS / 2:
                self._heartbeat_due_at = 0.0
        self._spans.start_for(message)

    def _send_locked(self, message: Message, to: str = BROKER) -> bool:
        """False if the message was dropped, for lack of a connection."""
        try:
            self._socket.send_multipart((to.encode(), codec.encode(message)), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def _send_heartbeat_if_due_locked(self) -> None:
        now = time.monotonic()
        if now < self._heartbeat_due_at:
            return
        self._heartbeat_due_at = now + _HEARTBEAT_INTERVAL_SECONDS
        self._is_connected = self._send_locked(self._heartbeat)
        if self._warn_at and now > self._warn_at:
            # A broker says nothing at all to a stage with the wrong secret.
            self._warn_at = None
            logger.warning(
                "No answer from a broker at %s. Check that it is up, and its --cluster-secret.",
                self._stage.settings.broker_address,
            )

    def _send_heartbeats_while_busy(self) -> None:
        while True:
            time.sleep(max(HEARTBEAT_SECONDS, self._heartbeat_due_at - time.monotonic()))
            if self._lock.acquire(blocking=False):
                try:
                    self._send_heartbeat_if_due_locked()
                finally:
                    self._lock.release()

    def _say_goodbye(self) -> None:
        self._stopping = True
        # Never released: the process is about to exit, and must say nothing after this.
        self._lock.acquire()
        self._send_locked(Goodbye())
        self._socket.close(linger=500)
        self._socket.context.term()


class BrokerLink(BaseBrokerLink):
    """For a stage whose loop blocks."""

    def receive(self, wait: bool) -> list[Message]:
        """The caller must have dealt with all earlier messages. Waits at most until a heartbeat is due."""
        self._begin_receive()
        if wait:
            with self._lock:
                self._socket.poll(self._milliseconds_until_heartbeat())
        return self._read_messages()
