"""The gateway's link to the broker, and the last thing that it heard about the other stages."""

import asyncio
import time

from tokenline.link import Link
from tokenline.messages import ClusterStatus, Submit, Welcome
from tokenline.stage import Stage

_POLL_SECONDS = 0.1
_BROKER_SILENCE_SECONDS = 2.0


class Cluster:
    def __init__(self, stage: Stage) -> None:
        own = stage.status()
        self._link = Link(stage, lambda: own)
        self._alone = ClusterStatus(stages=(own,), missing=("broker",), queued=0)
        self._status = self._alone
        self.heard_at = time.monotonic()

    @property
    def status(self) -> ClusterStatus:
        return self._status if time.monotonic() - self.heard_at < _BROKER_SILENCE_SECONDS else self._alone

    def announce(self, request_id: str) -> None:
        self._link.send(Submit(request_id))

    async def listen(self) -> None:
        while True:
            for message in self._link.receive(wait=False):
                if isinstance(message, Welcome) and message.cluster:
                    self._status, self.heard_at = message.cluster, time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
