import pytest

from tests.support import checkpoints
from tests.support.processes import GatedServer, RedisServer, free_port


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return checkpoints.chat_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    redis_server.client.flushall()
    return redis_server.url


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """For tests that leave its processes alone."""
    with GatedServer(
        tmp_path_factory.mktemp("server"), model=tiny_model, pause_after=1, grpc_port=free_port()
    ) as running:
        yield running
