"""Real servers for tests to talk to. Only processes started here are ever signalled."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import redis

from tests.support import hashed_models, step_gate
from tests.support.ports import free_port
from tests.support.waiting import wait_until
from tokenline import Client
from tokenline.runtime.subprocesses import die_with_parent
from tokenline.supervisor import private_redis

ROOT = Path(__file__).parents[2]
TOY_WORKER = "tests.support.toy_worker"
GATED_WORKER = "tests.support.gated_worker"
# A test run fills this in, so that its processes leave nothing in the user's cache or in /dev/shm.
STORAGE_ENVIRONMENT = {}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def accepts(port, host="127.0.0.1"):
    try:
        socket.create_connection((host, port)).close()
    except ConnectionError:
        return False
    return True


def clean_environment(**extra):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TOKENLINE_")}
    # Or each of hundreds of processes would compile the sources again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment | STORAGE_ENVIRONMENT | extra


def gated_environment(gate):
    """For processes that may run a worker from this folder."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return clean_environment(PYTHONPATH=path, **{step_gate.VARIABLE: str(gate.path)})


def flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def tokenline(*arguments, **options):
    command = [sys.executable, "-m", "tokenline", *map(str, arguments)]
    options = {"env": clean_environment(), "timeout": 120, **options}
    return subprocess.run(command, capture_output=True, text=True, **options)


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class RedisServer:
    def __init__(self, folder, durable=False):
        self.folder = folder
        self.durable = durable
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, decode_responses=True, protocol=2)

    def start(self):
        command = [private_redis.find_server(), "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--dir", str(self.folder), "--save", "", "--appendonly", "yes" if self.durable else "no"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=die_with_parent())
        wait_until(self._answers)
        return self

    def kill(self):
        """It comes back with whatever was last saved."""
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.RedisError):
            return self.client.ping()

    __enter__ = start

    def __exit__(self, *details):
        self.kill()


class Stages:
    """Processes started one by one, as on a cluster."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.settings = settings
        self.processes = {}
        self.url = f"http://127.0.0.1:{settings['port']}"
        self.steps = step_gate.StepGate(folder / "steps")

    def start(self, module, name=None, prefix=(), cwd=None, **overrides):
        name = name or module
        command = [*prefix, sys.executable, "-m", module, *flags(**self.settings | overrides)]
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                env=gated_environment(self.steps),
                cwd=cwd,
                preexec_fn=die_with_parent(),
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_until_ready(self):
        def ready():
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{self.url}/health").is_success

        wait_until(ready, 120, "the stages to be ready")

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for name, process in self.processes.items():
            process.kill()
            process.wait()
            print(self.log(name), end="", file=sys.stderr)


class Server:
    """`tokenline serve`, as it is."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.settings = {
            "port": free_port(),
            "data_dir": folder / "data",
            "threads": 1,
            "grpc_port": 0,
            # It would import torch again for every server.
            "spare_worker": False,
            **settings,
        }
        self.model = str(self.settings["model"])
        self.url = f"http://127.0.0.1:{self.settings['port']}"
        self.http = httpx2.Client(base_url=self.url, timeout=90)
        self.client = Client(self.url, api_key=self.settings.get("api_key", "").partition(",")[0])
        self.program = [sys.executable, "-m", "tokenline"]
        self.environment = clean_environment()

    def launch(self):
        with (self.folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                [*self.program, "serve", *flags(**self.settings)],
                stdout=log,
                stderr=log,
                env=self.environment,
                preexec_fn=die_with_parent(),
            )
        return self

    def start(self):
        self.launch()
        wait_until(lambda: "is serving" in self.log or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log
        self.redis_url = re.search(r"Redis: ([^\s\"]+)", self.log)[1]
        self.redis = redis.Redis.from_url(
            self.redis_url, decode_responses=True, protocol=2, socket_timeout=90
        )
        self._roles = sorted(stage["role"] for stage in self.stages())
        return self

    __enter__ = start

    def __exit__(self, *details):
        # SIGTERM would wait for any stream that a test has left open.
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)
        print(self.log)

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stages(self, role=None):
        return [stage for stage in self.client.status()["stages"] if role in (None, stage["role"])]

    def pid(self, role, rank=0):
        if role == "redis":
            return self.redis.info()["process_id"]
        stages = [stage for stage in self.stages(role) if stage.get("rank", 0) == rank]
        return max(stages, key=lambda stage: stage.get("running", 0))["pid"]

    def child(self, pid):
        """Fails for a process that this server did not start."""
        (child,) = [child for child in self.children() if child.pid == pid]
        return child

    def signal(self, pid, number=signal.SIGKILL):
        self.child(pid).send_signal(number)

    def spare(self):
        """The spare worker's process, once it is waiting."""
        ready_file = Path(self.redis_url.removeprefix("unix://")).with_name("spare.ready")

        def find():
            workers = {stage["pid"] for stage in self.stages("worker")}
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children():
                    if "--spare" in child.cmdline() and child.pid not in workers and ready_file.exists():
                        return child

        return wait_until(find, 120, "a spare worker")

    def without_restarts(self):
        """A context in which the supervisor is frozen, so that what dies stays dead."""
        return frozen(self.process)

    def attempts(self, request_ids):
        """The attempt that each request is on, if any."""
        return {
            request_id: self.redis.hget(f"tokenline:request:{request_id}", "attempt")
            for request_id in request_ids
        }

    def recovered_since(self, old_attempts):
        """The requests that are on another attempt by now."""
        attempts = self.attempts(old_attempts)
        return {
            request_id
            for request_id, attempt in attempts.items()
            if attempt and attempt != old_attempts[request_id]
        }

    def wait_until_recovered(self, old_attempts):
        """Hold the steps meanwhile: a request that has ended is on no attempt."""
        wait_until(lambda: self.recovered_since(old_attempts) == set(old_attempts), what="new attempts")

    def log_length(self, request_id):
        return self.redis.xlen(f"tokenline:events:{request_id}")

    def wait_until_whole(self):
        def every_stage_is_up():
            status = self.client.status()
            try:
                alive = {
                    child.pid for child in self.children() if child.status() not in ("stopped", "zombie")
                }
            except psutil.NoSuchProcess:
                return False
            roles = sorted(stage["role"] for stage in status["stages"])
            are_alive = all(stage["pid"] in alive for stage in status["stages"])
            return status["ready"] and are_alive and roles == self._roles

        wait_until(every_stage_is_up, 120, "every stage to be up")

    def wait_until_idle(self):
        def idle():
            gauges = ("running", "waiting", "kv_tokens_used")
            return not any(worker[gauge] for worker in self.stages("worker") for gauge in gauges)

        wait_until(idle, what="the workers to be idle")

    def wait_for_sequences(self, count):
        """Until the workers have this many between them, running or waiting.

        The status lags by a heartbeat. If an earlier test may have left this count, wait until idle first.
        """

        def num_sequences():
            leaders = [worker for worker in self.stages("worker") if worker["rank"] == 0]
            return sum(worker["running"] + worker["waiting"] for worker in leaders)

        wait_until(lambda: num_sequences() == count, what=f"the workers to have {count} sequences")


class GatedServer(Server):
    """With real workers, whose steps a test can hold through `steps`."""

    worker_module = GATED_WORKER

    def __init__(self, folder, **settings):
        super().__init__(folder, **settings)
        self.steps = step_gate.StepGate(folder / "steps")
        self.program = [sys.executable, "-m", "tests.support.serve", self.worker_module]
        self.environment = gated_environment(self.steps)


class ToyServer(GatedServer):
    """With toy workers, which start at once. For tests of everything but the model."""

    worker_module = TOY_WORKER

    def __init__(self, folder, **settings):
        super().__init__(folder, model=hashed_models.write_model(folder / "toy-model", "llama"), **settings)

    def __exit__(self, *details):
        """Kills the stages, which would wait half a second to say goodbye to a broker that has gone."""
        children = self.children() if self.process.poll() is None else []
        self.process.send_signal(signal.SIGINT)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.wait(60)
        print(self.log)
