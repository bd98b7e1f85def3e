"""Reads SSE as strictly as the pickiest client does."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2

from tests.support.waiting import wait_until


def frames(response):
    """Yields (id, data) for each whole event."""
    event_id = data = None
    for line in response.iter_lines():
        assert line.isascii()
        if line.startswith("id: "):
            event_id = line[4:]
        elif line.startswith("data: "):
            assert data is None, "an event must have one data line"
            data = line[6:]
        elif not line.startswith(":"):
            assert line == "" and data is not None, "a blank line must end an event that has data"
            yield event_id, data
            event_id = data = None


def chunks(server, route, body):
    with server.http.stream("POST", route, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        *lines, last = [data for _, data in frames(response)]
    assert last == "[DONE]"
    return list(map(json.loads, lines))


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class ResumingReader(threading.Thread):
    """Reads a streamed completion to its end, sending the POST again after any break."""

    def __init__(self, url, body):
        super().__init__(daemon=True)
        self.url = url
        self.body = body | {"stream": True}
        self.choices = []
        self.event_numbers = []
        self.num_connections = 0
        # Known once the request has been tokenized and accepted.
        self.request_id = None
        self.error = None
        self.done = False
        self.start()

    def run(self):
        deadline = time.monotonic() + 300
        while not (self.done or self.error) and time.monotonic() < deadline:
            try:
                self._read()
            except httpx2.TransportError:
                time.sleep(0.05)

    def _read(self):
        last_number = self.event_numbers[-1] if self.event_numbers else 1
        headers = {"last-event-id": f"{self.request_id}:{last_number}"} if self.request_id else {}
        url = f"{self.url}/v1/completions"
        with httpx2.stream("POST", url, json=self.body, headers=headers, timeout=60) as response:
            if response.status_code == 503:
                time.sleep(0.05)
                return
            if response.status_code != 200:
                self.error = json.loads(response.read())["error"]
                return
            self.num_connections += 1
            self.request_id = response.headers["x-request-id"]
            for event_id, data in frames(response):
                self._on_event(event_id, data)

    def _on_event(self, event_id, data):
        if data == "[DONE]":
            self.done = True
            return
        chunk = json.loads(data)
        if "error" not in chunk:
            request_id, number = event_id.split(":")
            assert request_id == self.request_id
            self.event_numbers.append(int(number))
            self.choices += chunk["choices"]
        # An `unavailable` with no id is the gateway's failure, not the request's.
        elif event_id or chunk["error"]["code"] != "unavailable":
            self.error = chunk["error"]

    def result(self):
        self.join()
        assert self.done, self.error
        assert self.event_numbers == list(range(2, 2 + len(self.event_numbers)))
        return self.choices


class Streams:
    """Seeded, sampled streams, and what they give when nothing goes wrong.

    with streams.midway(server):
        server.signal(server.pid("worker"))
    streams.assert_unchanged()
    """

    NUM_SEQUENCES = 4

    def __init__(self, reference_server, models=()):
        """`models` names the model or adapter of each of the three requests."""
        options = {
            "max_tokens": 80,
            "ignore_eos": True,
            "logprobs": 1,
            "frequency_penalty": 0.2,
            "top_p": 0.95,
        }
        self.bodies = [
            options | {"prompt": "Hi", "seed": 0},
            options | {"prompt": "Hi" * 21, "seed": 1, "n": 2},
            options | {"prompt": "Hi" * 41, "seed": 2},
        ]
        for body, model in zip(self.bodies, models, strict=False):
            body["model"] = model
        self.unbroken = [ResumingReader(reference_server.url, body).result() for body in self.bodies]

    @property
    def request_ids(self):
        return [reader.request_id for reader in self.readers]

    def start(self, server):
        self.readers = [ResumingReader(server.url, body) for body in self.bodies]

    @contextmanager
    def midway(self, server):
        """Throughout the block each stream has begun and none has ended, as the workers' steps are held."""
        with server.steps.held():
            self.start(server)
            wait_until(lambda: self._errors() or all(self.request_ids), what="the requests to be accepted")
            self.advance(server)
            yield
            assert not any(reader.done for reader in self.readers), "a stream ended with the steps held"

    def advance(self, server, num_tokens=4):
        """Allows one step at a time, until every reader has this many more tokens."""
        targets = [(reader, len(reader.choices) + num_tokens) for reader in self.readers]
        while any(len(reader.choices) < target for reader, target in targets):
            assert not self._errors()
            assert not any(reader.done for reader in self.readers), "one stream ended before another began"
            self._step(server)

    def assert_unchanged(self):
        assert [reader.result() for reader in self.readers] == self.unbroken

    def _step(self, server):
        """Waits for the step's tokens, so as not to run ahead of the readers. It may have none for them."""
        received = self._num_received()
        server.steps.allow(1)
        deadline = time.monotonic() + 1
        wait_until(lambda: self._num_received() > received or time.monotonic() > deadline)

    def _num_received(self):
        return sum(len(reader.choices) for reader in self.readers)

    def _errors(self):
        return [reader.error for reader in self.readers if reader.error]
