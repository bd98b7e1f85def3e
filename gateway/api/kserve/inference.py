"""Runs a call's rows through the pipeline, whichever transport it came by."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from gateway.api.kserve.inputs import Call, rows_of
from gateway.api.kserve.models import Model, Models
from gateway.api.kserve.outputs import Reply, Responder
from gateway.callers import caller
from gateway.request_service import RequestService, Submission
from gateway.streaming.subscription import Subscription
from tokenline.errors import InvalidRequest, TokenlineError
from tokenline.protocol.events import Event


class Statistics:
    """Of this gateway. `queue` runs to the first token, and `compute_infer` from there."""

    _NAMES = (
        "success",
        "fail",
        "queue",
        "compute_input",
        "compute_infer",
        "compute_output",
        "cache_hit",
        "cache_miss",
    )

    def __init__(self) -> None:
        self._durations = {name: {"count": 0, "ns": 0} for name in self._NAMES}
        self._rows = self._last = 0

    def record(self, rows: int, started: int, first_token: int | None, succeeded: bool) -> None:
        now = time.monotonic_ns()
        split = first_token or now
        spent = {"success": now - started, "queue": split - started, "compute_infer": now - split}
        spent |= {"compute_input": 0, "compute_output": 0}
        for name, nanoseconds in spent.items() if succeeded else [("fail", now - started)]:
            self._durations[name]["count"] += 1
            self._durations[name]["ns"] += nanoseconds
        self._rows, self._last = self._rows + rows * succeeded, int(1000 * time.time())

    def report(self, model: Model) -> dict[str, Any]:
        counts = {"inference_count": self._rows, "execution_count": self._durations["success"]["count"]}
        return {
            "name": model.name,
            "version": "1",
            "last_inference": self._last,
            **counts,
            "inference_stats": self._durations,
        }


@dataclass(eq=False)
class Running:
    """A call under the id that its client chose, which other clients may have chosen too."""

    connection: object
    request_ids: list[str] = field(default_factory=list)
    stopped: bool = False


class Inference:
    def __init__(self, desk: RequestService) -> None:
        self.desk = desk
        self.models = Models(desk.settings.model)
        self.statistics: defaultdict[str, Statistics] = defaultdict(Statistics)
        # By tenant and id.
        self._running: dict[tuple[str, str], list[Running]] = {}
        self._cancellations: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return not self.desk.cluster.status.missing

    def server_metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "generate", "model_configuration", "statistics"]
        return {"name": "tokenline", "version": version("tokenline"), "extensions": extensions}

    def report(self, name: str, model_version: str) -> dict[str, Any]:
        models = [self.models.find(name, model_version)] if name else self.models.by_name.values()
        return {"model_stats": [self.statistics[model.name].report(model) for model in models]}

    def index(self) -> list[dict[str, str]]:
        state = "READY" if self.ready else "UNAVAILABLE"
        return [{"name": name, "version": "1", "state": state} for name in self.models.by_name]

    async def run(self, call: Call, many: bool, running: Running) -> AsyncGenerator[Reply, None]:
        """A call that fails or is abandoned cancels its rows, since nothing could resume it."""
        if call.asks_to_stop:
            await self._stop(call, running.connection)
            yield Reply([], final=True)
            return
        started, first_token, finished = time.monotonic_ns(), None, False
        followers: list[Subscription] = []
        readers: list[asyncio.Task[None]] = []
        events: asyncio.Queue[tuple[int, Event] | TokenlineError] = asyncio.Queue(64)
        name = caller.get().tenant, call.id
        self._running.setdefault(name, []).append(running)
        try:
            rows = rows_of(call, self.desk.settings.model)
            for index, row in enumerate(rows):
                followers.append(await self.desk.submit(Submission(row.request)))
                running.request_ids.append(followers[-1].request_id)
                readers.append(asyncio.create_task(_read(index, followers[-1], events)))
            if running.stopped:
                await self._cancel(running.request_ids)
            responder = Responder(call, rows, many)
            while not finished:
                if isinstance(item := await events.get(), TokenlineError):
                    raise item
                first_token = first_token or (None if item[1]["type"] == "accepted" else time.monotonic_ns())
                replies, finished = responder.take(*item), responder.done
                for reply in replies:
                    yield reply
        finally:
            for reader, follower in zip(readers, followers, strict=True):
                reader.cancel()
                self.desk.feed.unfollow(follower)
            self._running[name].remove(running)
            if not self._running[name]:
                del self._running[name]
            self.statistics[call.model.name].record(len(followers), started, first_token, finished)
            if not finished:
                # In a task of its own, since this one may be being cancelled.
                self._cancellations.add(task := asyncio.create_task(self._cancel(running.request_ids)))
                task.add_done_callback(self._cancellations.discard)

    async def once(self, call: Call, running: Running) -> Reply:
        (reply,) = [reply async for reply in self.run(call, False, running)]
        return reply

    async def _stop(self, call: Call, connection: object) -> None:
        if not call.id:
            raise InvalidRequest("A stop request needs the id of the request to stop.", "id")
        everyone = self._running.get((caller.get().tenant, call.id), [])
        own = [running for running in everyone if running.connection == connection]
        if not own and len(everyone) > 1:
            raise InvalidRequest(
                "Several clients use this id; send the stop on the request's own connection.", "id"
            )
        for running in own or list(everyone):
            running.stopped = True
            await self._cancel(running.request_ids)

    async def _cancel(self, request_ids: list[str]) -> None:
        for request_id in list(request_ids):
            # One that cannot be cancelled now has no reader, and so pauses.
            with suppress(TokenlineError):
                await self.desk.cancel(request_id)


async def _read(
    index: int, follower: Subscription, events: "asyncio.Queue[tuple[int, Event] | TokenlineError]"
) -> None:
    try:
        while True:
            for _, data in await follower.next_events():
                await events.put((index, event := json.loads(data)))
                if event["type"] in ("done", "error"):
                    return
    except TokenlineError as error:
        await events.put(error)
