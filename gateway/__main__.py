import argparse
import asyncio
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from gateway.app import create_app, create_routers
from gateway.auth import Authenticator
from gateway.broker_client import BrokerClient
from gateway.error_counts import report_error_counts
from gateway.http.head_limit import HeadLimitProtocol
from gateway.middleware.drain import HttpDrain
from gateway.request_service import RequestService
from tokenline.runtime.listening import BACKLOG, listen
from tokenline.runtime.setting_values import split_list
from tokenline.runtime.sockets import is_loopback
from tokenline.runtime.stage import Stage, run_stage
from tokenline.store.connection import AsyncStore, check_permissions

logger = logging.getLogger(__name__)

_DRAIN_NOTICE_SECONDS = 0.5
# After a drain, for clients to be sent the error that ends their streams.
_LAST_WRITES_SECONDS = 2


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, drain: HttpDrain) -> None:
        config = uvicorn.Config(
            app,
            http=HeadLimitProtocol,
            ws="none",
            log_config=None,
            access_log=False,
            lifespan="off",
            backlog=BACKLOG,
            # Longer than clients keep an idle connection, or a request can meet one closing.
            timeout_keep_alive=75,
        )
        super().__init__(config)
        self._drain = drain

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves them to StopSignals."""
        yield

    async def serve_then_drain(self, listener: socket.socket) -> None:
        """Once cancelled, it accepts no connection, and ends when every open request has been answered."""
        serving = asyncio.create_task(self.serve([listener]))
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            self._drain.has_begun = True
            if self.started:
                for server in self.servers:
                    server.close()
            await self._drain.wait_until_empty()
            # Closes idle connections, and waits for the others to send what they have buffered.
            self.should_exit = True
            await serving


class StopSignals:
    """SIGTERM begins a drain. SIGINT, or a second signal, leaves it no time."""

    def __init__(self) -> None:
        self.stop = asyncio.Future[None]()
        self.stop_now = asyncio.Future[None]()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        if (number == signal.SIGINT or self.stop.done()) and not self.stop_now.done():
            self.stop_now.set_result(None)
        if not self.stop.done():
            self.stop.set_result(None)


def open_listener(stage: Stage) -> socket.socket:
    settings = stage.settings
    if stage.flags.listen_fd is None:
        listener = listen(settings.host, settings.port)
    else:
        listener = socket.socket(fileno=stage.flags.listen_fd)
    if not settings.api_key and not is_loopback(listener.getsockname()[0]):
        logger.warning("Listening on %s with no --api-key: whoever can reach it can use it.", settings.host)
    return listener


async def serve(stage: Stage) -> None:
    signals = StopSignals()
    settings = stage.settings
    authenticator = Authenticator(split_list(settings.api_key), stage.tracer, split_list(settings.admin_key))
    check_permissions(settings.required("redis_url"))
    store = AsyncStore(settings.required("redis_url"))
    broker = BrokerClient(stage)
    service = RequestService(store, broker, settings)
    listener = open_listener(stage)
    routers = create_routers(service)
    http_drain = HttpDrain()
    server = HttpServer(create_app(routers, authenticator, settings, http_drain), http_drain)
    # Each of these drains when it is cancelled.
    transports = [asyncio.create_task(server.serve_then_drain(listener))]
    for router in routers:
        transports += [asyncio.create_task(start(authenticator)) for start in router.other_transports]
    loops = [
        drain_on_signal(stage, signals, transports, service),
        broker.listen(),
        service.event_bus.listen(),
        service.event_bus.renew_subscriptions(),
        service.event_bus.request_keep_alives(),
        report_error_counts(store),
    ]
    # If any of these stops, streams would hang, so the process goes with it.
    done, _ = await asyncio.wait(map(asyncio.ensure_future, loops), return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


async def drain_on_signal(
    stage: Stage, signals: StopSignals, transports: list[asyncio.Task[None]], service: RequestService
) -> None:
    """Returns when the gateway should exit."""
    await asyncio.wait([signals.stop, *transports], return_when=asyncio.FIRST_COMPLETED)
    for transport in transports:
        if transport.done():
            return transport.result()
    announce_drain(stage)
    service.is_draining = True
    for transport in transports:
        transport.cancel()
    drained = asyncio.ensure_future(asyncio.wait(transports))
    timeout = stage.settings.drain_timeout
    ends: list[asyncio.Future[Any]] = [drained, signals.stop_now]
    # A stop at once comes as two signals, and the second may still be on its way.
    notice = asyncio.get_running_loop().call_later(
        _DRAIN_NOTICE_SECONDS, logger.info, "Draining for up to %g s. A second signal stops at once.", timeout
    )
    await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    notice.cancel()
    # Tells each stream that is still open to resume elsewhere.
    service.event_bus.close()
    await asyncio.wait([drained], timeout=_LAST_WRITES_SECONDS)


def announce_drain(stage: Stage) -> None:
    stage.withdraw()
    if stage.flags.drain_fd is not None:
        with suppress(OSError):
            os.write(stage.flags.drain_fd, b"%d\n" % os.getpid())


parser = argparse.ArgumentParser()
parser.add_argument(
    "--listen-fd", type=int, help="an inherited socket to accept on, in place of --host and --port"
)
parser.add_argument(
    "--drain-fd", type=int, help="an inherited pipe that gets its pid when it begins to drain"
)
# Not uvloop.run, which on its way out would wait for the transports, and so for any client that is stuck.
run_stage("gateway", lambda stage: uvloop.new_event_loop().run_until_complete(serve(stage)), parser)
