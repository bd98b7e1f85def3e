"""Answers a request that offers another protocol over HTTP/1.1, as RFC 9110 allows.

Java's client offers `Upgrade: h2c` with every POST, and httptools takes all that follows such a head to be in
the other protocol. So the head is parsed again without the offer, and the body after it.
"""

from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NoUpgradeProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.head_to_parse_again: bytes | None = None
        self.parser = _RestartingParser(self)  # type: ignore[assignment]

    def on_headers_complete(self) -> None:
        method = self.parser.get_method()
        # CONNECT is an upgrade with or without the header.
        if not self.parser.should_upgrade() or method == b"CONNECT":
            return super().on_headers_complete()
        request_line = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.head_to_parse_again = b"\r\n".join([request_line, *headers, b"", b""])

    def on_message_complete(self) -> None:
        if self.head_to_parse_again is None:
            super().on_message_complete()


class _RestartingParser:
    """Stands in for httptools' parser, since uvicorn drops the offset at which an upgrade stopped it."""

    def __init__(self, protocol: NoUpgradeProtocol) -> None:
        self._protocol = protocol
        self._parser = protocol.parser

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        unparsed = memoryview(data)
        while True:
            try:
                return self._parser.feed_data(unparsed)
            except httptools.HttpParserUpgrade as upgrade:
                head, self._protocol.head_to_parse_again = self._protocol.head_to_parse_again, None
                if head is None:
                    raise
                unparsed = unparsed[upgrade.args[0] :]
            # After `Connection: close`, the old one would parse nothing more.
            self._parser = httptools.HttpRequestParser(self._protocol)
            # As uvicorn sets it, where httptools has it.
            with suppress(AttributeError):
                self._parser.set_dangerous_leniencies(lenient_data_after_close=True)
            self._parser.feed_data(head)
