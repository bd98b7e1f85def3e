"""Tokenline: an LLM inference server whose streams do not break.

The public Python interface is `Client`, `AsyncClient` and the `errors` module. Everything else,
here and in the stages' packages, is internal.
"""

from typing import TYPE_CHECKING, Any

from tokenline import errors
from tokenline.errors import TokenlineError

if TYPE_CHECKING:
    from tokenline.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "TokenlineError", "errors"]


def __getattr__(name: str) -> Any:
    # Every stage imports this package, and none should pay for an HTTP client.
    if name in ("Client", "AsyncClient"):
        from tokenline.client import clients

        return getattr(clients, name)
    raise AttributeError(f"module 'tokenline' has no attribute {name!r}")
