"""API keys. The caller is set once, where a call comes in, so that no dialect can forget to pass it on."""

import hashlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

from tokenline.errors import Unauthorized
from tokenline.runtime.tracing import Span, Tracer


class Caller(NamedTuple):
    # Stands for an API key without revealing it. Empty when the server has no keys.
    tenant: str = ""
    traceparent: str = ""


current_caller: ContextVar[Caller] = ContextVar("current_caller")


def _tenant_of_key(key: str) -> str:
    return hashlib.sha256(f"tokenline tenant {key}".encode()).hexdigest()[:32]


class Authenticator:
    def __init__(self, api_keys: list[str], tracer: Tracer) -> None:
        # Comparing digests takes no longer for a key that is nearly right.
        self._tenants = {_tenant_of_key(key) for key in api_keys}
        self._tracer = tracer

    def authenticate(self, headers: Mapping[str, str], traced: bool) -> Span:
        """Checks a call's key and sets `current_caller`. The span is to be ended with the call."""
        tenant = self._check_key(headers)
        span = self._tracer.start("request", headers.get("traceparent", "")) if traced else Span()
        current_caller.set(Caller(tenant, span.traceparent))
        return span

    def _check_key(self, headers: Mapping[str, str]) -> str:
        """Gives the key's tenant. Anthropic's clients may send two keys, of which one is for elsewhere."""
        if not self._tenants:
            return ""
        scheme, _, bearer_key = headers.get("authorization", "").strip().partition(" ")
        keys = [bearer_key] if scheme.lower() == "bearer" else []
        if "x-api-key" in headers:
            keys.append(headers["x-api-key"])
        if not keys:
            raise Unauthorized(
                "This server needs an API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
        for key in keys:
            if (tenant := _tenant_of_key(key.strip())) in self._tenants:
                return tenant
        raise Unauthorized("The API key is not one of this server's.")
