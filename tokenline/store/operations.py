"""What can be asked of the store, as plain data. Each is one atomic call of script.lua.

Times are in milliseconds. Given a `tenant`, an operation treats other tenants' requests as unknown.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

STORED_FORMAT = "1"
ENDED_STATES = ("completed", "failed", "cancelled")

Result = TypeVar("Result")
# Each class has a separate queue limit. Only interactive requests ever pause.
QueueClass = Literal["interactive", "background", "inbox"]


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def _to_dict(keys_and_values: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


class Operation(Generic[Result]):
    def parse(self, reply: Any) -> Result:
        """Strings in `reply` are bytes, and false stands for nothing."""
        result: Result = reply
        return result


class Summary(NamedTuple):
    """A queued or running request, without its content."""

    id: str
    attempt: str
    queue_class: str
    priority: int
    created: int
    # Crashes since it last made progress, and the role that crashed last.
    crashes: int
    crashed_role: str
    tokenized: bool


def _summary(reply: list[Any]) -> Summary:
    return Summary._make(value.decode() if isinstance(value, bytes) else value for value in reply)


class SummaryOperation(Operation[Summary | None]):
    """Gives None when the request is not, or no longer, queued or running."""

    def parse(self, reply: Any) -> Summary | None:
        return _summary(reply) if reply else None


class Created(NamedTuple):
    # An earlier request's, if it has the same idempotency key.
    id: str
    same_body: bool


@dataclass(frozen=True)
class Create(Operation[Created | Literal["queue_class", "tenant"]]):
    """Gives which limit was reached, if one was."""

    id: str
    request: bytes
    queue_class: QueueClass
    priority: int
    timeout: int | None
    retention: int
    pause_after: int
    max_queue: int
    digest: str = ""
    idempotency_key: str | None = None
    # What a dialect needs in order to render the request later.
    dialect_state: str = ""
    tenant: str = ""
    max_tenant_requests: int = 0

    def parse(self, reply: Any) -> Created | Literal["queue_class", "tenant"]:
        if isinstance(reply, bytes):
            return "queue_class" if reply == b"queue_class" else "tenant"
        request_id, same_body = reply
        return Created(request_id.decode(), same_body)


class InboxEntry(NamedTuple):
    id: str
    fields: dict[bytes, bytes]


@dataclass(frozen=True)
class ReadInbox(Operation[list[InboxEntry]]):
    count: int

    def parse(self, reply: Any) -> list[InboxEntry]:
        return [InboxEntry(entry_id.decode(), _to_dict(fields)) for entry_id, fields in reply]


@dataclass(frozen=True)
class Ingest(SummaryOperation):
    """Turns an inbox entry into a request. If `id` is in use, it fails under the entry's id."""

    entry: str
    id: str
    created: int
    retention: int
    duplicate_id_error: str
    error: str | None = None
    request: bytes | None = None
    priority: int = 0
    timeout: int | None = None
    queue_class: QueueClass = "inbox"


@dataclass(frozen=True)
class Describe(SummaryOperation):
    id: str


class Record(NamedTuple):
    format: str
    # `request` is set until it has been tokenized, and `job` from then on.
    request: bytes
    job: bytes | None
    fingerprint: str
    event_count: int
    events: list[bytes]


@dataclass(frozen=True)
class Begin(Operation[Record | None]):
    """Starts an attempt, which locks out all earlier ones, and reads what they left."""

    id: str
    attempt: str
    broker: str

    def parse(self, reply: Any) -> Record | None:
        if not reply:
            return None
        format, request, job, fingerprint, event_count, events = reply
        return Record(
            format=format.decode(),
            request=request or b"",
            job=job or None,
            fingerprint=fingerprint.decode(),
            event_count=event_count,
            events=events,
        )


@dataclass(frozen=True)
class Accept(SummaryOperation):
    """Stores the tokenized job and logs `accepted`."""

    id: str
    attempt: str
    job: bytes
    fingerprint: str
    event: str
    prompt_tokens: int


@dataclass(frozen=True)
class Requeue(SummaryOperation):
    """Gives up an attempt. `crashed_role` is that of the stage that died holding it, if one did."""

    id: str
    attempt: str
    crashed_role: str | None
    # The number of crashes after which a request runs in isolation.
    isolate_after: int


@dataclass(frozen=True)
class Entry:
    """Events from number `first` on; then the request ends, if there is a `state`."""

    id: str
    attempt: str
    first: int
    events: list[str]
    completion_tokens: int
    state: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Append(Operation[list[bool]]):
    """An entry is written only from the current attempt, and only at the next number."""

    entries: list[Entry]


@dataclass(frozen=True)
class End(Operation[str | None]):
    """Fails a request with the `error` event, or cancels it. Gives the state that it ended in."""

    id: str
    error: str | None = None
    # When given, no other attempt is ended.
    attempt: str | None = None
    tenant: str | None = None

    def parse(self, reply: Any) -> str | None:
        return reply.decode() if reply else None


@dataclass(frozen=True)
class Erase(Operation[bool]):
    id: str
    tenant: str | None = None


class Renewal(NamedTuple):
    state: str
    event_count: int
    resumed: bool


def _renewal(reply: list[Any]) -> Renewal:
    state, event_count, resumed = reply
    return Renewal(state.decode(), event_count, resumed)


@dataclass(frozen=True)
class Renew(Operation[list[Renewal | None]]):
    """Says that these requests have a reader, which queues a paused one again."""

    ids: list[str]
    tenant: str | None = None

    def parse(self, reply: Any) -> list[Renewal | None]:
        return [_renewal(found) if found else None for found in reply]


class Page(NamedTuple):
    state: str
    digest: str
    event_count: int
    events: list[bytes]
    # Only with the first page.
    dialect_state: bytes


@dataclass(frozen=True)
class Read(Operation[Page | None]):
    id: str
    first: int
    count: int
    tenant: str | None = None

    def parse(self, reply: Any) -> Page | None:
        if not reply:
            return None
        state, digest, event_count, events, dialect_state = reply
        return Page(state.decode(), digest.decode(), event_count, events, dialect_state)


@dataclass(frozen=True)
class Lease(Operation[bool]):
    """Takes or extends the right to be the broker. False when another has it."""

    broker: str
    duration: int


@dataclass(frozen=True)
class Sweep(Operation[list[Summary]]):
    """Applies deadlines, pauses and expiries that are due, then lists what is queued or running."""

    deadline_error: str

    def parse(self, reply: Any) -> list[Summary]:
        return [_summary(found) for found in reply]


class Totals(NamedTuple):
    counts: dict[str, int]
    backlog: int
    # The upper ends of the histograms' buckets.
    bounds: list[int]


@dataclass(frozen=True)
class Count(Operation[Totals]):
    """Adds to the metrics' totals, and reads them all."""

    added: dict[str, int]

    def parse(self, reply: Any) -> Totals:
        metrics, backlog, bounds = reply
        counts = {name.decode(): int(value) for name, value in _to_dict(metrics).items()}
        return Totals(counts, backlog, bounds)
