import argparse
import asyncio
import logging
import socket

import uvicorn
import uvloop
from starlette.types import ASGIApp

from gateway.app import create_app, create_routers
from gateway.auth import Authenticator
from gateway.broker_client import BrokerClient
from gateway.error_counts import report_error_counts
from gateway.request_service import RequestService
from gateway.streaming.event_bus import EventBus
from tokenline.runtime.listening import BACKLOG, listen
from tokenline.runtime.setting_values import split_list
from tokenline.runtime.sockets import is_loopback
from tokenline.runtime.stage import Stage, run_stage
from tokenline.store.connection import AsyncStore

logger = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    """When it stops, it first tells each open stream to resume elsewhere."""

    def __init__(self, app: ASGIApp, event_bus: EventBus) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            access_log=False,
            lifespan="off",
            backlog=BACKLOG,
            # Longer than clients keep an idle connection, or a request can meet one closing.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._event_bus = event_bus

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._event_bus.close()
        await super().shutdown(sockets)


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
    settings = stage.settings
    store = AsyncStore(settings.required("redis_url"))
    broker = BrokerClient(stage)
    service = RequestService(store, broker, settings)
    listener = open_listener(stage)
    authenticator = Authenticator(split_list(settings.api_key), stage.tracer)
    routers = create_routers(service)
    server = HttpServer(create_app(routers, authenticator, settings), service.event_bus)
    loops = [
        server.serve([listener]),
        broker.listen(),
        service.event_bus.listen(),
        service.event_bus.renew_subscriptions(),
        service.event_bus.request_keep_alives(),
        report_error_counts(store),
    ]
    for router in routers:
        loops += [serve_transport(authenticator) for serve_transport in router.other_transports]
    # If any of these stops, streams would hang, so the process goes with it.
    done, _ = await asyncio.wait(map(asyncio.ensure_future, loops), return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


parser = argparse.ArgumentParser()
parser.add_argument(
    "--listen-fd", type=int, help="an inherited socket to accept on, in place of --host and --port"
)
run_stage("gateway", lambda stage: uvloop.run(serve(stage)), parser)
