"""A loopback proxy that breaks replies off after a chosen number of bytes."""

import select
import socket
import struct
import threading
from collections import deque
from contextlib import suppress

from tests.support.proxy import Proxy


class CuttingProxy(Proxy):
    """Each reply takes the next of `cuts`: a number of bytes, and whether to reset the connection."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self.cuts = deque()
        self.num_cuts = 0
        self.reply_size = 0
        # The bytes of every request.
        self.requests = bytearray()
        self._cut = None
        self.url = f"http://127.0.0.1:{self.port}"

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", self.target_port)) as server, suppress(OSError):
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(65536)
                if not data:
                    return
                if source is client:
                    self._note_request(data)
                    server.sendall(data)
                elif not self._forward_reply(data, client):
                    return

    def _note_request(self, data):
        self.requests += data
        if data.startswith((b"POST ", b"GET ")):
            self.reply_size = 0
            self._cut = self.cuts.popleft() if self.cuts else None

    def _forward_reply(self, data, client):
        """Whether the connection lives on."""
        if self._cut is None or self.reply_size + len(data) <= self._cut[0]:
            self.reply_size += len(data)
            client.sendall(data)
            return True
        size, resets = self._cut
        self.num_cuts += 1
        client.sendall(data[: size - self.reply_size])
        if resets:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return False
