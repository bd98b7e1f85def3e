"""Who is asking. It is set once, where a call comes in, so that no dialect can forget to pass it on."""

import hashlib
from contextvars import ContextVar
from typing import NamedTuple

from tokenline.errors import Unauthorized


class Caller(NamedTuple):
    # Stands for an API key without revealing it. Empty when the server has no keys.
    tenant: str = ""
    traceparent: str = ""


caller: ContextVar[Caller] = ContextVar("caller")


def _tenant(key: str) -> str:
    return hashlib.sha256(f"tokenline tenant {key}".encode()).hexdigest()[:32]


class Keys:
    def __init__(self, keys: list[str]) -> None:
        # Comparing digests takes no longer for a key that is nearly right.
        self._tenants = set(map(_tenant, keys))

    def tenant_of(self, authorization: str) -> str:
        if not self._tenants:
            return ""
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("This server needs an API key, sent as `Authorization: Bearer KEY`.")
        if (tenant := _tenant(key.strip())) not in self._tenants:
            raise Unauthorized("The API key is not one of this server's.")
        return tenant
