"""The gateway's link to the broker, and the last thing that it heard about the other stages."""

import asyncio
import secrets
import time
from contextlib import suppress

from tokenline.errors import Unavailable
from tokenline.protocol.messages import (
    HEARTBEAT_SECONDS,
    ClusterStatus,
    Submit,
    TokenizerCall,
    TokenizerResult,
    Welcome,
)
from tokenline.protocol.request import Prompt
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.stage import Stage

_BROKER_SILENCE_SECONDS = 2.0
_LOOKUP_SECONDS = (2, 4, 8, 16)


class BrokerClient:
    def __init__(self, stage: Stage) -> None:
        own = stage.status()
        self._most_tokens = stage.settings.max_total_tokens
        # This gateway's load, for its heartbeats.
        self.readers = 0
        self._link = BrokerLink(stage, lambda: stage.status(requests=self.readers))
        self._alone = ClusterStatus(stages=(own,), missing=("broker",), queued=0)
        self._status = self._alone
        self.heard_at = time.monotonic()
        self._lookups: dict[str, asyncio.Future[TokenizerResult]] = {}
        self._expecting = asyncio.Event()

    @property
    def status(self) -> ClusterStatus:
        return self._status if time.monotonic() - self.heard_at < _BROKER_SILENCE_SECONDS else self._alone

    @property
    def max_sequence_tokens(self) -> int | None:
        """None while there is no worker to ask."""
        limits = [stage.worker.max_sequence_tokens for stage in self.status.stages if stage.worker]
        return min([*limits, self._most_tokens or limits[0]]) if limits else None

    def announce(self, request_id: str) -> None:
        self._link.send(Submit(request_id))

    async def look_up(
        self, prompt: Prompt, add_special_tokens: bool = False, with_spans: bool = False
    ) -> TokenizerResult:
        """Asks a tokenizer, and asks again while there is no answer: any message may be lost."""
        call = secrets.token_hex(8)
        answer = self._lookups[call] = asyncio.Future[TokenizerResult]()
        self._expecting.set()
        try:
            for patience in _LOOKUP_SECONDS:
                self._link.send(
                    TokenizerCall(call, self._link.identity, prompt, add_special_tokens, with_spans)
                )
                if (await asyncio.wait([answer], timeout=patience))[0]:
                    if error := answer.result().error:
                        raise error.to_error()
                    return answer.result()
        finally:
            del self._lookups[call]
        raise Unavailable(f"No tokenizer answered in {sum(_LOOKUP_SECONDS)} s.")

    async def listen(self) -> None:
        while True:
            for message in self._link.receive(wait=False):
                if isinstance(message, Welcome) and message.cluster:
                    self._status, self.heard_at = message.cluster, time.monotonic()
                elif isinstance(message, TokenizerResult):
                    answer = self._lookups.get(message.call)
                    if answer and not answer.done():
                        answer.set_result(message)
            self._expecting.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._expecting.wait(), 0.001 if self._lookups else HEARTBEAT_SECONDS)
