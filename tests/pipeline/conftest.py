import pytest

from tests.support.streams import Streams


@pytest.fixture(scope="session")
def streams(server):
    return Streams(server.url)
