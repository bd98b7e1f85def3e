"""Checks what it can, starts the pipeline, and watches it until told to stop."""

import fcntl
import http.client
import json
import logging
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from tokenline.client.calls import key_headers
from tokenline.errors import StartupError, Unavailable
from tokenline.runtime.listening import grpc_port, listen
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings
from tokenline.runtime.sockets import check_broker_address
from tokenline.runtime.stage import STAGE_MODULES, STARTUP_EXIT_CODE, signal_pipe
from tokenline.runtime.subprocesses import exit_text
from tokenline.store.addresses import without_password
from tokenline.store.connection import Store
from tokenline.supervisor import private_redis
from tokenline.supervisor.child import Child, stop_all, touched

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.1
_LOOK_SECONDS = 1.0
_CRASHES_BEFORE_READY = 3
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_SOCKET_FOLDER = 85


def serve(settings: Settings) -> int:
    """Returns the exit code."""
    with ExitStack() as cleanup:
        return Supervisor(settings, cleanup).run()


class Supervisor:
    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self._listener = cleanup.enter_context(listen(settings.host, settings.port))
        self._files = ModelFiles(settings.model, settings.trust_remote_code)
        port = self._listener.getsockname()[1]
        data = _claim_folder(settings.data_dir or _default_folder(port), cleanup)
        self._sockets = _socket_folder(data, cleanup)
        self._settings = replace(
            settings,
            port=port,
            grpc_port=_free_grpc_port(replace(settings, port=port)),
            redis_url=settings.redis_url or f"unix://{quote(str(self._sockets / 'redis.sock'))}",
            broker_address=settings.broker_address or f"ipc://{self._sockets / 'broker.sock'}",
        )
        check_broker_address(self._settings)
        redis = self._redis(data, private=settings.redis_url is None)
        stages = self._stages()
        self._children = redis + stages
        cleanup.callback(stop_all, redis, patience=30)
        cleanup.callback(stop_all, stages, patience=4)

    def run(self) -> int:
        ready, looked_at = False, time.monotonic()
        crashes: Counter[Child] = Counter()
        # From here on a signal only asks: an exception could land in the middle of a fork.
        signals: list[int] = []
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda received, _: signals.append(received))
        wake = signal_pipe([signal.SIGCHLD])
        while not signals:
            if looks := time.monotonic() - looked_at >= _LOOK_SECONDS:
                looked_at = time.monotonic()
            for child in self._children:
                code = child.reap(time.monotonic())
                if code == STARTUP_EXIT_CODE and not ready:
                    return 1
                if code is not None:
                    crashes[child] += 1
                    if not ready and crashes[child] >= _CRASHES_BEFORE_READY:
                        raise StartupError(
                            f"The {child.name} {exit_text(code)} each time that it was started."
                        )
                    logger.warning("The %s %s; restarting it.", child.name, exit_text(code))
                child.start_if_due(time.monotonic())
                if looks:
                    # A first load from a cold disk can hold a process for a long while.
                    limit = max(
                        4, self._settings.stall_timeout / 2 if ready else 3 * self._settings.stall_timeout
                    )
                    child.kill_if_frozen(_LOOK_SECONDS, limit)
            if not ready and (ready := self._all_joined()):
                self._announce()
            settled = ready and all(child.process for child in self._children)
            if select.select([wake], [], [], _LOOK_SECONDS if settled else _TURN_SECONDS)[0]:
                os.read(wake, 4096)
        return 0

    def _redis(self, data: Path, private: bool) -> list[Child]:
        settings = self._settings
        if not private:
            if settings.redis_port:
                raise StartupError("--redis-port opens the private Redis, so it cannot go with --redis-url.")
            try:
                Store(settings.required("redis_url")).ping()
            except Unavailable as error:
                shown = without_password(settings.required("redis_url"))
                raise StartupError(f"Cannot use the Redis at {shown}: {error.__cause__}") from error
            return []
        if settings.redis_port:
            listen("127.0.0.1", settings.redis_port, "--redis-port").close()
        path = self._sockets / "redis.sock"
        command = private_redis.server_command(private_redis.find_server(), data, path, settings.redis_port)
        name = f"Redis (its log is {data / 'redis.log'})"
        return [Child(name, command, dict(os.environ), lambda: private_redis.answers(path))]

    def _stages(self) -> list[Child]:
        settings = self._settings
        environment = os.environ | settings.to_environment()
        children = []
        for role, count in [
            ("worker", settings.workers),
            ("broker", 1),
            ("tokenizer", settings.tokenizers),
            ("detokenizer", settings.detokenizers),
            ("gateway", settings.gateways),
        ]:
            for index in range(count):
                alive = self._sockets / f"{role}-{index}.alive"
                # -P: a folder called gateway or broker in the current directory must not stand in.
                command = [sys.executable, "-P", "-m", STAGE_MODULES[role], "--alive-file", str(alive)]
                # The port stays open while a gateway restarts, so clients wait and are not refused.
                shared = [self._listener.fileno()] if role == "gateway" else []
                command += [f"--listen-fd={descriptor}" for descriptor in shared]
                command += [f"--gpu={index * settings.tensor_parallel}"] if role == "worker" else []
                children.append(Child(role, command, environment, touched(alive), shared))
        return children

    @property
    def _own_host(self) -> str:
        host: str = self._listener.getsockname()[0]
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)

    def _all_joined(self) -> bool:
        connection = http.client.HTTPConnection(self._own_host, self._settings.port, timeout=0.2)
        try:
            connection.request("GET", "/v1/status", headers=key_headers(self._settings.api_key))
            status = json.load(connection.getresponse())
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
        joined = Counter(stage["role"] for stage in status["stages"] if not stage.get("rank"))
        wanted = Counter(child.name for child in self._children if child.name in joined)
        return bool(status["ready"]) and joined >= wanted

    def _announce(self) -> None:
        settings = self._settings
        host = f"[{self._own_host}]" if self._listener.family == socket.AF_INET6 else self._own_host
        url = f"http://{host}:{settings.port}"
        if self._files.has_chat_template():
            route, body = "chat/completions", '"messages": [{"role": "user", "content": "Hello!"}]'
        else:
            route, body = "completions", '"prompt": "Once upon a time"'
        redis = without_password(settings.required("redis_url"))
        if settings.log_format == "json":
            logger.info("Tokenline is serving %s at %s; Redis: %s", settings.model, url, redis)
            return
        key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
        print(
            f"\nTokenline is serving {settings.model} at {url}\n"
            f"gRPC: {f'{host}:{settings.grpc_port}' if settings.grpc_port else 'off'}\n"
            f"Redis: {redis}\n\n"
            f"  curl -N {url}/v1/{route}{key} -d '{{{body}, \"stream\": true}}'\n",
            flush=True,
        )


def _free_grpc_port(settings: Settings) -> int:
    """Only a port that was asked for is worth stopping over."""
    if port := grpc_port(settings):
        try:
            listen(settings.host, port, "--grpc-port").close()
        except StartupError as error:
            if settings.grpc_port:
                raise
            logger.warning("gRPC is off. %s", error)
            return 0
    return port


def _default_folder(port: int) -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "tokenline" / str(port)


def _claim_folder(folder: Path, cleanup: ExitStack) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(cleanup.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise StartupError(f"Another Tokenline is using {folder}. Choose another with --data-dir.") from error
    except OSError as error:
        raise StartupError(f"Cannot use {folder} as --data-dir: {error.strerror}.") from error
    return folder


def _socket_folder(data: Path, cleanup: ExitStack) -> Path:
    folder = data / "run"
    if len(bytes(folder)) > _LONGEST_SOCKET_FOLDER:
        folder = Path(tempfile.mkdtemp(prefix="tokenline-", dir="/tmp"))
    folder.mkdir(mode=0o700, exist_ok=True)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
