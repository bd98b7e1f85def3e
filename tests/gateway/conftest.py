import asyncio

import pytest

from tests.support.asgi import InProcessClient
from tests.support.processes import Server, ToyServer, free_port


@pytest.fixture(scope="session")
def app():
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield InProcessClient(runner)


@pytest.fixture(scope="session")
def small_cache_server(tmp_path_factory):
    """A toy worker whose cache keeps replies short. A test that kills a stage waits for its return."""
    settings = {"kv_cache_tokens": 256, "pause_after": 1, "grpc_port": free_port()}
    with ToyServer(tmp_path_factory.mktemp("small-cache"), **settings) as running:
        yield running


@pytest.fixture(scope="session")
def short_context_server(tiny_model, tmp_path_factory):
    """The real worker, so that odd values reach the real sampler."""
    with Server(tmp_path_factory.mktemp("short-context"), model=tiny_model, max_total_tokens=40) as running:
        yield running
