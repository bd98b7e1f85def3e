"""Runs an inference request's rows through the pipeline, whichever transport it came by."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from gateway.api.kserve.inputs import split_batch
from gateway.api.kserve.messages import InferRequest, InferResponse
from gateway.api.kserve.models import ModelRepository
from gateway.api.kserve.outputs import ResponseBuilder
from gateway.api.kserve.statistics import InferTimer, ModelStatistics
from gateway.auth import current_caller
from gateway.request_service import RequestService, Submission
from gateway.streaming.subscription import Subscription
from tokenline.errors import InvalidRequest, TokenlineError
from tokenline.protocol.events import Event

_MAX_QUEUED_EVENTS = 64


@dataclass(eq=False)
class InferContext:
    """What a stop request needs in order to find an inference in progress, and to cancel it."""

    # Tells apart clients that chose the same id.
    connection: object
    # One for each row that has been submitted.
    request_ids: list[str] = field(default_factory=list)
    stop_requested: bool = False


class _MergedLogs:
    """The events of a batch's rows, as they come."""

    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._queue: asyncio.Queue[tuple[int, Event] | TokenlineError] = asyncio.Queue(_MAX_QUEUED_EVENTS)

    def add_row(self, subscription: Subscription) -> None:
        row_index = len(self._subscriptions)
        self._subscriptions.append(subscription)
        self._tasks.append(asyncio.create_task(self._read(row_index, subscription)))

    async def next_event(self) -> tuple[int, Event]:
        """With the index of its row."""
        item = await self._queue.get()
        if isinstance(item, TokenlineError):
            raise item
        return item

    def close(self) -> None:
        for task, subscription in zip(self._tasks, self._subscriptions, strict=True):
            task.cancel()
            subscription.close()

    async def _read(self, row_index: int, subscription: Subscription) -> None:
        try:
            while True:
                for _, data in await subscription.next_events():
                    event = json.loads(data)
                    await self._queue.put((row_index, event))
                    if event["type"] in ("done", "error"):
                        return
        except TokenlineError as error:
            await self._queue.put(error)


class InferenceService:
    def __init__(self, service: RequestService) -> None:
        self.models = ModelRepository(service.settings.model)
        # By model name.
        self.statistics: defaultdict[str, ModelStatistics] = defaultdict(ModelStatistics)
        self._service = service
        # By tenant and the id that the client chose.
        self._in_progress: dict[tuple[str, str], list[InferContext]] = {}
        self._cancel_tasks: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return not self._service.broker.cluster_status.missing

    def server_metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "generate", "model_configuration", "statistics"]
        return {"name": "tokenline", "version": version("tokenline"), "extensions": extensions}

    def model_statistics(self, name: str = "", model_version: str = "") -> dict[str, Any]:
        """With no name, of every model."""
        models = [self.models.find(name, model_version)] if name else self.models.by_name.values()
        return {"model_stats": [self.statistics[model.name].report(model.name) for model in models]}

    def repository_index(self) -> list[dict[str, str]]:
        state = "READY" if self.ready else "UNAVAILABLE"
        return [{"name": name, "version": "1", "state": state} for name in self.models.by_name]

    async def infer(self, infer: InferRequest, context: InferContext) -> InferResponse:
        (response,) = [response async for response in self.stream_infer(infer, context, can_stream=False)]
        return response

    async def stream_infer(
        self, infer: InferRequest, context: InferContext, can_stream: bool = True
    ) -> AsyncGenerator[InferResponse, None]:
        """An inference that fails or is abandoned cancels its rows, since nothing could resume it."""
        if infer.is_stop_request:
            await self._stop(infer.id, context.connection)
            yield InferResponse([], final=True)
            return
        timer = InferTimer()
        logs = _MergedLogs()
        finished = False
        try:
            with self._stoppable(infer.id, context):
                rows = split_batch(infer, self._service.settings.model)
                for row in rows:
                    subscription = await self._service.submit(Submission(row.request))
                    context.request_ids.append(subscription.request_id)
                    logs.add_row(subscription)
                if context.stop_requested:
                    # The stop came while rows were being submitted, and missed the later ones.
                    await self._cancel_rows(context)
                builder = ResponseBuilder(infer, rows, can_stream)
                while not finished:
                    row_index, event = await logs.next_event()
                    timer.observe(event)
                    responses = builder.apply(row_index, event)
                    finished = builder.done
                    for response in responses:
                        yield response
        finally:
            logs.close()
            statistics = self.statistics[infer.model.name]
            if finished:
                statistics.record_success(timer, num_rows=len(context.request_ids))
            else:
                statistics.record_failure(timer)
                # In a task of its own, since this one may be being cancelled.
                task = asyncio.create_task(self._cancel_rows(context))
                self._cancel_tasks.add(task)
                task.add_done_callback(self._cancel_tasks.discard)

    @contextmanager
    def _stoppable(self, infer_id: str, context: InferContext) -> Iterator[None]:
        key = (current_caller.get().tenant, infer_id)
        self._in_progress.setdefault(key, []).append(context)
        try:
            yield
        finally:
            self._in_progress[key].remove(context)
            if not self._in_progress[key]:
                del self._in_progress[key]

    async def _stop(self, infer_id: str, connection: object) -> None:
        if not infer_id:
            raise InvalidRequest("A stop request needs the id of the request to stop.", "id")
        same_id = list(self._in_progress.get((current_caller.get().tenant, infer_id), ()))
        same_connection = [context for context in same_id if context.connection == connection]
        if not same_connection and len(same_id) > 1:
            raise InvalidRequest(
                "Several clients use this id; send the stop on the request's own connection.", "id"
            )
        for context in same_connection or same_id:
            context.stop_requested = True
            await self._cancel_rows(context)

    async def _cancel_rows(self, context: InferContext) -> None:
        for request_id in list(context.request_ids):
            # One that cannot be cancelled now has no reader, and so pauses.
            with suppress(TokenlineError):
                await self._service.cancel(request_id)
