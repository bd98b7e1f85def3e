import argparse
import asyncio
import logging
import socket

import uvicorn
import uvloop
from starlette.types import ASGIApp

from gateway.api.kserve.inference import Inference
from gateway.app import create_app
from gateway.broker_client import BrokerClient
from gateway.callers import Callers
from gateway.metrics import report_refusals
from gateway.request_service import RequestService
from tokenline.runtime.listening import BACKLOG, grpc_port, listen
from tokenline.runtime.setting_values import split_list
from tokenline.runtime.sockets import is_loopback
from tokenline.runtime.stage import Stage, run_stage
from tokenline.store.connection import AsyncStore

logger = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, desk: RequestService, app: ASGIApp) -> None:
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
        self._desk = desk

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._desk.feed.close()
        await super().shutdown(sockets)


async def serve(stage: Stage) -> None:
    settings, inherited = stage.settings, stage.flags.listen_fd
    desk = RequestService(AsyncStore(settings.required("redis_url")), BrokerClient(stage), settings)
    listener = listen(settings.host, settings.port) if inherited is None else socket.socket(fileno=inherited)
    if not settings.api_key and not is_loopback(listener.getsockname()[0]):
        logger.warning("Listening on %s with no --api-key: whoever can reach it can use it.", settings.host)
    triton, callers = Inference(desk), Callers(split_list(settings.api_key), stage.tracer)
    feed, server = desk.feed, Server(desk, create_app(desk, triton, callers))
    work = [
        server.serve([listener]),
        desk.cluster.listen(),
        feed.listen(),
        feed.keep_leases(),
        feed.keep_streams_alive(),
        report_refusals(desk.store),
    ]
    if port := grpc_port(settings):
        from gateway.api.kserve.grpc_service import serve_grpc

        work.append(serve_grpc(triton, callers, settings.host, port))
    # If any of these stops, streams would hang, so the process goes with it.
    done, _ = await asyncio.wait(map(asyncio.ensure_future, work), return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


parser = argparse.ArgumentParser()
parser.add_argument(
    "--listen-fd", type=int, help="an inherited socket to accept on, in place of --host and --port"
)
run_stage("gateway", lambda stage: uvloop.run(serve(stage)), parser)
