"""Checks what it can, starts the pipeline, and watches it until told to stop."""

import argparse
import http.client
import json
import logging
import os
import select
import signal
import socket
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from urllib.parse import quote

from tokenline.client.calls import auth_headers
from tokenline.errors import StartupError, Unavailable
from tokenline.runtime.listening import grpc_port, listen
from tokenline.runtime.liveness import CHECK_SECONDS
from tokenline.runtime.model_snapshots import own_files
from tokenline.runtime.settings import Settings
from tokenline.runtime.sockets import check_broker_address
from tokenline.runtime.stage import STARTUP_EXIT_CODE, Stage, signal_pipe, stage_command
from tokenline.runtime.subprocesses import exit_text
from tokenline.store.addresses import without_password
from tokenline.store.connection import Store, check_permissions
from tokenline.supervisor import private_redis
from tokenline.supervisor.child import GRACE_SECONDS, Child, stop_all
from tokenline.supervisor.folders import default_data_folder, lock_data_folder, make_socket_folder
from tokenline.supervisor.launch import MAX_CRASHES_BEFORE_READY
from tokenline.supervisor.launcher import Launcher
from tokenline.supervisor.probes import RedisProbes, StageProbes

logger = logging.getLogger(__name__)

# How often the loop turns while a process has yet to start or join.
_POLL_SECONDS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(settings: Settings) -> int:
    """Returns the exit code."""
    with ExitStack() as cleanup:
        return Supervisor(settings, cleanup).run()


class Supervisor:
    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self._listener = cleanup.enter_context(listen(settings.host, settings.port))
        self._files = own_files(settings)
        port = self._listener.getsockname()[1]
        data_folder = settings.data_dir or default_data_folder(port)
        lock_data_folder(data_folder, cleanup)
        self._socket_folder = make_socket_folder(data_folder, cleanup)
        self._redis_socket = self._socket_folder / "redis.sock"
        self._settings = replace(
            settings,
            port=port,
            grpc_port=_free_grpc_port(replace(settings, port=port)),
            redis_url=settings.redis_url or f"unix://{quote(str(self._redis_socket))}",
            broker_address=settings.broker_address or f"ipc://{self._socket_folder / 'broker.sock'}",
        )
        check_broker_address(self._settings)
        if settings.redis_url:
            self._check_external_redis()
        redis = [] if settings.redis_url else [self._private_redis(data_folder)]
        # A gateway writes its pid here when it begins to drain.
        self._drain_reader, self._drain_writer = os.pipe()
        os.set_blocking(self._drain_reader, False)
        self._successor_indices = count(settings.gateways)
        stages = self._stages()
        launcher_stage = Stage("launcher", self._settings, argparse.Namespace())
        self._launcher = Launcher(launcher_stage, self._socket_folder)
        # What is kept running. A draining gateway is not among them, as it is never restarted.
        self._children = redis + stages
        self._draining_gateways: list[Child] = []
        self._is_ready = False
        self._stop_signals: list[int] = []
        self._crashes: Counter[Child] = Counter()
        self._probed_at = time.monotonic()
        # Callbacks run in reverse, so Redis stops last.
        cleanup.callback(stop_all, redis, grace_seconds=30)
        cleanup.callback(stop_all, [stage for stage in stages if stage.name != "gateway"], GRACE_SECONDS)
        cleanup.callback(launcher_stage.on_stop)
        cleanup.callback(self._launcher.stop)
        cleanup.callback(self._stop_gateways_now)

    def run(self) -> int:
        # From here on a signal is only noted: an exception could land in the middle of a fork.
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda number, _: self._stop_signals.append(number))
        signal_fd = signal_pipe([signal.SIGCHLD])
        while not self._stop_signals:
            if not self._tend_children():
                return 1
            if not self._is_ready and self._all_stages_joined():
                self._is_ready = True
                self._print_banner()
            self._wait_for_event(signal_fd)
        if self._is_ready:
            self._drain_gateways(signal_fd)
        return 0

    def _tend_children(self) -> bool:
        """False if a stage cannot start. It has then already said what is wrong."""
        self._replace_draining_gateways()
        self._launcher.tend(time.monotonic(), may_start_spare=self._is_ready and not self._stop_signals)
        own = self._launcher.failed_own_launch()
        if own and own.failure and not self._is_ready:
            if own.has_said_why:
                return False
            raise StartupError(own.failure.message)
        for child in self._children:
            exit_code = child.reap(time.monotonic())
            if exit_code == STARTUP_EXIT_CODE and not self._is_ready:
                return False
            if exit_code is not None:
                self._record_crash(child, exit_code)
            child.start_if_due(time.monotonic())
        for gateway in self._draining_gateways:
            gateway.reap(time.monotonic())
        self._draining_gateways = [gateway for gateway in self._draining_gateways if gateway.process]
        if time.monotonic() - self._probed_at >= CHECK_SECONDS:
            self._probed_at = time.monotonic()
            for child in [*self._children, *self._draining_gateways, *self._launcher.children]:
                child.kill_if_unresponsive()
        return True

    def _replace_draining_gateways(self) -> None:
        """A gateway that was sent SIGTERM accepts no more connections, so its successor cannot wait."""
        try:
            pids = list(map(int, os.read(self._drain_reader, 1 << 16).split()))
        except BlockingIOError:
            return
        for index, child in enumerate(self._children):
            if child.process and child.process.pid in pids:
                logger.info("A gateway is draining; starting its successor.")
                self._draining_gateways.append(child)
                self._children[index] = self._stage("gateway", next(self._successor_indices))

    def _drain_gateways(self, signal_fd: int) -> None:
        """Open requests need the other stages, so those are kept running meanwhile."""
        # Or new connections would queue, for no gateway to accept.
        self._listener.close()
        self._retire_gateways()
        deadline = time.monotonic() + self._settings.drain_timeout + GRACE_SECONDS
        # Ctrl-C, or a second signal, stops at once.
        while self._stop_signals == [signal.SIGTERM] and time.monotonic() < deadline:
            self._tend_children()
            if not self._draining_gateways:
                return
            self._wait_for_event(signal_fd)

    def _retire_gateways(self) -> None:
        gateways = [child for child in self._children if child.name == "gateway"]
        for gateway in gateways:
            self._children.remove(gateway)
            gateway.ask_to_stop()
        self._draining_gateways += gateways

    def _stop_gateways_now(self) -> None:
        # SIGTERM comes first, since SIGINT makes a process that is still importing print a traceback.
        self._retire_gateways()
        for gateway in self._draining_gateways:
            gateway.ask_to_stop(signal.SIGINT)
        stop_all(self._draining_gateways, GRACE_SECONDS)

    def _record_crash(self, child: Child, exit_code: int) -> None:
        self._crashes[child] += 1
        if not self._is_ready and self._crashes[child] >= MAX_CRASHES_BEFORE_READY:
            raise StartupError(f"The {child.name} {exit_text(exit_code)} each time that it was started.")
        logger.warning("The %s %s; restarting it.", child.name, exit_text(exit_code))

    def _wait_for_event(self, signal_fd: int) -> None:
        """For a signal or a gateway's drain, or until the loop's next turn is due."""
        timeout = max(0.0, self._probed_at + CHECK_SECONDS - time.monotonic())
        is_settled = (
            self._is_ready and self._launcher.is_ready and all(child.process for child in self._children)
        )
        # With an admin key, the broker's plan may change at any time.
        if self._settings.admin_key or not is_settled:
            timeout = min(timeout, _POLL_SECONDS)
        readable, _, _ = select.select([signal_fd, self._drain_reader], [], [], timeout)
        if signal_fd in readable:
            os.read(signal_fd, 4096)

    def _check_external_redis(self) -> None:
        if self._settings.redis_port:
            raise StartupError("--redis-port opens the private Redis, so it cannot go with --redis-url.")
        url = self._settings.required("redis_url")
        try:
            Store(url).ping()
        except Unavailable as error:
            raise StartupError(
                f"Cannot use the Redis at {without_password(url)}: {error.__cause__}"
            ) from error
        check_permissions(url)

    def _private_redis(self, data_folder: Path) -> Child:
        port = self._settings.redis_port
        if port:
            listen("127.0.0.1", port, "--redis-port").close()
        binary = private_redis.find_server()
        return Child(
            name=f"Redis (its log is {data_folder / 'redis.log'})",
            command=private_redis.server_command(binary, data_folder, self._redis_socket, port),
            environment=dict(os.environ),
            probes=RedisProbes(self._redis_socket),
            stall_timeout=self._settings.stall_timeout,
        )

    def _stages(self) -> list[Child]:
        counts = {
            "broker": 1,
            "tokenizer": self._settings.tokenizers,
            "detokenizer": self._settings.detokenizers,
            "gateway": self._settings.gateways,
        }
        return [self._stage(role, index) for role, total in counts.items() for index in range(total)]

    def _stage(self, role: str, index: int) -> Child:
        probes = StageProbes(self._socket_folder, f"{role}-{index}")
        command = [*stage_command(role), *probes.flags]
        pass_fds = []
        if role == "gateway":
            # The port stays open while a gateway restarts, so clients wait and are not refused.
            pass_fds = [self._listener.fileno(), self._drain_writer]
            command += [f"--listen-fd={self._listener.fileno()}", f"--drain-fd={self._drain_writer}"]
        return Child(
            name=role,
            command=command,
            environment=os.environ | self._settings.to_environment(),
            probes=probes,
            stall_timeout=self._settings.stall_timeout,
            pass_fds=pass_fds,
        )

    @property
    def _reachable_host(self) -> str:
        host: str = self._listener.getsockname()[0]
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)

    def _all_stages_joined(self) -> bool:
        connection = http.client.HTTPConnection(self._reachable_host, self._settings.port, timeout=0.2)
        try:
            connection.request("GET", "/v1/status", headers=auth_headers(self._settings.api_key))
            status = json.load(connection.getresponse())
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()
        # A worker is listed once for each of its ranks.
        joined = Counter(stage["role"] for stage in status["stages"] if not stage.get("rank"))
        expected = Counter(child.name for child in self._children if child.name in joined)
        if self._settings.admin_key and not self._launcher.has_plan:
            return False
        expected["worker"] = self._launcher.num_workers_expected
        # With every model deleted, or none that loads, the server is still needed to put one right.
        may_be_missing = [] if expected["worker"] else ["worker"]
        return status["missing"] in ([], may_be_missing) and joined >= expected

    def _print_banner(self) -> None:
        settings = self._settings
        host = self._reachable_host
        if self._listener.family == socket.AF_INET6:
            host = f"[{host}]"
        url = f"http://{host}:{settings.port}"
        if self._files and self._files.has_chat_template():
            route = "chat/completions"
            body = '"messages": [{"role": "user", "content": "Hello!"}]'
        else:
            route = "completions"
            body = '"prompt": "Once upon a time"'
        redis = without_password(settings.required("redis_url"))
        if settings.log_format == "json":
            logger.info("Tokenline is serving %s at %s; Redis: %s", settings.model, url, redis)
            return
        key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
        grpc = f"{host}:{settings.grpc_port}" if settings.grpc_port else "off"
        print(
            f"\nTokenline is serving {settings.model_name} at {url}\n"
            f"gRPC: {grpc}\n"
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
