"""API keys. The caller is set once, where a call comes in, so that no dialect can forget to pass it on."""

import hashlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Literal, NamedTuple

from tokenline.errors import StartupError, Unauthorized
from tokenline.runtime.tracing import Span, Tracer

# Which keys a route takes.
Keys = Literal["api", "admin", "either"]


class Caller(NamedTuple):
    # Stands for an API key without revealing it. Empty when the server has no keys.
    tenant: str = ""
    traceparent: str = ""


current_caller: ContextVar[Caller] = ContextVar("current_caller")


def _tenant_of_key(key: str) -> str:
    return hashlib.sha256(f"tokenline tenant {key}".encode()).hexdigest()[:32]


def _keys_in(headers: Mapping[str, str]) -> list[str]:
    """Anthropic's clients may send two keys, of which one is for elsewhere."""
    scheme, _, bearer_key = headers.get("authorization", "").strip().partition(" ")
    keys = [bearer_key] if scheme.lower() == "bearer" else []
    if "x-api-key" in headers:
        keys.append(headers["x-api-key"])
    return [key.strip() for key in keys]


class Authenticator:
    def __init__(self, api_keys: list[str], tracer: Tracer, admin_keys: Sequence[str] = ()) -> None:
        # Comparing digests takes no longer for a key that is nearly right.
        self._tenants = {_tenant_of_key(key) for key in api_keys}
        self._admins = {_tenant_of_key(key) for key in admin_keys}
        self._tracer = tracer
        if self._tenants & self._admins:
            raise StartupError("--admin-key must not be one of the API keys, or clients could change models.")

    def authenticate(self, headers: Mapping[str, str], traced: bool, keys: Keys = "api") -> Span:
        """Checks a call's key and sets `current_caller`. The span is to be ended with the call."""
        tenant = self._check_key(headers, keys)
        span = self._tracer.start("request", headers.get("traceparent", "")) if traced else Span()
        current_caller.set(Caller(tenant, span.traceparent))
        return span

    def _check_key(self, headers: Mapping[str, str], keys: Keys) -> str:
        """Gives the key's tenant."""
        if not self._tenants and keys != "admin":
            return ""
        given = [_tenant_of_key(key) for key in _keys_in(headers)]
        for tenant in given:
            if (keys != "admin" and tenant in self._tenants) or (keys != "api" and tenant in self._admins):
                return tenant
        if keys == "admin":
            raise Unauthorized("This route takes only the admin key, sent as `Authorization: Bearer KEY`.")
        if not given:
            raise Unauthorized(
                "This server needs an API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            )
        raise Unauthorized("The API key is not one of this server's.")
