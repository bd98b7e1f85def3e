"""Moves each request from Redis to a tokenizer, then to a worker, and back after any fault.

Messages, store results and the time come in; messages and store operations go out, through
`outbox` and `operations`. Operations must be run in order. Nothing here is more than a cache:
when in doubt a request is forgotten, and the next sweep of Redis brings it back.
"""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from broker.inbox import ingest_operation
from broker.peers import Peer, Peers
from broker.request_queue import RequestQueue
from broker.request_state import RequestState
from broker.resume import ResumePoint, read_record
from tokenline.errors import DeadlineExceeded, ErrorRecord, RequestCrashed, TokenlineError, Unavailable
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.events import accepted_event, error_event
from tokenline.protocol.request import Job, Request
from tokenline.protocol.token_ids import pack_token_ids
from tokenline.runtime.logs import with_request_id
from tokenline.runtime.settings import Settings
from tokenline.store import operations as store

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
# Only a sweep shows that an isolated request has made progress, and others are waiting for that.
ISOLATION_SWEEP_SECONDS = 0.1
INBOX_SECONDS = 0.1
# A request that was on this many crashed processes without progress runs in isolation next.
ISOLATE_AFTER_CRASHES = 2
_MAX_INBOX_READ = 32
_INBOX_BUSY_SECONDS = 10
_DEADLINE_EVENT = error_event(DeadlineExceeded("The request's `timeout` passed.", "timeout").to_record())

# What a queued request waits for: its turn to run in isolation, or a free slot on a stage of that role.
QueueName = Literal["isolation", "tokenizer", "worker"]


class Dispatcher:
    def __init__(self, settings: Settings, status: wire.StageStatus, random_id: Callable[[], str]) -> None:
        self.identity = random_id()
        self.outbox: list[wire.Addressed] = []
        self.operations: list[store.Operation[Any]] = []
        self.peers = Peers()
        self.requests: dict[str, RequestState] = {}
        self._settings = settings
        self._status = status
        self._random_id = random_id
        self._by_attempt: dict[str, RequestState] = {}
        # In the order in which they are served.
        self._queues: dict[QueueName, RequestQueue] = {
            "isolation": RequestQueue(),
            "tokenizer": RequestQueue(),
            "worker": RequestQueue(),
        }
        # Requests that are waiting for Redis to begin their attempt, and the queue that each has left.
        self._starting: dict[RequestState, QueueName] = {}
        self._count_by_queue_class: Counter[str] = Counter()
        self._now = 0.0
        # Rises with each of the broker's heartbeats and sweeps, to tell whether a report predates a change.
        self._epoch = 1
        # The epoch of the sweep in flight, if there is one.
        self._sweep_epoch: int | None = None
        self._inbox_operations_in_flight = 0
        self._inbox_busy_until = 0.0
        self._next_welcome_at = 0.0
        self._next_sweep_at = 0.0
        self._next_inbox_read_at = 0.0
        self._store_is_up = False
        self._all_roles_seen_at: float | None = None

    def receive(self, sender: str, message: wire.Message, now: float) -> None:
        self._now = now
        req_state = self._by_attempt.get(getattr(message, "attempt", ""))
        match message:
            case wire.Heartbeat():
                self._on_heartbeat(sender, message)
            case wire.Goodbye():
                self.remove_peer(sender, crashed=False)
            case wire.Submit(request_id) if request_id not in self.requests:
                self.operations.append(store.Describe(request_id))
            case wire.TokenizerCall() if tokenizer := self.peers.least_loaded("tokenizer"):
                self.outbox.append((tokenizer.identity, message))
            case wire.Tokenized(attempt, job) if req_state and self.peers.worker_statuses():
                self._accept(req_state, attempt, job)
            case wire.Failed(error=error) if req_state:
                self._fail(req_state, error)
            case wire.Released(ended=True) if req_state:
                self._forget(req_state)
            case wire.Released() | wire.Tokenized() if req_state:
                self._recover(req_state)

    def remove_peer(self, identity: str, crashed: bool = True) -> None:
        peer = self.peers.by_identity.pop(identity, None)
        if peer is None:
            return
        role = peer.status.role
        level = logging.WARNING if crashed and role != "gateway" else logging.DEBUG
        logger.log(
            level,
            "Lost the %s with pid %d; recovering %d requests",
            role,
            peer.status.pid,
            len(peer.requests),
        )
        for req_state in list(peer.requests):
            logger.info("Recovering a request from that %s", role, extra=with_request_id(req_state.id))
            self._recover(req_state, crashed_role=role if crashed else None)

    def on_store_result(self, operation: store.Operation[Any], result: Any, now: float) -> None:
        """Takes an operation's result, or the Unavailable error that it raised."""
        self._now = now
        if isinstance(result, Unavailable):
            # Nothing was learned, which is handled just like a request that Redis does not have.
            result = None
        if isinstance(operation, store.ReadInbox | store.Ingest):
            self._inbox_operations_in_flight -= 1
        match operation:
            case store.Sweep():
                self._on_sweep(result)
            case store.ReadInbox() if result:
                self._on_inbox_entries(result)
            case store.Describe() | store.Ingest() if result and result.id not in self.requests:
                self._track(result)
            case store.Begin() | store.Accept() | store.Requeue() | store.End():
                self._on_request_result(operation, result)

    def advance(self, now: float) -> float:
        """Call after each batch of input. Returns the time by which to call it again."""
        self._now = now
        if now >= self._next_welcome_at:
            self._next_welcome_at = now + wire.HEARTBEAT_SECONDS
            self._remove_silent_peers()
            self._fail_requests_waiting_for_missing_roles()
            self._welcome(list(self.peers.by_identity.values()))
        if now >= self._next_sweep_at and self._sweep_epoch is None:
            self._start_sweep()
        # Even tokenizing needs a worker, for its limits and its fingerprint.
        if self.peers.worker_statuses():
            self._start_attempts()
        if not self.peers.missing_roles():
            self._read_inbox()
        timers = (self._next_welcome_at, self._next_sweep_at, self._next_inbox_read_at)
        return min(due_at for due_at in timers if due_at > now)

    # Liveness

    def _on_heartbeat(self, sender: str, heartbeat: wire.Heartbeat) -> None:
        peer = self.peers.by_identity.get(sender)
        if peer is None:
            if reason := self.peers.refusal_reason(heartbeat.status):
                logger.warning("Refused a %s: %s", heartbeat.status.role, reason)
                self.outbox.append((sender, wire.Refusal(reason)))
                return
            gateways = self.peers.with_role("gateway")
            peer = Peer(sender, heartbeat.status, self._now)
            self.peers.by_identity[sender] = peer
            self._welcome([peer, *gateways])
        peer.status = heartbeat.status
        peer.last_heartbeat_at = self._now
        for attempt in heartbeat.held:
            if self._by_attempt.get(attempt) not in peer.requests:
                self.outbox.append((sender, wire.Abort(attempt)))
        self._check_for_dropped_attempts(peer, heartbeat)

    def _check_for_dropped_attempts(self, peer: Peer, heartbeat: wire.Heartbeat) -> None:
        """Finds attempts that were sent to the peer before its heartbeat, and that it does not report."""
        held = set(heartbeat.held)
        for req_state in list(peer.requests):
            # An epoch that this broker has not reached yet is left over from the broker before.
            is_conclusive = req_state.epoch < heartbeat.epoch <= self._epoch
            if req_state.attempt is None or req_state.attempt in held or not is_conclusive:
                continue
            if peer.status.role == "worker":
                # It may simply have finished. Only the detokenizer can tell.
                self.outbox.append((req_state.assigned_to["detokenizer"], wire.WorkerDone(req_state.attempt)))
            else:
                self._recover(req_state)

    def _welcome(self, peers: list[Peer]) -> None:
        self._epoch += 1
        peer_statuses = [peer.status_with_requests() for peer in self.peers.by_identity.values()]
        missing = self.peers.missing_roles()
        if not self._store_is_up:
            missing += ("redis",)
        cluster = wire.ClusterStatus(
            stages=(self._status, *peer_statuses),
            missing=missing,
            queued=sum(map(len, self._queues.values())),
        )
        for peer in peers:
            welcome = wire.Welcome(self._epoch, cluster if peer.status.role == "gateway" else None)
            self.outbox.append((peer.identity, welcome))

    def _remove_silent_peers(self) -> None:
        timeout = max(self._settings.stall_timeout / 4, 4 * wire.HEARTBEAT_SECONDS)
        for peer in list(self.peers.by_identity.values()):
            if self._now - peer.last_heartbeat_at > timeout:
                self.remove_peer(peer.identity)

    def _fail_requests_waiting_for_missing_roles(self) -> None:
        missing = self.peers.missing_roles()
        timeout = self._settings.unavailable_timeout
        if not missing or self._all_roles_seen_at is None:
            self._all_roles_seen_at = self._now
        if self._now - self._all_roles_seen_at <= timeout:
            return
        error = Unavailable(f"No {' or '.join(missing)} has been up for {timeout:g} s.").to_record()
        for queue in self._queues.values():
            for req_state in queue.requests():
                if self._now - req_state.queued_at > timeout:
                    self._fail(req_state, error)

    # Learning from Redis

    def _start_sweep(self) -> None:
        interval = ISOLATION_SWEEP_SECONDS if self._is_isolating() else SWEEP_SECONDS
        self._next_sweep_at = self._now + interval
        self._epoch += 1
        self._sweep_epoch = self._epoch
        self.operations.append(store.Sweep(_DEADLINE_EVENT))

    def _on_sweep(self, summaries: list[store.Summary] | None) -> None:
        assert self._sweep_epoch is not None
        self._store_is_up = summaries is not None
        if summaries is not None:
            self._reconcile(summaries, self._sweep_epoch)
        self._sweep_epoch = None

    def _reconcile(self, summaries: list[store.Summary], sweep_epoch: int) -> None:
        by_id = {summary.id: summary for summary in summaries}
        for req_state in list(self.requests.values()):
            if req_state.epoch >= sweep_epoch:
                continue
            summary = by_id.get(req_state.id)
            if summary is None or (summary.attempt or None) != req_state.attempt:
                self._forget(req_state)
            elif req_state.assigned_to and summary.crashes < req_state.summary.crashes:
                # Progress has cleared its count of crashes, which ends its isolation.
                req_state.summary = summary
                for identity in req_state.assigned_to.values():
                    self.peers.by_identity[identity].isolated_request = None
        for summary in summaries:
            if summary.id not in self.requests:
                self._track(summary)

    def _read_inbox(self) -> None:
        if self._now < self._next_inbox_read_at or not self._store_is_up or self._inbox_operations_in_flight:
            return
        # Enough to keep every worker full. The rest stays in Redis.
        window = 2 * sum(worker.max_batch_size for worker in self.peers.worker_statuses())
        num_entries = min(window - self._count_by_queue_class["inbox"], _MAX_INBOX_READ)
        if num_entries <= 0:
            return
        # An inbox that has long been empty is read only when the broker wakes anyway.
        is_busy = self._now < self._inbox_busy_until
        self._next_inbox_read_at = self._now + INBOX_SECONDS if is_busy else self._next_welcome_at
        self._inbox_operations_in_flight += 1
        self.operations.append(store.ReadInbox(num_entries))

    def _on_inbox_entries(self, entries: list[store.InboxEntry]) -> None:
        self._inbox_operations_in_flight += len(entries)
        self.operations += [ingest_operation(entry, self._settings) for entry in entries]
        self._next_inbox_read_at = self._now
        self._inbox_busy_until = self._now + _INBOX_BUSY_SECONDS

    def _update_store(self, req_state: RequestState, operation: store.Operation[Any]) -> None:
        """The request goes on in `_on_request_result`, unless a later operation has replaced this one."""
        req_state.pending_operation = operation
        req_state.epoch = self._epoch
        self.operations.append(operation)

    def _on_request_result(
        self, operation: store.Begin | store.Accept | store.Requeue | store.End, result: Any
    ) -> None:
        req_state = self.requests.get(operation.id)
        if req_state is None or req_state.pending_operation is not operation:
            return
        req_state.pending_operation = None
        if result is None or isinstance(operation, store.End):
            self._forget(req_state)
        elif isinstance(operation, store.Begin):
            self._dispatch(req_state, result)
        else:
            self._enqueue(req_state, result)

    def _track(self, summary: store.Summary) -> None:
        req_state = RequestState(summary, self._epoch)
        self.requests[summary.id] = req_state
        self._count_by_queue_class[summary.queue_class] += 1
        self._enqueue(req_state, summary)

    def _enqueue(self, req_state: RequestState, summary: store.Summary) -> None:
        req_state.summary = summary
        req_state.epoch = self._epoch
        req_state.queued_at = self._now
        if summary.attempt:
            # Redis has an attempt that this broker does not know, or has forgotten.
            self._requeue(req_state, summary.attempt, crashed_role=None)
        elif summary.crashes > ISOLATE_AFTER_CRASHES:
            role = summary.crashed_role
            logger.error("A request crashed a %s in isolation", role, extra=with_request_id(req_state.id))
            error = RequestCrashed(f"The request crashed a {role} even when it ran alone.")
            self._fail(req_state, error.to_record())
        elif summary.crashes == ISOLATE_AFTER_CRASHES:
            self._queues["isolation"].add(req_state)
        elif summary.tokenized:
            self._queues["worker"].add(req_state)
        else:
            self._queues["tokenizer"].add(req_state)

    # Starting attempts

    def _is_isolating(self) -> bool:
        if "isolation" in self._starting.values():
            return True
        return any(peer.isolated_request for peer in self.peers.by_identity.values())

    def _start_attempts(self) -> None:
        for queue_name, queue in self._queues.items():
            while (req_state := queue.peek()) and self._can_start(queue_name, req_state):
                queue.discard(req_state)
                self._starting[req_state] = queue_name
                req_state.attempt = self._random_id()
                self._update_store(req_state, store.Begin(req_state.id, req_state.attempt, self.identity))

    def _can_start(self, queue_name: QueueName, req_state: RequestState) -> bool:
        if queue_name == "isolation":
            return not self._is_isolating() and not self.peers.missing_roles()
        starting_from = list(self._starting.values())
        if "isolation" in starting_from:
            return False
        if queue_name == "worker" and not self.peers.available("detokenizer"):
            return False
        free_slots = self.peers.free_slots(role=queue_name, priority=req_state.summary.priority)
        return free_slots > starting_from.count(queue_name)

    def _dispatch(self, req_state: RequestState, record: store.Record) -> None:
        """Sends an attempt that Redis has begun to the stages that will run it."""
        isolate = self._starting.pop(req_state) == "isolation"
        if not self.peers.worker_statuses():
            self._recover(req_state)
            return
        try:
            work = read_record(record, self.peers.fingerprint())
        except TokenlineError as error:
            self._fail(req_state, error.to_record())
            return
        peers = self._select_peers(req_state, work)
        if peers is None:
            self._recover(req_state)
            return
        assert req_state.attempt is not None
        self._by_attempt[req_state.attempt] = req_state
        req_state.epoch = self._epoch
        req_state.num_seqs = _num_seqs(work)
        req_state.assigned_to = {peer.status.role: peer.identity for peer in peers}
        message = self._dispatch_message(req_state, req_state.attempt, work)
        for peer in peers:
            if isolate and peer.status.role == req_state.summary.crashed_role:
                for other in list(peer.requests):
                    self._recover(other)
                peer.isolated_request = req_state
            peer.assign(req_state)
            self.outbox.append((peer.identity, message))

    def _select_peers(self, req_state: RequestState, work: Request | ResumePoint) -> list[Peer] | None:
        if isinstance(work, Request):
            tokenizer = self.peers.least_loaded("tokenizer")
            return [tokenizer] if tokenizer else None
        detokenizer = self.peers.least_loaded("detokenizer")
        worker = self.peers.select_worker(work.job.prompts[0], req_state.summary.priority, work.job.tenant)
        # The detokenizer is told first, so that it is ready for the first token.
        return [detokenizer, worker] if detokenizer and worker else None

    def _dispatch_message(
        self, req_state: RequestState, attempt: str, work: Request | ResumePoint
    ) -> wire.Message:
        if isinstance(work, Request):
            max_sequence_tokens = min(worker.max_sequence_tokens for worker in self.peers.worker_statuses())
            return wire.Tokenize(attempt, work, max_sequence_tokens, req_state.id)
        return wire.Assignment(
            attempt=attempt,
            request_id=req_state.id,
            job=work.job,
            priority=req_state.summary.priority,
            unfinished={index: pack_token_ids(tokens) for index, tokens in work.unfinished.items()},
            next_event=work.next_event,
            worker=req_state.assigned_to["worker"],
            detokenizer=req_state.assigned_to["detokenizer"],
        )

    # Ending attempts

    def _accept(self, req_state: RequestState, attempt: str, job: Job) -> None:
        self._drop_attempt(req_state, abort=False)
        accept = store.Accept(
            id=req_state.id,
            attempt=attempt,
            job=codec.to_json(job),
            fingerprint=self.peers.fingerprint(),
            event=accepted_event(job, req_state.summary.created),
            prompt_tokens=job.prompt_tokens,
        )
        self._update_store(req_state, accept)

    def _recover(self, req_state: RequestState, crashed_role: str | None = None) -> None:
        """The one way back from every fault: give up the attempt and queue for another."""
        attempt = req_state.attempt or ""
        self._drop_attempt(req_state)
        self._requeue(req_state, attempt, crashed_role)

    def _requeue(self, req_state: RequestState, attempt: str, crashed_role: str | None) -> None:
        requeue = store.Requeue(req_state.id, attempt, crashed_role, isolate_after=ISOLATE_AFTER_CRASHES)
        self._update_store(req_state, requeue)

    def _fail(self, req_state: RequestState, error: ErrorRecord) -> None:
        attempt = req_state.attempt or ""
        logger.info("Failed with %s", error.code, extra=with_request_id(req_state.id))
        self._drop_attempt(req_state)
        self._update_store(req_state, store.End(req_state.id, error_event(error), attempt))

    def _forget(self, req_state: RequestState) -> None:
        self._drop_attempt(req_state)
        del self.requests[req_state.id]
        self._count_by_queue_class[req_state.summary.queue_class] -= 1

    def _drop_attempt(self, req_state: RequestState, abort: bool = True) -> None:
        """Takes the request off its stages and out of every queue. Redis is not told."""
        for identity in req_state.assigned_to.values():
            if peer := self.peers.by_identity.get(identity):
                peer.unassign(req_state)
                if abort and req_state.attempt:
                    self.outbox.append((identity, wire.Abort(req_state.attempt)))
        for queue in self._queues.values():
            queue.discard(req_state)
        self._starting.pop(req_state, None)
        self._by_attempt.pop(req_state.attempt or "", None)
        req_state.attempt = None
        req_state.assigned_to = {}


def _num_seqs(work: Request | ResumePoint) -> int:
    if isinstance(work, Request):
        return 1
    return len(work.unfinished) * work.job.sampling.beam_width
