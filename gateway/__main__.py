import argparse
import asyncio
import socket

import uvicorn
import uvloop

from gateway.app import create_app
from gateway.cluster import Cluster
from gateway.desk import Desk
from gateway.triton.inference import Inference
from gateway.turnstile import Turnstile
from tokenline.listening import BACKLOG, grpc_port, listen
from tokenline.stage import Stage, run_stage
from tokenline.store.connection import AsyncStore


class Server(uvicorn.Server):
    def __init__(self, desk: Desk, triton: Inference) -> None:
        config = uvicorn.Config(
            Turnstile(create_app(desk, triton)),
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
    desk = Desk(AsyncStore(settings.required("redis_url")), Cluster(stage), settings)
    listener = listen(settings.host, settings.port) if inherited is None else socket.socket(fileno=inherited)
    triton = Inference(desk)
    feed, server = desk.feed, Server(desk, triton)
    work = [
        server.serve([listener]),
        desk.cluster.listen(),
        feed.listen(),
        feed.keep_leases(),
        feed.keep_streams_alive(),
    ]
    if port := grpc_port(settings):
        from gateway.triton.grpc_service import serve_grpc

        work.append(serve_grpc(triton, settings.host, port))
    # If any of these stops, streams would hang, so the process goes with it.
    done, _ = await asyncio.wait(map(asyncio.ensure_future, work), return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()


parser = argparse.ArgumentParser()
parser.add_argument(
    "--listen-fd", type=int, help="an inherited socket to accept on, in place of --host and --port"
)
run_stage("gateway", lambda stage: uvloop.run(serve(stage)), parser)
