"""The gateway's link to the broker, and the last thing that it heard about the other stages."""

import asyncio
import secrets
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from gateway.model_directory import ModelDirectory, ModelEntry
from gateway.served_model import ServedModel
from gateway.tokenizer_call_queue import TokenizerCallQueue
from tokenline.errors import Unavailable
from tokenline.protocol import codec
from tokenline.protocol.messages import (
    ClusterStatus,
    ModelsChanged,
    StageStatus,
    Submit,
    TokenizerCall,
    TokenizerResult,
    Welcome,
    WorkerStatus,
)
from tokenline.protocol.request import Chat
from tokenline.runtime.async_broker_link import AsyncBrokerLink
from tokenline.runtime.stage import Stage

_BROKER_TIMEOUT_SECONDS = 2.0
# How long a tokenizer may say nothing about a call. One for each try.
_TOKENIZER_TIMEOUTS_SECONDS = (2, 4, 8, 16)
_MAX_SMALL_CALL_BYTES = 256 << 10


class BrokerClient:
    def __init__(self, stage: Stage) -> None:
        # This gateway's load, for its heartbeats.
        self.num_subscriptions = 0
        # Why this gateway's last write to Redis failed, for its heartbeats. Empty if it succeeded.
        self.store_error = ""
        self.heard_at = time.monotonic()
        self.served_model = ServedModel(stage.settings)
        self.models = ModelDirectory(stage.settings)
        self._status_without_broker = ClusterStatus(stages=(stage.status(),), missing=("broker",), queued=0)
        self._last_status = self._status_without_broker
        self._results_by_call: dict[str, asyncio.Queue[TokenizerResult]] = {}
        self._last_result_at = 0.0
        # Apart, so that a small call never waits for a large one.
        self._small_calls = TokenizerCallQueue(max_running_per_tenant=8)
        self._large_calls = TokenizerCallQueue(max_running_per_tenant=1)
        self._link = AsyncBrokerLink(
            stage,
            lambda: stage.status(
                model=stage.settings.model_source,
                model_names=stage.settings.model_names,
                requests=self.num_subscriptions,
                store_error=self.store_error,
            ),
        )
        is_welcomed = stage.is_ready
        stage.is_ready = lambda: is_welcomed() and not self.served_model.problem

    @property
    def cluster_status(self) -> ClusterStatus:
        """The broker's view, and what this gateway alone lacks: its model, or a last write that succeeded."""
        has_broker = time.monotonic() - self.heard_at < _BROKER_TIMEOUT_SECONDS
        cluster = self._last_status if has_broker else self._status_without_broker
        if has_broker and self.served_model.problem:
            cluster = replace(cluster, missing=(*cluster.missing, "model"))
        if not self.store_error or "redis" in cluster.missing:
            return cluster
        return replace(cluster, missing=(*cluster.missing, "redis"), store_error=self.store_error)

    @property
    def workers(self) -> list[WorkerStatus]:
        return [stage.worker for stage in self.cluster_status.stages if stage.worker]

    def is_ready(self, model: ModelEntry) -> bool:
        """Whether a request for it would be served now, whatever other models lack."""
        missing = set(self.cluster_status.missing) - {"worker"}
        if not model.is_checked:
            missing.discard("model")
        return model.card.ready and not missing

    def notify_queued(self, request_id: str) -> None:
        """Saves the broker from having to find the request in Redis."""
        self._link.send(Submit(request_id))

    def notify_models_changed(self) -> None:
        self._link.send(ModelsChanged())

    async def call_tokenizer(
        self,
        prompt: str | Chat | bytes,
        add_special_tokens: bool = False,
        with_spans: bool = False,
        tenant: str = "",
        model: ModelEntry | None = None,
    ) -> TokenizerResult:
        """Tokenizes text or a chat, or detokenizes packed ids. With no `model`, as the default does."""
        model = model or self.models.find(None)
        if model.is_checked and self.served_model.problem:
            raise Unavailable(self.served_model.problem)
        call = TokenizerCall(
            call_id=secrets.token_hex(8),
            gateway=self._link.identity,
            prompt=prompt,
            add_special_tokens=add_special_tokens,
            with_spans=with_spans,
            tenant=tenant,
            model=model.card.key,
        )
        num_bytes = len(codec.encode(call))
        queue = self._small_calls if num_bytes <= _MAX_SMALL_CALL_BYTES else self._large_calls
        queued_at = time.monotonic()
        async with queue.turn(tenant, num_bytes):
            # Or, with no tokenizer up, each call would wait for every one before it to time out.
            if time.monotonic() - max(queued_at, self._last_result_at) > sum(_TOKENIZER_TIMEOUTS_SECONDS):
                raise _no_answer()
            result = await self._send_until_answered(call)
        if result.error:
            raise result.error.to_error()
        return result

    def holding_result(self, tenant: str, num_bytes: int) -> AbstractContextManager[None]:
        """For as long as a large result is being sent, so that a client cannot pile up unread ones."""
        return self._large_calls.holding(tenant, num_bytes)

    async def listen(self) -> None:
        while True:
            for message in await self._link.receive():
                if isinstance(message, Welcome) and message.cluster:
                    self._last_status = message.cluster
                    self.models.observe(message.cluster.models)
                    self.served_model.observe(self._workers_to_check(message.cluster))
                    self.heard_at = time.monotonic()
                elif isinstance(message, TokenizerResult):
                    self._last_result_at = time.monotonic()
                    results = self._results_by_call.get(message.call_id)
                    if results is not None:
                        results.put_nowait(message)

    def _workers_to_check(self, cluster: ClusterStatus) -> list[StageStatus]:
        """Those that would answer for this gateway's `--model`."""
        default = self.models.default
        workers = [stage for stage in cluster.stages if stage.worker]
        if default is None or not default.is_checked:
            return []
        if self.models.cards is None:
            # Any other may be for another model.
            return [worker for worker in workers if worker.model == self.served_model.name]
        return [worker for worker in workers if worker.fingerprint == default.card.worker_fingerprint]

    async def _send_until_answered(self, call: TokenizerCall) -> TokenizerResult:
        """Any message may be lost, so the call is sent again whenever no tokenizer says that it has it."""
        results = self._results_by_call[call.call_id] = asyncio.Queue[TokenizerResult]()
        try:
            for timeout in _TOKENIZER_TIMEOUTS_SECONDS:
                self._link.send(call)
                with suppress(TimeoutError):
                    while True:
                        result = await asyncio.wait_for(results.get(), timeout)
                        if not result.pending:
                            return result
        finally:
            del self._results_by_call[call.call_id]
        raise _no_answer()


def _no_answer() -> Unavailable:
    return Unavailable(f"No tokenizer answered in {sum(_TOKENIZER_TIMEOUTS_SECONDS)} s.")
