"""`tokenline batch`: runs a file of requests, and resumes where it was interrupted."""

import argparse
import asyncio
import sys
from collections.abc import Iterator

import httpx2
from tqdm import tqdm

from tokenline.cli.batch_input import BatchRequest, read_requests
from tokenline.cli.batch_output import ResultsFile
from tokenline.client.calls import LIMITS, TIMEOUT, auth_headers, call_options, default_url, json_or_raise
from tokenline.client.clients import Client
from tokenline.client.retry import TRANSIENT_ERRORS, RetryPolicy
from tokenline.errors import InvalidRequest, Overloaded, TokenlineError
from tokenline.protocol.request import BACKGROUND_PRIORITY

_RETRY_TIMEOUT_SECONDS = 60.0
_MIN_RETRY_DELAY_SECONDS = 0.5


def run(flags: argparse.Namespace) -> int:
    requests = read_requests(flags.input)
    if not requests:
        raise InvalidRequest(f"{flags.input} has no requests.")
    if flags.output.exists() and not flags.output.is_file():
        raise InvalidRequest(f"--output must be a file, which {flags.output} is not.")
    url = flags.url or default_url()
    with Client(url, patience=0, api_key=flags.api_key) as probe:
        probe.status()
    try:
        results = ResultsFile(flags.output)
        runner = BatchRunner(url, flags.api_key, requests, results)
        asyncio.run(runner.run(flags.concurrency))
        results.finish(requests)
    except OSError as error:
        raise TokenlineError(f"Cannot write {flags.output}: {error.strerror}.") from error
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        raise
    num_succeeded = len(requests) - runner.num_failed
    print(
        f"{num_succeeded} of {len(requests)} succeeded ({runner.num_skipped} in earlier runs); "
        f"results are in {flags.output}",
        file=sys.stderr,
    )
    return 1 if runner.num_failed else 0


class BatchRunner:
    def __init__(
        self, url: str, api_key: str | None, requests: list[BatchRequest], results: ResultsFile
    ) -> None:
        self._url = url
        self._headers = auth_headers(api_key)
        self._results = results
        self._remaining = [request for request in requests if not results.has(request)]
        self.num_skipped = len(requests) - len(self._remaining)
        self.num_failed = 0

    async def run(self, concurrency: int) -> None:
        total = self.num_skipped + len(self._remaining)
        # Shared by all the tasks, so that each request goes to whichever is free first.
        pending = iter(self._remaining)
        interval = 0.2 if sys.stderr.isatty() else 5
        with tqdm(total=total, initial=self.num_skipped, unit="request", mininterval=interval) as progress:
            async with httpx2.AsyncClient(
                base_url=self._url, headers=self._headers, timeout=TIMEOUT, limits=LIMITS
            ) as http:
                await asyncio.gather(*(self._run_each(http, pending, progress) for _ in range(concurrency)))

    async def _run_each(
        self, http: httpx2.AsyncClient, pending: Iterator[BatchRequest], progress: tqdm
    ) -> None:
        for request in pending:
            error = request.error or await self._run_one(http, request)
            if error:
                self.num_failed += 1
                self._results.add_error(request, error)
                progress.write(f"{request.place}: {error}", file=sys.stderr)
            progress.update()

    async def _run_one(self, http: httpx2.AsyncClient, request: BatchRequest) -> TokenlineError | None:
        """Records the reply, or returns the server's error."""
        response = await self._post(http, request)
        try:
            body = json_or_raise(response)
        except TokenlineError as error:
            return error
        self._results.add_reply(request, response.headers["x-request-id"], body)
        return None

    async def _post(self, http: httpx2.AsyncClient, request: BatchRequest) -> httpx2.Response:
        """Raises, and so ends the run, only when the server stays unreachable."""
        body = {
            "priority": BACKGROUND_PRIORITY,
            **(request.body or {}),
            "stream": False,
            "idempotency_key": f"{self._results.run_key}-{request.key}",
        }
        options = call_options("POST", request.route, body)
        retry_policy = RetryPolicy(_RETRY_TIMEOUT_SECONDS, self._url)
        while True:
            try:
                try:
                    response = await http.request(**options)
                except httpx2.ReadTimeout:
                    # A slow reply is fine while the server is up. The same key joins the running request.
                    json_or_raise(await http.get("/v1/status"))
                    retry_policy.reset()
                    continue
                if response.status_code in (429, 502, 503):
                    json_or_raise(response)
                return response
            except TRANSIENT_ERRORS as error:
                if isinstance(error, Overloaded):
                    retry_policy.reset()
                await asyncio.sleep(max(_MIN_RETRY_DELAY_SECONDS, retry_policy.delay_after(error)))
