"""The link to the broker for a stage that also waits for processes of its own."""

from collections.abc import Iterable
from contextlib import suppress

import zmq

from tokenline.protocol.messages import Message
from tokenline.runtime.broker_link import BaseBrokerLink


class TokenizerLink(BaseBrokerLink):
    def receive(self, wake_fds: Iterable[int]) -> list[Message]:
        """The caller must have dealt with all earlier messages.

        Waits until there is another, one of `wake_fds` is readable, or a heartbeat is due.
        """
        self._begin_receive()
        poller = zmq.Poller()
        for source in (self._socket, *wake_fds):
            poller.register(source, zmq.POLLIN)
        with self._lock:
            poller.poll(self._milliseconds_until_heartbeat())
        return self._read_messages()

    def send_encoded(self, payload: bytes | bytearray, to: str) -> None:
        with self._lock, suppress(zmq.Again):
            self._socket.send_multipart((to.encode(), payload), zmq.NOBLOCK)
