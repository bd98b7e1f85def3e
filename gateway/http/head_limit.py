"""Limits a request's line and headers, of which uvicorn's parser would keep any amount."""

from gateway.http.upgrades import NoUpgradeProtocol
from tokenline.schemas.limits import MAX_HEAD_BYTES


class HeadLimitProtocol(NoUpgradeProtocol):
    """For uvicorn's `http` option. A head that ends within the read that passes the limit is still taken."""

    # Since the parser last got to the end of a head, or to part of a body. So trailers count too.
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
