"""Tokenline: an LLM inference server whose streams do not break.

The public Python interface is what `__all__` names. Everything else, here and in the stages' packages, is
internal.
"""

from typing import TYPE_CHECKING, Any

from tokenline import errors
from tokenline.errors import TokenlineError

if TYPE_CHECKING:
    from tokenline.client.clients import AsyncClient, Client
    from tokenline.client.transports import AsyncResumingTransport, ResumingTransport

__all__ = ["AsyncClient", "AsyncResumingTransport", "Client", "ResumingTransport", "TokenlineError", "errors"]


def __getattr__(name: str) -> Any:
    # Every stage imports this package, and none should pay for an HTTP client.
    if name in ("Client", "AsyncClient"):
        from tokenline.client import clients

        return getattr(clients, name)
    if name in ("ResumingTransport", "AsyncResumingTransport"):
        from tokenline.client import transports

        return getattr(transports, name)
    raise AttributeError(f"module 'tokenline' has no attribute {name!r}")
