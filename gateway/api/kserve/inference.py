"""Runs an inference request's rows through the pipeline, whichever transport it came by."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from gateway.api.kserve.inputs import split_batch
from gateway.api.kserve.merged_logs import MergedLogs
from gateway.api.kserve.messages import InferRequest, InferResponse
from gateway.api.kserve.models import ModelRepository
from gateway.api.kserve.output_tensors import InferOutput
from gateway.api.kserve.outputs import ResponseBuilder
from gateway.api.kserve.packed_outputs import pack
from gateway.api.kserve.statistics import InferTimer, ModelStatistics
from gateway.auth import current_caller
from gateway.http.accepted import Origin, fingerprint_after
from gateway.http.renderers import parse_json
from gateway.http.spool import Spool
from gateway.request_service import RequestService, Submission
from gateway.turns import take_turn_if_large
from tokenline.errors import InvalidRequest, ModelChanged, TokenlineError
from tokenline.protocol.events import Event

# Some clients and proxies refuse a header of over 8 KB, and gRPC does for all of them together.
_MAX_IDS_IN_HEADER = 128


@dataclass(eq=False)
class InferContext:
    """What a stop request needs in order to find an inference in progress, and to cancel it."""

    # Tells apart clients that chose the same id.
    connection: object
    # One for each row that has been submitted.
    request_ids: list[str] = field(default_factory=list)
    stop_requested: bool = False
    # How many rows have been accepted, and the fingerprints among them.
    _num_accepted: int = 0
    _fingerprints: set[str | None] = field(default_factory=set)
    _model_version: str | None = None

    def observe(self, event: Event) -> None:
        if event["type"] == "accepted":
            if self._num_accepted and event.get("model_version") != self._model_version:
                raise ModelChanged("The model was replaced between two rows of the batch. Send it again.")
            self._model_version = event.get("model_version")
        if event["type"] == "accepted" or "numerics_changed" in event:
            self._num_accepted += event["type"] == "accepted"
            self._fingerprints.add(fingerprint_after(event))

    @property
    def origin(self) -> Origin:
        """It has no fingerprint unless every row has the same."""
        is_shared = self._num_accepted == len(self.request_ids) and len(self._fingerprints) == 1
        return Origin(self._model_version, next(iter(self._fingerprints)) if is_shared else None)

    @property
    def headers(self) -> dict[str, str]:
        request_ids = ",".join(self.request_ids[:_MAX_IDS_IN_HEADER])
        return {"x-request-id": request_ids} | self.origin.headers


class InferenceService:
    def __init__(self, service: RequestService) -> None:
        self.models = ModelRepository(service.models)
        # By model name.
        self._statistics: dict[str, ModelStatistics] = {}
        self._service = service
        # By tenant and the id that the client chose.
        self._in_progress: dict[tuple[str, str], list[InferContext]] = {}
        self._cancel_tasks: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return not self._service.broker.cluster_status.missing

    def is_model_ready(self, name: str) -> bool:
        model = self.models.by_name.get(name)
        entry = self._service.models.get(model.served_name) if model else None
        return entry is not None and self._service.broker.is_ready(entry)

    def statistics_of(self, name: str) -> ModelStatistics:
        if name not in self._statistics:
            known = self.models.by_name
            # Adapters may come and go for ever.
            if len(self._statistics) > 2 * len(known):
                self._statistics = {each: kept for each, kept in self._statistics.items() if each in known}
            self._statistics[name] = ModelStatistics()
        return self._statistics[name]

    def server_metadata(self) -> dict[str, Any]:
        extensions = ["binary_tensor_data", "generate", "model_configuration", "statistics"]
        return {"name": "tokenline", "version": version("tokenline"), "extensions": extensions}

    def model_statistics(self, name: str = "", model_version: str = "") -> dict[str, Any]:
        """With no name, of every model."""
        models = [self.models.find(name, model_version)] if name else self.models.by_name.values()
        return {"model_stats": [self.statistics_of(model.name).report(model.name) for model in models]}

    def repository_index(self) -> list[dict[str, str]]:
        return [
            {"name": name, "version": "1", "state": "READY" if self.is_model_ready(name) else "UNAVAILABLE"}
            for name in self.models.by_name
        ]

    async def infer(self, infer: InferRequest, context: InferContext) -> InferResponse:
        """For gRPC."""
        with closing(Spool()) as spool:
            return await pack(await self.full_output(infer, context, spool))

    async def stream_infer(
        self, infer: InferRequest, context: InferContext
    ) -> AsyncGenerator[InferResponse, None]:
        """For gRPC."""
        with closing(Spool()) as spool:
            async with aclosing(self._outputs(infer, context, spool, can_stream=True)) as outputs:
                async for output in outputs:
                    yield await pack(output)

    async def full_output(self, infer: InferRequest, context: InferContext, spool: Spool) -> InferOutput:
        """Its tensors can be read until the spool is closed."""
        (output,) = [output async for output in self._outputs(infer, context, spool, can_stream=False)]
        return output

    async def _outputs(
        self, infer: InferRequest, context: InferContext, spool: Spool, can_stream: bool
    ) -> AsyncGenerator[InferOutput, None]:
        """An inference that fails or is abandoned cancels its rows, since nothing could resume it."""
        if infer.is_stop_request:
            await self._stop(infer.id, context.connection)
            yield InferOutput([], final=True, warnings=[])
            return
        timer = InferTimer()
        logs = MergedLogs()
        finished = False
        try:
            with self._stoppable(infer.id, context):
                await take_turn_if_large()
                rows = split_batch(infer)
                for row in rows:
                    subscription = await self._service.submit(
                        Submission(row.request, infer.model.served_name)
                    )
                    context.request_ids.append(subscription.request_id)
                    logs.add_row(subscription)
                if context.stop_requested:
                    # The stop came while rows were being submitted, and missed the later ones.
                    await self._cancel_rows(context)
                builder = ResponseBuilder(infer, rows, can_stream, spool)
                while not finished:
                    row_index, data = await logs.next_event()
                    event = parse_json(data)
                    timer.observe(event)
                    context.observe(event)
                    builder.apply(row_index, event)
                    finished = builder.done
                    if builder.is_ahead(row_index):
                        logs.pause(row_index)
                    while output := builder.next_output():
                        yield output
                        logs.resume_unless(builder.is_ahead)
        finally:
            logs.close()
            statistics = self.statistics_of(infer.model.name)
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
