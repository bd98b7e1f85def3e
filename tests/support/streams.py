"""Reads SSE as strictly as the pickiest client does."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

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
    """Follows a streamed completion to its end, sending the POST again after any break."""

    def __init__(self, url, body):
        super().__init__(daemon=True)
        self.url, self.body = url, body | {"stream": True}
        self.choices, self.numbers = [], []
        self.request_id = self.error = None
        self.done = False
        self.start()

    def run(self):
        deadline = time.monotonic() + 120
        while not (self.done or self.error) and time.monotonic() < deadline:
            try:
                self._read()
            except httpx2.TransportError:
                time.sleep(0.05)

    def _read(self):
        headers = {"last-event-id": f"{self.request_id}:{self.numbers[-1]}"} if self.numbers else {}
        url = f"{self.url}/v1/completions"
        with httpx2.stream("POST", url, json=self.body, headers=headers, timeout=60) as response:
            if response.status_code == 503:
                return time.sleep(0.05)
            if response.status_code != 200:
                self.error = json.loads(response.read())["error"]
                return
            for event_id, data in frames(response):
                if data == "[DONE]":
                    self.done = True
                elif error := json.loads(data).get("error"):
                    self.error = error if event_id or error["code"] != "unavailable" else None
                else:
                    self.request_id, number = event_id.split(":")
                    self.numbers.append(int(number))
                    self.choices += json.loads(data)["choices"]

    def wait_for(self, count):
        wait_until(lambda: len(self.choices) >= count or self.error)
        assert not self.error

    def result(self):
        self.join()
        assert self.done, self.error
        assert self.numbers == list(range(2, 2 + len(self.numbers)))
        return self.choices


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
