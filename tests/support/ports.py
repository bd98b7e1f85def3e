"""Ports that stay free until a test uses them, whatever other tests are running."""

import random
import socket
from pathlib import Path

_NUM_CANDIDATES = 200
_reservations = []


def free_port():
    """The next port is free too, since gRPC takes it by default."""
    for port in _candidates():
        if _reserve(port) and _can_listen(port) and _can_listen(port + 1):
            return port
    raise RuntimeError("no port is free")


def _candidates():
    """Even ports, outside the range that the kernel gives to outgoing connections and to port 0."""
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    ports = [port for port in range(10_000, 65_534, 2) if port + 1 < first or port > last]
    # Where that range covers everything, a reservation still keeps tests apart.
    ports = ports or range(10_000, 65_534, 2)
    return random.SystemRandom().choices(ports, k=_NUM_CANDIDATES)


def _reserve(port):
    """Only one process can bind an abstract socket's name, and it is freed when that process ends."""
    reservation = socket.socket(socket.AF_UNIX)
    try:
        reservation.bind(f"\0tokenline-test-port-{port}")
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    return True


def _can_listen(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
