"""Turns --redis-url into a connection pool, for one server or through Sentinel."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.backoff import NoBackoff

from tokenline.errors import StartupError

TIMEOUT_SECONDS = 5.0
# A bare pool does not retry, which is right: callers recover from the state in Redis.
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": TIMEOUT_SECONDS,
    "socket_connect_timeout": TIMEOUT_SECONDS,
}
_SENTINEL_FORM = "redis+sentinel://[:PASSWORD@]HOST:PORT[,HOST:PORT...]/SERVICE[/DATABASE]"
_SENTINEL_PORT = 26379
_TLS_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs"}


def without_password(url: str) -> str:
    return re.sub(r"(?<=//).*@|\?.*", "", url)


def open_pool(library: Any, url: str) -> Any:
    """`library` is redis or redis.asyncio."""
    try:
        if "+sentinel://" in url:
            return _sentinel_pool(library, url)
        return library.ConnectionPool.from_url(url, **_OPTIONS)
    except (ValueError, TypeError) as error:
        raise StartupError(f"--redis-url is not valid: {error}") from error


def _sentinel_pool(library: Any, url: str) -> Any:
    form = r"(rediss?)\+sentinel://(?:([^:@]*):(.*)@)?([^/@]+)/([^/?]+)(?:/(\d+))?(?:\?(.*))?"
    if not (match := re.fullmatch(form, url)):
        raise ValueError(f"with Sentinel it has the form {_SENTINEL_FORM}")
    scheme, username, password, hosts, service, database, query = match.groups("")
    options = dict(parse_qsl(query))
    sentinel_login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    uses_tls = scheme == "rediss"
    allowed_options = _TLS_OPTIONS if uses_tls else set()
    if unknown_options := options.keys() - allowed_options:
        raise ValueError(f"the option {min(unknown_options)} cannot go with {scheme}+sentinel://")
    tls = {"ssl": True, **options} if uses_tls else {}
    host_urls = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(host_url.hostname, host_url.port or _SENTINEL_PORT) for host_url in host_urls]
    # A Sentinel that is down must not hold up the question to the next one.
    fail_fast = {
        "socket_timeout": 1,
        "socket_connect_timeout": 1,
        "retry": library.retry.Retry(NoBackoff(), 0),
    }
    sentinel_options = _OPTIONS | fail_fast | sentinel_login | tls
    sentinels = library.sentinel.Sentinel(addresses, sentinel_kwargs=sentinel_options)
    return library.sentinel.SentinelConnectionPool(
        unquote(service),
        sentinels,
        db=int(database or 0),
        username=unquote(username) or None,
        password=unquote(password) or None,
        **_OPTIONS | tls,
    )
