import pytest

from tests.support.streams import ResumingReader


class Streams:
    """Seeded sampled streams, long enough to be still running when a test strikes."""

    def __init__(self, url):
        options = {
            "max_tokens": 900,
            "ignore_eos": True,
            "logprobs": 1,
            "frequency_penalty": 0.2,
            "top_p": 0.95,
        }
        self.bodies = [
            options | {"prompt": "Hi" * (1 + 20 * seed), "seed": seed, "n": 1 + seed % 2} for seed in range(3)
        ]
        self.unbroken = [ResumingReader(url, body).result() for body in self.bodies]

    def begin(self, url, events=20):
        self.readers = [ResumingReader(url, body) for body in self.bodies]
        for reader in self.readers:
            reader.wait_for(events)

    def are_running(self):
        return not any(reader.done for reader in self.readers)

    def assert_unchanged(self):
        assert [reader.result() for reader in self.readers] == self.unbroken


@pytest.fixture(scope="session")
def streams(server):
    return Streams(server.url)
