"""The gateway's link to the broker, and the last thing that it heard about the other stages."""

import asyncio
import secrets
import time

from tokenline.errors import Unavailable
from tokenline.protocol.messages import (
    ClusterStatus,
    Submit,
    TokenizerCall,
    TokenizerResult,
    Welcome,
    WorkerStatus,
)
from tokenline.protocol.request import Prompt
from tokenline.runtime.async_broker_link import AsyncBrokerLink
from tokenline.runtime.stage import Stage

_BROKER_TIMEOUT_SECONDS = 2.0
# One for each try.
_TOKENIZER_TIMEOUTS_SECONDS = (2, 4, 8, 16)


class BrokerClient:
    def __init__(self, stage: Stage) -> None:
        # This gateway's load, for its heartbeats.
        self.num_subscriptions = 0
        self.heard_at = time.monotonic()
        self._max_total_tokens = stage.settings.max_total_tokens
        self._status_without_broker = ClusterStatus(stages=(stage.status(),), missing=("broker",), queued=0)
        self._last_status = self._status_without_broker
        self._tokenizer_calls: dict[str, asyncio.Future[TokenizerResult]] = {}
        self._link = AsyncBrokerLink(stage, lambda: stage.status(requests=self.num_subscriptions))

    @property
    def cluster_status(self) -> ClusterStatus:
        if time.monotonic() - self.heard_at < _BROKER_TIMEOUT_SECONDS:
            return self._last_status
        return self._status_without_broker

    @property
    def workers(self) -> list[WorkerStatus]:
        return [stage.worker for stage in self.cluster_status.stages if stage.worker]

    @property
    def max_model_len(self) -> int | None:
        """None while there is no worker to ask."""
        limits = [worker.max_sequence_tokens for worker in self.workers]
        if not limits:
            return None
        if self._max_total_tokens:
            limits.append(self._max_total_tokens)
        return min(limits)

    def notify_queued(self, request_id: str) -> None:
        """Saves the broker from having to find the request in Redis."""
        self._link.send(Submit(request_id))

    async def call_tokenizer(
        self, prompt: Prompt, add_special_tokens: bool = False, with_spans: bool = False
    ) -> TokenizerResult:
        """Asks again while there is no answer: any message may be lost."""
        call_id = secrets.token_hex(8)
        message = TokenizerCall(
            call_id=call_id,
            gateway=self._link.identity,
            prompt=prompt,
            add_special_tokens=add_special_tokens,
            with_spans=with_spans,
        )
        answer = asyncio.Future[TokenizerResult]()
        self._tokenizer_calls[call_id] = answer
        try:
            for timeout in _TOKENIZER_TIMEOUTS_SECONDS:
                self._link.send(message)
                await asyncio.wait([answer], timeout=timeout)
                if answer.done():
                    result = answer.result()
                    if result.error:
                        raise result.error.to_error()
                    return result
        finally:
            del self._tokenizer_calls[call_id]
        raise Unavailable(f"No tokenizer answered in {sum(_TOKENIZER_TIMEOUTS_SECONDS)} s.")

    async def listen(self) -> None:
        while True:
            for message in await self._link.receive():
                if isinstance(message, Welcome) and message.cluster:
                    self._last_status = message.cluster
                    self.heard_at = time.monotonic()
                elif isinstance(message, TokenizerResult):
                    answer = self._tokenizer_calls.get(message.call_id)
                    if answer and not answer.done():
                        answer.set_result(message)
