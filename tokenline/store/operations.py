"""What can be asked of the store, as plain data. Each is one atomic call of the script in lua/.

Times are in milliseconds. Given a `tenant`, an operation treats other tenants' requests as unknown.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

# The script brings a request in format 1 to format 2 as it is resumed.
READABLE_FORMATS = ("1", "2")
ENDED_STATES = ("completed", "failed", "cancelled")

Result = TypeVar("Result")
# Each class has a separate queue limit. Only interactive requests ever pause.
QueueClass = Literal["interactive", "background", "inbox"]
# Why a new request was not stored.
Refusal = Literal["queue_class", "tenant", "memory", "maxmemory", "too_large"]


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
    tenant: str = ""
    # As it was accepted: fewer may be left.
    num_seqs: int = 1
    # Of its prompts, and generated so far.
    num_tokens: int = 0
    stored_bytes: int = 0
    # As in `Record`.
    numerics: str = ""
    fingerprint: str = ""
    # As in `Create`.
    model: str = ""
    queue: str = ""


def _summary(reply: list[Any]) -> Summary:
    return Summary._make(value.decode() if isinstance(value, bytes) else value for value in reply)


class SummaryOperation(Operation[Summary | None]):
    """Gives None when the request is not, or no longer, queued or running."""

    def parse(self, reply: Any) -> Summary | None:
        return _summary(reply) if reply else None


@dataclass(frozen=True)
class Probe(Operation[bool]):
    """Raises unless Redis takes writes and events can be published. False when it is at its `maxmemory`."""


class Created(NamedTuple):
    # An earlier request's, if it has the same idempotency key.
    id: str
    same_body: bool


@dataclass(frozen=True)
class Create(Operation[Created | Refusal]):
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
    # The gateway that its events are published to.
    follower: str | None = None
    # Used only until a broker has set the budget.
    memory_budget: int | None = None
    # The key of its model or adapter, and of the model whose queue it joins.
    model: str = ""
    queue: str = ""
    # `max_queue` is that model's, and holds for this request when it returns from a pause too.
    has_own_max_queue: bool = False

    def parse(self, reply: Any) -> Created | Refusal:
        if isinstance(reply, bytes):
            return cast(Refusal, reply.decode())
        request_id, same_body = reply
        return Created(request_id.decode(), same_body)


class InboxEntry(NamedTuple):
    id: str
    fields: dict[bytes, bytes]


@dataclass(frozen=True)
class ReadInbox(Operation[list[InboxEntry]]):
    """Gives fewer than `count` if they are large. What is too long comes cut, but still too long."""

    count: int
    max_request_bytes: int
    max_fields: int
    # An entry's id.
    after: str = "0-0"

    def parse(self, reply: Any) -> list[InboxEntry]:
        return [InboxEntry(entry_id.decode(), _to_dict(fields)) for entry_id, fields in reply]


@dataclass(frozen=True)
class Ingest(Operation[Summary | Literal["no_room"] | None]):
    """Turns an inbox entry into a request. If `id` is in use, it fails under the entry's id.

    An entry that the memory budget has no room for stays in the inbox.
    """

    entry: str
    id: str
    created: int
    retention: int
    duplicate_id_error: str
    too_large_error: str
    error: str | None = None
    request: bytes | None = None
    priority: int = 0
    timeout: int | None = None
    queue_class: QueueClass = "inbox"
    model: str = ""
    queue: str = ""

    def parse(self, reply: Any) -> Summary | Literal["no_room"] | None:
        if reply == b"no_room":
            return "no_room"
        return _summary(reply) if reply else None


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
    # Differs from `event_count` only if the log was damaged.
    log_length: int
    # Of its last output, or before any those that `accepted` promised. Empty with neither, and in format 1.
    numerics: str = ""


@dataclass(frozen=True)
class Begin(Operation[Record | None]):
    """Starts an attempt, which locks out all earlier ones."""

    id: str
    attempt: str
    broker: str

    def parse(self, reply: Any) -> Record | None:
        if not reply:
            return None
        format, request, job, fingerprint, event_count, log_length, numerics = reply
        return Record(
            format=format.decode(),
            request=request or b"",
            job=job or None,
            fingerprint=fingerprint.decode(),
            event_count=event_count,
            log_length=log_length,
            numerics=numerics.decode(),
        )


class TokenPage(NamedTuple):
    # As protocol/token_ids.py describes. Empty for as long as the request is being migrated.
    packed: bytes
    is_last: bool


@dataclass(frozen=True)
class ReadTokens(Operation[TokenPage | None]):
    """Reads on in what earlier attempts logged. Gives None when `attempt` is not the current one."""

    id: str
    attempt: str
    offset: int
    max_bytes: int

    def parse(self, reply: Any) -> TokenPage | None:
        return TokenPage(*reply) if reply else None


@dataclass(frozen=True)
class Accept(SummaryOperation):
    """Stores the tokenized job and logs `accepted`."""

    id: str
    attempt: str
    job: bytes
    fingerprint: str
    event: str
    prompt_tokens: int
    num_seqs: int = 1
    # Those that the event's fingerprint stands for, if it has one.
    numerics: str = ""


@dataclass(frozen=True)
class Requeue(SummaryOperation):
    """Gives up an attempt. `crashed_role` is that of the stage that died holding it, if one did."""

    id: str
    attempt: str
    crashed_role: str | None
    # The number of crashes after which a request runs in isolation.
    isolate_after: int


@dataclass(frozen=True)
class NoteProgress(SummaryOperation):
    """Clears a request's crashes, as an event does, but at most `max_reprieves` times between events."""

    id: str
    attempt: str
    max_reprieves: int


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
    # The events' tokens, packed.
    tokens: bytes = b""
    # Output that waits in the detokenizer for its turn in the log. There must be room for it too.
    waiting_bytes: int = 0
    # With an attempt's first events: its worker's fingerprint and numerics.
    origin: tuple[str, str] | None = None
    # Of its prompts, if that has risen. It counts only from the request's first run on a worker.
    cached_tokens: int | None = None


@dataclass(frozen=True)
class Append(Operation[list[bool]]):
    """An entry is written only from the current attempt, and only at the next number.

    One that the memory budget has no room for is not written, and its request fails.
    """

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
    """Says that these requests have a reader, which queues a paused one again once the limits allow."""

    ids: list[str]
    max_queue: int
    max_tenant_requests: int
    tenant: str | None = None
    # A gateway that their events are to be published to from now on.
    follower: str | None = None

    def parse(self, reply: Any) -> list[Renewal | None]:
        return [_renewal(found) if found else None for found in reply]


@dataclass(frozen=True)
class Unfollow(Operation[object]):
    ids: list[str]
    follower: str


class Page(NamedTuple):
    state: str
    digest: str
    event_count: int
    events: list[bytes]
    # Only with the first page, and if asked for.
    dialect_state: bytes


@dataclass(frozen=True)
class Read(Operation[Page | None]):
    """Gives fewer than `count` events if they are large."""

    id: str
    first: int
    count: int
    tenant: str | None = None
    with_dialect_state: bool = False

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


class SweepPage(NamedTuple):
    summaries: list[Summary]
    # None on the last page.
    cursor: str | None
    more_timers_are_due: bool
    at_maxmemory: bool


@dataclass(frozen=True)
class Sweep(Operation[SweepPage]):
    """Applies some deadlines, pauses and expiries that are due, then lists a page of the active requests.

    A request that is there from the first page to the last is on at least one. The first sets the budget.
    """

    deadline_error: str
    cursor: str | None = None
    memory_budget: int | None = None
    evict_finished: bool = False

    def parse(self, reply: Any) -> SweepPage:
        summaries, cursor, more_timers_are_due, has_room = reply
        return SweepPage(
            summaries=[_summary(found) for found in summaries],
            cursor=cursor.decode() if cursor else None,
            more_timers_are_due=more_timers_are_due,
            at_maxmemory=not has_room,
        )


class ModelTotals(NamedTuple):
    # Only those about tokens, latencies and how requests ended are kept by model.
    counts: dict[str, int]
    unfinished: int


def _counts(fields: list[bytes]) -> dict[str, int]:
    return {name.decode(): int(value) for name, value in _to_dict(fields).items()}


class Totals(NamedTuple):
    counts: dict[str, int]
    backlog: int
    # The upper ends of the histograms' buckets.
    bounds: list[int]
    memory_used: int
    memory_budget: int
    by_model: dict[str, ModelTotals]


@dataclass(frozen=True)
class Count(Operation[Totals]):
    """Adds to the metrics' totals, and reads them all."""

    added: dict[str, int]
    # The keys of the models to read too.
    models: tuple[str, ...] = ()

    def parse(self, reply: Any) -> Totals:
        metrics, backlog, bounds, memory_used, memory_budget, of_models = reply
        by_model = {
            key: ModelTotals(_counts(fields), unfinished)
            for key, (fields, unfinished) in zip(self.models, of_models, strict=True)
        }
        return Totals(_counts(metrics), backlog, bounds, memory_used, memory_budget, by_model)
