"""Opens the broker's socket and those that connect to it. With a cluster secret, they speak only CURVE."""

import hashlib
import ipaddress
import socket as network
from contextlib import suppress
from urllib.parse import urlsplit

import zmq
from zmq.utils import z85

from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings

# TCP would take minutes to notice a host that vanished without closing its connections.
_PING_MILLISECONDS = 1000
_TIMEOUT_MILLISECONDS = 5000


class _Keys:
    """Two key pairs from one secret: the broker's, and the one that all other stages share."""

    def __init__(self, secret: str) -> None:
        # Slow on purpose, since a recorded handshake allows an offline search for the secret.
        derived = hashlib.scrypt(secret.encode(), salt=b"tokenline cluster", n=1 << 14, r=8, p=1, dklen=64)
        self.broker = z85.encode(derived[:32])
        self.stage = z85.encode(derived[32:])

    def callback(self, domain: str, public_key: bytes) -> bool:
        """ZeroMQ's authenticator asks this of each peer."""
        return public_key == zmq.curve_public(self.stage)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_broker_address(settings: Settings) -> None:
    address = settings.required("broker_address")
    if not address.startswith("tcp://"):
        return
    try:
        parts = urlsplit(address)
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise StartupError(f"--broker-address must be tcp://HOST:PORT, not {address!r}.")
    if not is_loopback(host) and not settings.cluster_secret:
        raise StartupError(f"--broker-address {address} is beyond loopback, so it needs --cluster-secret.")


def _create_socket(socket_type: int, settings: Settings) -> "zmq.Socket[bytes]":
    check_broker_address(settings)
    address = settings.required("broker_address")
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
    # Past a high-water mark ZeroMQ drops messages. What bounds these queues is that a peer
    # that stops reading also stops its heartbeats, and is then sent nothing more.
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    if address.startswith("tcp://"):
        socket.ipv6 = "[" in address
        socket.heartbeat_ivl = _PING_MILLISECONDS
        socket.heartbeat_timeout = socket.connect_timeout = _TIMEOUT_MILLISECONDS
    return socket


def connect_to_broker(settings: Settings, identity: str) -> "zmq.Socket[bytes]":
    socket = _create_socket(zmq.DEALER, settings)
    socket.identity = identity.encode()
    # With no broker, drop messages; the next broker starts from Redis anyway.
    socket.immediate = True
    socket.reconnect_ivl = 50
    if settings.cluster_secret:
        keys = _Keys(settings.cluster_secret)
        socket.curve_secretkey = keys.stage
        socket.curve_publickey = zmq.curve_public(keys.stage)
        socket.curve_serverkey = zmq.curve_public(keys.broker)
    socket.connect(settings.required("broker_address").replace("://*:", "://127.0.0.1:"))
    return socket


def listen_as_broker(settings: Settings) -> "zmq.Socket[bytes]":
    socket = _create_socket(zmq.ROUTER, settings)
    address = settings.required("broker_address")
    # Sending to a process that has gone then fails, which finds a crash within one heartbeat.
    socket.router_mandatory = True
    socket.router_handover = True
    if settings.cluster_secret:
        from zmq.auth.thread import ThreadAuthenticator

        keys = _Keys(settings.cluster_secret)
        authenticator = ThreadAuthenticator(socket.context)
        authenticator.configure_curve_callback(credentials_provider=keys)
        authenticator.start()
        socket.curve_server = True
        socket.curve_secretkey = keys.broker
    is_ipv6_or_wildcard = "[" in address or "*" in address
    try:
        if address.startswith("tcp://") and not is_ipv6_or_wildcard:
            # ZeroMQ resolves names only when it connects.
            parts = urlsplit(address)
            address = f"tcp://{network.gethostbyname(parts.hostname or '')}:{parts.port}"
        socket.bind(address)
    except (zmq.ZMQError, OSError) as error:
        raise StartupError(f"The broker cannot listen on {address}: {error}") from error
    return socket
