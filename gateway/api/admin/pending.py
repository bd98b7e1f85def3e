"""Leaves a change in Redis for the broker, and waits for what comes of it."""

import asyncio
import time
from dataclasses import replace

from gateway.model_directory import ModelEntry
from gateway.request_service import RequestService
from tokenline.errors import Overloaded, Unavailable
from tokenline.protocol import codec
from tokenline.protocol.models import MAX_PENDING_CHANGES, ChangeResult, ModelCard, ModelChange
from tokenline.store.model_operations import AddChange, ReadChange

_POLL_SECONDS = 0.05
# For this gateway's cards to show a change. They never do if a later one has overtaken it.
_SHOW_SECONDS = 5
_STAYS_PENDING = "The change stays pending, and may still be made: /v1/models will show it."


class PendingChanges:
    def __init__(self, service: RequestService) -> None:
        self._service = service

    async def is_known(self, change_id: str) -> bool:
        state = await self._service.store.run(ReadChange(change_id))
        return state.is_pending or state.result is not None

    async def add(self, change: ModelChange) -> None:
        if not await self._service.store.run(
            AddChange(change.id, codec.to_json(change), MAX_PENDING_CHANGES)
        ):
            raise Overloaded(f"{MAX_PENDING_CHANGES} changes to the models are waiting, which is the limit.")
        self._service.broker.notify_models_changed()

    async def version_after(self, change_id: str, change: ModelChange | None) -> str:
        """Raises the change's error. Given the change itself, it is added again if Redis loses it."""
        service = self._service
        started_at = redis_answered_at = time.monotonic()
        while True:
            timeout = service.settings.unavailable_timeout
            try:
                result = await self._read_result(change_id, change)
                redis_answered_at = time.monotonic()
            except Unavailable as error:
                result = None
                if time.monotonic() - redis_answered_at > timeout:
                    raise Unavailable(
                        f"Redis has been unavailable for {timeout:g} s. {_STAYS_PENDING}"
                    ) from error
            if result and result.error:
                raise result.error.to_error()
            if result:
                return result.version
            if service.is_draining:
                raise Unavailable(f"This gateway is stopping. {_STAYS_PENDING}")
            if time.monotonic() - max(started_at, service.broker.heard_at) > timeout:
                raise Unavailable(f"No broker has been up for {timeout:g} s. {_STAYS_PENDING}")
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_until_gone(self, name: str) -> None:
        await self._wait_until_shown(name, version=None)

    async def entry_with(self, name: str, version: str) -> ModelEntry:
        """Once this gateway would send a request for the name to that version."""
        entry = await self._wait_until_shown(name, version)
        if entry and entry.card.version == version:
            return entry
        # The answer is about this change, whatever has followed it.
        entry = entry or ModelEntry(ModelCard(name, (name,), ""), name, False, None, None)
        return replace(entry, card=replace(entry.card, version=version, fingerprint=None, ready=False))

    async def _wait_until_shown(self, name: str, version: str | None) -> ModelEntry | None:
        service = self._service
        started_at = time.monotonic()
        while True:
            entry = service.models.by_name.get(name)
            if entry is None:
                is_shown = version is None
            else:
                # New settings may come with the version that it had before.
                is_fresh = service.broker.heard_at > started_at
                is_shown = is_fresh and entry.card.version == version and entry.card.ready
            if is_shown or service.is_draining or time.monotonic() - started_at > _SHOW_SECONDS:
                return entry
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_result(self, change_id: str, change: ModelChange | None) -> ChangeResult | None:
        state = await self._service.store.run(ReadChange(change_id))
        if state.result is not None:
            return codec.from_json(ChangeResult, state.result)
        if not state.is_pending:
            if change is None:
                return ChangeResult(
                    error=Unavailable("Redis has lost the change. Send it again.").to_record()
                )
            await self.add(change)
        return None
