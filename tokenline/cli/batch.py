"""`tokenline batch`: runs a file of requests, and picks up where it was interrupted."""

import argparse
import asyncio
import sys
from collections.abc import Iterator

import httpx2
from tqdm import tqdm

from tokenline.cli.batch_input import Line, read_lines
from tokenline.cli.batch_output import Results
from tokenline.client.calls import (
    LIMITS,
    TIMEOUT,
    TRANSIENT,
    RetryPolicy,
    call_options,
    content_of,
    default_url,
    key_headers,
)
from tokenline.client.clients import Client
from tokenline.errors import InvalidRequest, Overloaded, TokenlineError
from tokenline.protocol.request import BACKGROUND_PRIORITY

_PATIENCE_SECONDS = 60.0


def run(flags: argparse.Namespace) -> int:
    lines, url = read_lines(flags.input), flags.url or default_url()
    if not lines:
        raise InvalidRequest(f"{flags.input} has no requests.")
    if flags.output.exists() and not flags.output.is_file():
        raise InvalidRequest(f"--output must be a file, which {flags.output} is not.")
    with Client(url, 0, flags.api_key) as probe:
        probe.status()
    try:
        results = Results(flags.output)
        runner = Runner(url, flags.api_key, lines, results)
        asyncio.run(runner.run(flags.concurrency))
        results.finish(lines)
    except OSError as error:
        raise TokenlineError(f"Cannot write {flags.output}: {error.strerror}.") from error
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        raise
    print(
        f"{len(lines) - runner.failed} of {len(lines)} succeeded ({runner.skipped} in earlier runs); "
        f"results are in {flags.output}",
        file=sys.stderr,
    )
    return 1 if runner.failed else 0


class Runner:
    def __init__(self, url: str, api_key: str | None, lines: list[Line], results: Results) -> None:
        self._url = url
        self._headers = key_headers(api_key)
        self._results = results
        self._todo = [line for line in lines if not results.has(line)]
        self.skipped = len(lines) - len(self._todo)
        self.failed = 0

    async def run(self, concurrency: int) -> None:
        total, pending = self.skipped + len(self._todo), iter(self._todo)
        interval = 0.2 if sys.stderr.isatty() else 5
        with tqdm(total=total, initial=self.skipped, unit="request", mininterval=interval) as progress:
            async with httpx2.AsyncClient(
                base_url=self._url, headers=self._headers, timeout=TIMEOUT, limits=LIMITS
            ) as http:
                await asyncio.gather(*(self._work(http, pending, progress) for _ in range(concurrency)))

    async def _work(self, http: httpx2.AsyncClient, pending: Iterator[Line], progress: tqdm) -> None:
        for line in pending:
            error: TokenlineError | None = line.problem
            if error is None:
                response = await self._post(http, line)
                try:
                    body = content_of(response)
                    self._results.add_reply(line, response.headers["x-request-id"], body)
                except TokenlineError as refusal:
                    error = refusal
            if error:
                self.failed += 1
                self._results.add_error(line, error)
                progress.write(f"Line {line.number}: {error}", file=sys.stderr)
            progress.update()

    async def _post(self, http: httpx2.AsyncClient, line: Line) -> httpx2.Response:
        """Raises, and so ends the run, only when the server stays away."""
        body = {"priority": BACKGROUND_PRIORITY, **(line.body or {}), "stream": False}
        options = call_options(
            "POST", line.route, body | {"idempotency_key": f"{self._results.run_key}-{line.key}"}
        )
        patience = RetryPolicy(_PATIENCE_SECONDS, self._url)
        while True:
            try:
                try:
                    response = await http.request(**options)
                except httpx2.ReadTimeout:
                    # A long reply is no fault while the server is well; the key attaches again.
                    content_of(await http.get("/v1/status"))
                    patience.reset()
                    continue
                if response.status_code in (429, 502, 503):
                    content_of(response)
                return response
            except TRANSIENT as error:
                if isinstance(error, Overloaded):
                    patience.reset()
                await asyncio.sleep(max(0.5, patience.delay_after(error)))
