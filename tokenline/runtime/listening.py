"""Opens TCP ports."""

import errno
import resource
import socket
from contextlib import suppress
from importlib.util import find_spec

from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings

BACKLOG = 4096


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    # Each stream is a file descriptor, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    is_ipv6 = ":" in host
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=BACKLOG,
            # So that :: means every address, of both families.
            dualstack_ipv6=is_ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is taken. Choose another with {flag}.") from error
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}") from error


def grpc_port(settings: Settings) -> int:
    """0 when there is to be no gRPC."""
    if find_spec("tritonclient") and find_spec("grpc"):
        return (settings.port + 1) % 65536 if settings.grpc_port is None else settings.grpc_port
    if settings.grpc_port:
        raise StartupError(
            "--grpc-port needs the grpc extra: run `pip install '.[grpc]'` in Tokenline's folder."
        )
    return 0
