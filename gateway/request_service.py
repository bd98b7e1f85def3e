"""What every dialect asks of the pipeline: submit, subscribe, read and cancel.

Each of these sees only the requests of the caller's own API key.
"""

import hashlib
import secrets
from dataclasses import dataclass, replace

from gateway.auth import current_caller
from gateway.broker_client import BrokerClient
from gateway.model_directory import ModelEntry
from gateway.streaming.event_bus import EventBus
from gateway.streaming.sse import EventId
from gateway.streaming.subscription import BUFFERED_EVENTS, Subscription
from gateway.turns import take_turn_if_large
from tokenline.errors import NotFound, Overloaded, RequestMismatch, RequestTooLarge, TokenlineError
from tokenline.protocol import codec
from tokenline.protocol.request import Request
from tokenline.runtime.settings import Settings
from tokenline.schemas.prompt_lengths import check_prompt_lengths
from tokenline.store.connection import AsyncStore
from tokenline.store.failures import AT_MAXMEMORY
from tokenline.store.operations import Create, Created, End, Erase, Page, Read, Refusal, Renewal, milliseconds

EVENTS_PER_PAGE = BUFFERED_EVENTS
# Followed by the name in its replies, this is the state of a request whose dialect keeps none.
_MODEL_STATE = "model "


@dataclass(frozen=True)
class Submission:
    request: Request
    # As the client named it.
    model: str | None = None
    # Of the route and body, to tell whether a retry really is one.
    digest: str = ""
    idempotency_key: str | None = None
    # Given when the client resumes a stream.
    last_event_id: EventId | None = None
    dialect_state: str = ""

    @property
    def resume_after(self) -> int:
        """The number of the last event that the client has."""
        return self.last_event_id.number if self.last_event_id else 0


def random_seed() -> int:
    return secrets.randbits(63)


def _tenant() -> str:
    return current_caller.get().tenant


def _not_found(request_id: str) -> NotFound:
    return NotFound(f"Request {request_id[:128]} is unknown, or has expired.")


def _refusal_error(refusal: Refusal, settings: Settings, model: ModelEntry) -> TokenlineError:
    if refusal == "too_large":
        return RequestTooLarge("The request is too large for the memory budget in Redis (--redis-memory).")
    if refusal == "queue_class" and model.card.max_queue:
        limit = model.card.max_queue
        return Overloaded(
            f"The queue of {model.name} is full: {limit} requests are unfinished (`max_queue`)."
        )
    reasons = {
        "queue_class": f"The queue is full: {settings.max_queue} requests are unfinished (--max-queue).",
        "tenant": f"This API key has {settings.max_key_requests} unfinished requests (--max-key-requests).",
        "memory": "The memory budget in Redis (--redis-memory), or this API key's share of it, is spent. "
        "Room returns as results expire (--retention) or are deleted.",
        "maxmemory": f"{AT_MAXMEMORY}.",
    }
    return Overloaded(reasons[refusal])


class RequestService:
    def __init__(self, store: AsyncStore, broker: BrokerClient, settings: Settings) -> None:
        self.store = store
        self.broker = broker
        self.settings = settings
        self.models = broker.models
        self.event_bus = EventBus(store, broker, settings)
        self.is_draining = False

    async def submit(self, submission: Submission) -> Subscription:
        """Subscribes to the request from its first event. The caller must close the subscription."""
        if submission.last_event_id:
            return await self._resume(submission.last_event_id.request_id, submission)

        new_id = secrets.token_hex(16)
        # Subscribing first means that no published event can be missed.
        subscription = self.event_bus.subscribe(new_id)
        try:
            request_id, subscription.model_name = await self._create(new_id, submission)
        except BaseException:
            subscription.close()
            raise
        if request_id != new_id:
            # The idempotency key belongs to an earlier request.
            subscription.close()
            return await self._resume(request_id, submission)
        subscription.is_stored = True
        self.broker.notify_queued(request_id)
        return subscription

    async def subscribe(self, request_id: str, after: int = 0) -> Subscription:
        """Subscribes to an existing request. The caller must close the subscription."""
        renewal = await self.renew(request_id, follow=True)
        subscription = self.event_bus.subscribe(request_id, after)
        subscription.is_stored = True
        subscription.reconcile(renewal)
        subscription.catch_up()
        return subscription

    async def renew(self, request_id: str, follow: bool = False) -> Renewal:
        """Says that the request has a reader, which resumes it if it was paused."""
        (renewal,) = await self.event_bus.renew([request_id], _tenant(), follow)
        if renewal is None:
            raise _not_found(request_id)
        return renewal

    async def read_page(
        self, request_id: str, first: int = 1, count: int = EVENTS_PER_PAGE, with_dialect_state: bool = False
    ) -> Page:
        """The request's state, and up to `count` of its events from number `first` on. There may be fewer."""
        page = await self.store.run(Read(request_id, first, count, _tenant(), with_dialect_state))
        if page is None:
            raise _not_found(request_id)
        return page

    async def cancel(self, request_id: str) -> None:
        if await self.store.run(End(request_id, tenant=_tenant())) is None:
            raise _not_found(request_id)

    async def erase(self, request_id: str) -> None:
        if not await self.store.run(Erase(request_id, _tenant())):
            raise _not_found(request_id)

    async def _resume(self, request_id: str, submission: Submission) -> Subscription:
        """It does not look the model up, which may have been deleted or replaced since."""
        page = await self.read_page(request_id, count=0, with_dialect_state=not submission.dialect_state)
        if page.digest != submission.digest:
            raise RequestMismatch("To resume, send the same body to the same route.", "Last-Event-ID")
        subscription = await self.subscribe(request_id)
        stored_name = page.dialect_state.decode().removeprefix(_MODEL_STATE)
        subscription.model_name = stored_name or self.models.name_in_replies(submission.model)
        return subscription

    async def _create(self, request_id: str, submission: Submission) -> tuple[str, str]:
        """Gives `request_id` and the model's name, or the id of an earlier request with the same key."""
        settings = self.settings
        create = self._create_operation(request_id, submission)
        try:
            model = await self.models.resolve(submission.model)
            request = await self._checked_request(submission.request, model)
        except TokenlineError:
            if not create.idempotency_key:
                raise
            # The first try may have come before the model changed. With no room, nothing is created.
            earlier = await self.store.run(replace(create, max_queue=0))
            if isinstance(earlier, str):
                raise
            return _id_if_same_body(earlier), ""
        card = model.card
        model_state = "" if model.name == settings.model_name else _MODEL_STATE + model.name
        created = await self.store.run(
            replace(
                create,
                request=codec.to_json(request),
                dialect_state=submission.dialect_state or model_state,
                model=card.key,
                queue=card.queue,
                max_queue=card.max_queue or settings.max_queue,
                has_own_max_queue=card.max_queue is not None,
            )
        )
        if isinstance(created, str):
            raise _refusal_error(created, settings, model)
        return _id_if_same_body(created), model.name

    async def _checked_request(self, request: Request, model: ModelEntry) -> Request:
        caller = current_caller.get()
        files_fingerprint = await self.broker.served_model.fingerprint() if model.is_checked else ""
        await take_turn_if_large()
        return replace(
            check_prompt_lengths(request, model.max_model_len, model.max_input_tokens),
            tenant=caller.tenant,
            traceparent=caller.traceparent,
            model=self.settings.model_source if model.is_checked else "",
            files_fingerprint=files_fingerprint,
        )

    def _create_operation(self, request_id: str, submission: Submission) -> Create:
        """Without what depends on the model."""
        settings, request, tenant = self.settings, submission.request, _tenant()
        idempotency_key = None
        if submission.idempotency_key:
            idempotency_key = tenant + hashlib.sha256(submission.idempotency_key.encode()).hexdigest()
        return Create(
            id=request_id,
            request=b"",
            queue_class="background" if request.background else "interactive",
            priority=request.priority,
            timeout=None if request.timeout is None else milliseconds(request.timeout),
            retention=milliseconds(settings.retention),
            pause_after=milliseconds(settings.pause_after),
            max_queue=settings.max_queue,
            digest=submission.digest,
            idempotency_key=idempotency_key,
            tenant=tenant,
            max_tenant_requests=settings.max_key_requests,
            follower=self.event_bus.follower,
            memory_budget=settings.redis_memory,
        )


def _id_if_same_body(created: Created) -> str:
    if not created.same_body:
        raise RequestMismatch("This Idempotency-Key was first used with another body.", "Idempotency-Key")
    return created.id
