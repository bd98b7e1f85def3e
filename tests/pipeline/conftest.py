import pytest

from tests.support.streams import Streams


@pytest.fixture(scope="session")
def toy_streams(toy_server):
    return Streams(toy_server)


@pytest.fixture(scope="session")
def real_streams(server):
    """As a single real worker gives them on the tiny model."""
    return Streams(server)
