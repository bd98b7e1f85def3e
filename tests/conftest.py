import tempfile
from pathlib import Path

import pytest

from tests.support import hashed_models
from tests.support.clocked_store import ClockedStore
from tests.support.processes import STORAGE_ENVIRONMENT, GatedServer, RedisServer, ToyServer, free_port
from tests.support.scripted_server import ScriptedServer


@pytest.fixture(scope="session", autouse=True)
def storage(tmp_path_factory):
    """The folders that workers keep their weights and KV caches in."""
    weights = tmp_path_factory.mktemp("weight-store")
    with tempfile.TemporaryDirectory(prefix="pytest-", dir="/dev/shm") as kv_caches:
        STORAGE_ENVIRONMENT.update(TOKENLINE_WEIGHT_STORE_DIR=str(weights), TOKENLINE_KV_CACHE_DIR=kv_caches)
        yield


@pytest.fixture
def memory_folder():
    with tempfile.TemporaryDirectory(prefix="pytest-", dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    # This imports torch and Transformers, which takes seconds that most tests need not spend.
    from tests.support import checkpoints

    return checkpoints.chat_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def hashed_model(tmp_path_factory):
    """The toy worker's model. A real worker can load it too, and it is made without torch."""
    return hashed_models.write_model(tmp_path_factory.mktemp("hashed"), "llama")


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    redis_server.client.flushall()
    return redis_server.url


@pytest.fixture
def store(redis_url, redis_server):
    return ClockedStore(redis_url, redis_server.client)


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """For tests that leave its processes alone."""
    with GatedServer(
        tmp_path_factory.mktemp("server"), model=tiny_model, pause_after=1, grpc_port=free_port()
    ) as running:
        yield running


@pytest.fixture(scope="session")
def toy_server(tmp_path_factory):
    """For tests that leave its processes alone, and need no real model."""
    with ToyServer(tmp_path_factory.mktemp("toy")) as running:
        yield running


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    """For tests that leave its processes alone. Call `script` first."""
    with ScriptedServer(tmp_path_factory.mktemp("scripted"), served_model_name="scripted,alias") as running:
        yield running
