"""What every dialect asks of the pipeline: submit, attach, read and cancel.

Each of these sees only the requests of the caller's own API key.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass, replace
from typing import NamedTuple

from gateway.broker_client import BrokerClient
from gateway.callers import caller
from gateway.streaming.event_bus import EventBus
from gateway.streaming.subscription import BUFFERED_EVENTS, Subscription
from tokenline.errors import InvalidRequest, NotFound, Overloaded, RequestMismatch
from tokenline.protocol import codec
from tokenline.protocol.events import Event
from tokenline.protocol.request import Request
from tokenline.runtime.settings import Settings
from tokenline.store.connection import AsyncStore
from tokenline.store.operations import Create, End, Erase, Read, Renewal, milliseconds


@dataclass(frozen=True)
class Submission:
    request: Request
    # Of the route and body, to tell whether a retry really is one.
    digest: str = ""
    idempotency_key: str | None = None
    # The request and event number of a Last-Event-ID.
    resumes: tuple[str, int] | None = None
    dialect_state: str = ""

    @property
    def after(self) -> int:
        return self.resumes[1] if self.resumes else 0


class Snapshot(NamedTuple):
    """A request's state, and its log as far as it goes in that state."""

    state: str
    events: list[Event]
    dialect_state: bytes


def random_seed() -> int:
    return secrets.randbits(63)


def parse_event_id(text: str) -> tuple[str, int]:
    """The request id is empty when only a number was given."""
    if not (match := re.fullmatch(r"(?:([A-Za-z0-9_-]{1,128}):)?([0-9]{1,12})", text.strip())):
        raise InvalidRequest("An event id has the form <request id>:<number>.", "Last-Event-ID")
    return match[1] or "", int(match[2])


def _unknown(request_id: str) -> NotFound:
    return NotFound(f"Request {request_id[:128]} is unknown, or has expired.")


class RequestService:
    def __init__(self, store: AsyncStore, cluster: BrokerClient, settings: Settings) -> None:
        self.settings = settings
        self.cluster = cluster
        self.feed = EventBus(store, cluster, settings)
        self.store = store

    async def submit(self, submission: Submission) -> Subscription:
        """Follows the request from its first event. The caller must unfollow."""
        if submission.resumes:
            request_id = submission.resumes[0]
            if (page := await self.store.run(Read(request_id, 1, 1, caller.get().tenant))) is None:
                raise _unknown(request_id)
            if page.digest != submission.digest:
                raise RequestMismatch("To resume, send the same body to the same route.", "Last-Event-ID")
            return await self.attach(request_id)

        # Following first means that no announcement can be missed.
        follower = self.feed.follow(secrets.token_hex(16))
        try:
            request_id = await self._create(follower.request_id, submission)
            follower.recorded = request_id == follower.request_id
        finally:
            if not follower.recorded:
                self.feed.unfollow(follower)
        if not follower.recorded:
            return await self.attach(request_id)
        self.cluster.announce(request_id)
        return follower

    async def attach(self, request_id: str, after: int = 0) -> Subscription:
        record = await self.renew(request_id)
        follower = self.feed.follow(request_id, after)
        follower.recorded = True
        follower.compare(record)
        follower.catch_up()
        return follower

    async def renew(self, request_id: str) -> Renewal:
        (record,) = await self.feed.renew([request_id], caller.get().tenant)
        if record is None:
            raise _unknown(request_id)
        return record

    async def read(self, request_id: str) -> Snapshot:
        dialect_state, tenant = b"", caller.get().tenant
        events: list[bytes] = []
        while page := await self.store.run(Read(request_id, len(events) + 1, 8 * BUFFERED_EVENTS, tenant)):
            events, dialect_state = events + page.events, dialect_state or page.dialect_state
            if len(events) >= page.event_count or not page.events:
                return Snapshot(page.state, list(map(json.loads, events)), dialect_state)
        raise _unknown(request_id)

    async def cancel(self, request_id: str) -> None:
        if await self.store.run(End(request_id, tenant=caller.get().tenant)) is None:
            raise _unknown(request_id)

    async def erase(self, request_id: str) -> None:
        if not await self.store.run(Erase(request_id, caller.get().tenant)):
            raise _unknown(request_id)

    async def _create(self, request_id: str, submission: Submission) -> str:
        (tenant, traceparent), settings, key = caller.get(), self.settings, submission.idempotency_key
        request = replace(submission.request, tenant=tenant, traceparent=traceparent)
        created = await self.store.run(
            Create(
                id=request_id,
                request=codec.to_json(request),
                queue_class="background" if request.background else "interactive",
                priority=request.priority,
                timeout=None if request.timeout is None else milliseconds(request.timeout),
                retention=milliseconds(settings.retention),
                pause_after=milliseconds(settings.pause_after),
                max_queue=settings.max_queue,
                digest=submission.digest,
                dialect_state=submission.dialect_state,
                idempotency_key=tenant + hashlib.sha256(key.encode()).hexdigest() if key else None,
                tenant=tenant,
                max_tenant_requests=settings.max_key_requests,
            )
        )
        if created == "queue_class":
            raise Overloaded(
                f"The queue is full: {settings.max_queue} requests are unfinished (--max-queue)."
            )
        if created == "tenant":
            raise Overloaded(
                f"This API key has {settings.max_key_requests} unfinished requests (--max-key-requests)."
            )
        if not created.same_body:
            raise RequestMismatch("This Idempotency-Key was first used with another body.", "Idempotency-Key")
        return created.id
