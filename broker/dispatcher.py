"""Moves each request from Redis to a tokenizer, then to a worker, and back after any fault.

Messages, store results and the time come in; messages and store operations go out, through
`outbox` and `operations`. Operations must be run in order. Nothing here is more than a cache:
when in doubt a request is forgotten, and the next sweep of Redis brings it back.
"""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from broker.admission import AdmissionQueue
from broker.availability import Availability
from broker.cache_affinity import CacheAffinity
from broker.compatibility import check_model, numerics_change
from broker.inbox import InboxReader
from broker.isolation import ISOLATE_AFTER_CRASHES, Isolation
from broker.numerics import NumericsAffinity
from broker.peers import Peer, Peers
from broker.promises import Promises
from broker.request_queue import RequestQueue
from broker.request_state import RequestState
from broker.resume import ResumeReader, read_record
from broker.sweeper import Sweeper
from tokenline.errors import ErrorRecord, RequestCrashed, TokenlineError
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.events import accepted_event, error_event
from tokenline.protocol.request import Job, Request
from tokenline.runtime.liveness import freeze_timeout
from tokenline.runtime.logs import with_request_id
from tokenline.runtime.settings import Settings
from tokenline.store import operations as store

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
# A sweep shows that an isolated request has logged an event, and others are waiting for that.
ISOLATION_SWEEP_SECONDS = 0.1
_MAX_STARTS_PER_TURN = 64

RequestOperation = store.Begin | store.ReadTokens | store.Accept | store.Requeue | store.End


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
        # What waits for a slot on a stage of each role, and what has one.
        self._admission = {"tokenizer": AdmissionQueue(), "worker": AdmissionQueue()}
        self._isolation = Isolation(self.peers)
        self._affinity = NumericsAffinity(self.peers, settings)
        self._cache_affinity = CacheAffinity(self.peers, settings)
        self._promises = Promises(self.peers)
        self._queues: list[RequestQueue | AdmissionQueue | NumericsAffinity | CacheAffinity] = [
            self._isolation.queue,
            self._affinity,
            self._cache_affinity,
            *self._admission.values(),
        ]
        self._sweeper = Sweeper(settings)
        self._inbox = InboxReader(settings)
        self._availability = Availability(self.peers, self._sweeper, settings.unavailable_timeout)
        self._count_by_queue_class: Counter[str] = Counter()
        self._now = 0.0
        # Rises with each of the broker's heartbeats and sweeps, to tell whether a report predates a change.
        self._epoch = 1
        self._next_welcome_at = 0.0

    @property
    def store_error(self) -> str:
        """Why the broker cannot write to Redis. Empty if it can."""
        return self._sweeper.store_error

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
            case wire.Tokenized(attempt, job) if req_state and self._can_accept(req_state):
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
        self._affinity.on_workers_changed(self._now)
        if crashed:
            self._cache_affinity.on_crashed(peer, self._now)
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
        """Takes an operation's result, or the error that it raised."""
        self._now = now
        error = result if isinstance(result, TokenlineError) else None
        if error:
            # Nothing was learned, which is handled just like a request that Redis does not have.
            result = None
        match operation:
            case store.Sweep() if error:
                self._sweeper.on_error(error)
            case store.Sweep():
                self._on_sweep_page(result)
            case store.ReadInbox():
                self.operations += self._inbox.on_entries(result or [], self._max_model_len(), now)
            case store.Ingest():
                self._inbox.on_ingested(left_in_inbox=result == "no_room" or error is not None, now=now)
                self._track_if_new(result)
            case store.Describe():
                self._track_if_new(result)
            case store.NoteProgress(attempt=attempt) if result and attempt in self._by_attempt:
                self._isolation.end_if_cleared(self._by_attempt[attempt], result)
            case store.Begin() | store.ReadTokens() | store.Accept() | store.Requeue() | store.End():
                self._on_request_result(operation, result)

    def advance(self, now: float) -> float:
        """Call after each batch of input. Returns the time by which to call it again."""
        self._now = now
        if now >= self._next_welcome_at:
            self._next_welcome_at = now + wire.HEARTBEAT_SECONDS
            self._remove_silent_peers()
            self._fail_requests_stranded_by_an_outage()
            self._welcome(list(self.peers.by_identity.values()))
        if now >= self._sweeper.due_at and not self._sweeper.is_running:
            self._start_sweep()
        for req_state in self._affinity.take_released(now) + self._cache_affinity.take_released(now):
            self._enqueue(req_state, req_state.summary)
        # Even tokenizing needs a worker, for its limits and its fingerprint.
        if self.peers.worker_statuses():
            self._start_attempts()
        if not self._availability.missing:
            self._read_inbox()
        timers = (self._next_welcome_at, self._sweeper.due_at, self._inbox.due_at)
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
            peer = Peer(sender, heartbeat.status)
            self.peers.by_identity[sender] = peer
            self._affinity.on_workers_changed(self._now)
            self._cache_affinity.on_joined(peer, self._now)
            self._welcome([peer, *gateways])
        peer.status = heartbeat.status
        peer.missed_heartbeats = 0
        for attempt in heartbeat.held:
            req_state = self._by_attempt.get(attempt)
            if req_state is None or req_state not in peer.requests:
                self.outbox.append((sender, wire.Abort(attempt)))
                self._cache_affinity.locate(attempt, peer)
            elif peer.has_set_aside(req_state):
                self._admission["tokenizer"].discard(req_state)
        for attempt, num_seqs in heartbeat.progress.items():
            req_state = self._by_attempt.get(attempt)
            if req_state and req_state in peer.requests:
                self._on_progress(req_state, attempt, num_seqs)
        self._check_for_dropped_attempts(peer, heartbeat)

    def _on_progress(self, req_state: RequestState, attempt: str, num_seqs_left: int) -> None:
        if note := self._isolation.on_progress_report(req_state, attempt):
            self.operations.append(note)
        if req_state.slots <= num_seqs_left:
            return
        slots = self._worker_slots(req_state.summary, num_seqs_left)
        if slots < req_state.slots:
            for identity in req_state.assigned_to.values():
                self.peers.by_identity[identity].release_slots(req_state, req_state.slots - slots)
            req_state.slots = slots
            self._admission["worker"].count_as_admitted(req_state)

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
        cluster = wire.ClusterStatus(
            stages=(self._status, *peer_statuses),
            missing=self._availability.missing,
            queued=sum(map(len, self._queues)),
            store_error=self._availability.store_error,
        )
        for peer in peers:
            welcome = wire.Welcome(self._epoch, cluster if peer.status.role == "gateway" else None)
            self.outbox.append((peer.identity, welcome))

    def _remove_silent_peers(self) -> None:
        stall_timeout = self._settings.stall_timeout
        max_missed = max(stall_timeout / 4, freeze_timeout(stall_timeout)) / wire.HEARTBEAT_SECONDS
        for peer in list(self.peers.by_identity.values()):
            peer.missed_heartbeats += 1
            if peer.missed_heartbeats > max_missed:
                self.remove_peer(peer.identity)

    def _fail_requests_stranded_by_an_outage(self) -> None:
        error = self._availability.overdue_error(self._now)
        if error is None:
            return
        for queue in self._queues:
            for req_state in queue.requests():
                if self._now - req_state.queued_at > self._settings.unavailable_timeout:
                    self._fail(req_state, error.to_record())

    # Learning from Redis

    def _start_sweep(self) -> None:
        interval = ISOLATION_SWEEP_SECONDS if self._isolation.is_in_use else SWEEP_SECONDS
        self._epoch += 1
        self.operations.append(self._sweeper.begin(self._epoch, next_due_at=self._now + interval))

    def _on_sweep_page(self, page: store.SweepPage) -> None:
        sweeper = self._sweeper
        for summary in page.summaries:
            req_state = self.requests.get(summary.id)
            if req_state and req_state.epoch < sweeper.epoch:
                if (summary.attempt or None) == req_state.attempt:
                    self._isolation.end_if_cleared(req_state, summary)
                else:
                    self._forget(req_state)
            self._track_if_new(summary)
        if next_page := sweeper.on_page(page, self._now):
            self.operations.append(next_page)
            return
        for request_id in sorted(self.requests.keys() - sweeper.listed):
            if self.requests[request_id].epoch < sweeper.epoch:
                self._forget(self.requests[request_id])

    def _max_model_len(self) -> int | None:
        limits = [worker.max_sequence_tokens for worker in self.peers.worker_statuses()]
        if limits and self._settings.max_total_tokens:
            limits.append(self._settings.max_total_tokens)
        return min(limits, default=None)

    def _read_inbox(self) -> None:
        # Enough to keep every worker full. The rest stays in Redis.
        window = 2 * sum(worker.max_batch_size for worker in self.peers.worker_statuses())
        num_wanted = window - self._count_by_queue_class["inbox"]
        if read := self._inbox.read_if_due(num_wanted, self._now, next_wake_at=self._next_welcome_at):
            self.operations.append(read)

    def _update_store(self, req_state: RequestState, operation: store.Operation[Any]) -> None:
        """The request goes on in `_on_request_result`, unless a later operation has replaced this one."""
        req_state.pending_operation = operation
        req_state.epoch = self._epoch
        self.operations.append(operation)

    def _on_request_result(self, operation: RequestOperation, result: Any) -> None:
        req_state = self.requests.get(operation.id)
        if req_state is None or req_state.pending_operation is not operation:
            return
        req_state.pending_operation = None
        if result is None or isinstance(operation, store.End):
            self._forget(req_state)
        elif isinstance(operation, store.Begin | store.ReadTokens):
            self._go_on_reading(req_state, operation.attempt, result)
        else:
            self._enqueue(req_state, result)

    def _track_if_new(self, summary: object) -> None:
        if not isinstance(summary, store.Summary) or summary.id in self.requests:
            return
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
            req_state.inherited_attempt = summary.attempt if summary.tokenized else ""
            self._requeue(req_state, summary.attempt, crashed_role=None)
        elif summary.crashes > ISOLATE_AFTER_CRASHES:
            role = summary.crashed_role
            logger.error("A request crashed a %s in isolation", role, extra=with_request_id(req_state.id))
            error = RequestCrashed(f"The request crashed a {role} even when it ran alone.")
            self._fail(req_state, error.to_record())
        elif self._affinity.must_wait(summary.numerics, self._now):
            self._affinity.add(req_state)
        elif summary.crashes == ISOLATE_AFTER_CRASHES:
            self._isolation.queue.add(req_state)
        elif self._cache_affinity.must_wait(req_state, self._now):
            self._cache_affinity.add(req_state)
        elif summary.tokenized:
            req_state.slots = self._worker_slots(summary, summary.num_seqs)
            self._admission["worker"].add(req_state)
        else:
            req_state.slots = self.peers.tokenizer_slots(summary.stored_bytes)
            self._admission["tokenizer"].add(req_state)

    def _worker_slots(self, summary: store.Summary, num_seqs_left: int) -> int:
        num_tokens_left = summary.num_tokens * num_seqs_left // max(summary.num_seqs, num_seqs_left, 1)
        return self.peers.worker_slots(num_seqs_left, num_tokens_left)

    # Starting attempts

    def _start_attempts(self) -> None:
        """Each start leads to a result from Redis, and so to another turn, which starts more."""
        if (
            self._isolation.queue
            and not self._availability.missing
            and (suspect := self._isolation.start_next())
        ):
            self._begin_attempt(suspect)
        if self._isolation.starting:
            return
        for role, admission in self._admission.items():
            if not admission or (role == "worker" and not self.peers.available("detokenizer")):
                continue
            capacity = self.peers.capacity(role)
            for _ in range(_MAX_STARTS_PER_TURN):
                req_state = admission.admit_next(capacity)
                if req_state is None:
                    break
                self._begin_attempt(req_state)

    def _begin_attempt(self, req_state: RequestState) -> None:
        req_state.attempt = self._random_id()
        self._update_store(req_state, store.Begin(req_state.id, req_state.attempt, self.identity))

    def _go_on_reading(
        self, req_state: RequestState, attempt: str, result: store.Record | store.TokenPage
    ) -> None:
        """Reads what Redis has of an attempt that it has begun, and dispatches it once that is whole."""
        if not self.peers.worker_statuses():
            self._recover(req_state)
            return
        try:
            if isinstance(result, store.Record):
                work = read_record(result)
            else:
                assert req_state.resume_reader is not None
                work = req_state.resume_reader
                work.add_page(result)
            # After every page, since the workers can be replaced between two.
            check_model(work, [peer.status for peer in self.peers.with_role("worker")])
        except TokenlineError as error:
            self._fail(req_state, error.to_record())
            return
        if isinstance(work, ResumeReader) and not work.is_complete:
            req_state.resume_reader = work
            self._update_store(req_state, work.next_read(req_state.id, attempt))
        else:
            req_state.resume_reader = None
            self._dispatch(req_state, attempt, work)

    def _dispatch(self, req_state: RequestState, attempt: str, work: Request | ResumeReader) -> None:
        """Sends an attempt to the stages that will run it."""
        peers = self._select_peers(req_state, work)
        if peers is None:
            self._recover(req_state)
            return
        isolate = self._isolation.starting is req_state
        self._leave_queues(req_state)
        if isinstance(work, Request):
            req_state.slots = self.peers.tokenizer_slots(req_state.summary.stored_bytes)
            self._admission["tokenizer"].count_as_admitted(req_state)
        else:
            req_state.slots = self._worker_slots(req_state.summary, work.num_seqs)
            self._admission["worker"].count_as_admitted(req_state)
        self._by_attempt[attempt] = req_state
        req_state.fingerprint = self.peers.fingerprint()
        req_state.epoch = self._epoch
        req_state.assigned_to = {peer.status.role: peer.identity for peer in peers}
        message = self._dispatch_message(req_state, attempt, work)
        for peer in peers:
            if isolate and peer.status.role == req_state.summary.crashed_role:
                for other in list(peer.requests):
                    self._recover(other)
                peer.isolated_request = req_state
            peer.assign(req_state)
            self.outbox.append((peer.identity, message))

    def _select_peers(self, req_state: RequestState, work: Request | ResumeReader) -> list[Peer] | None:
        if isinstance(work, Request):
            tokenizer = self.peers.least_loaded("tokenizer")
            return [tokenizer] if tokenizer else None
        if self._affinity.must_wait(work.numerics, self._now):
            return None
        detokenizer = self.peers.least_loaded("detokenizer")
        worker = self.peers.select_worker(
            work.job.prompts[0],
            req_state.summary.priority,
            work.job.tenant,
            is_preferred=lambda peer: numerics_change(work, peer.status) is None,
            kv_cache_id=self._cache_affinity.cache_of(req_state),
        )
        # The detokenizer is told first, so that it is ready for the first token.
        return [detokenizer, worker] if detokenizer and worker else None

    def _dispatch_message(
        self, req_state: RequestState, attempt: str, work: Request | ResumeReader
    ) -> wire.Message:
        if isinstance(work, Request):
            max_sequence_tokens = min(worker.max_sequence_tokens for worker in self.peers.worker_statuses())
            return wire.Tokenize(attempt, work, max_sequence_tokens, req_state.id)
        worker = self.peers.by_identity[req_state.assigned_to["worker"]]
        self._promises.track(req_state.id, worker.numerics)
        req_state.kv_cache_id, req_state.inherited_attempt = worker.kv_cache_id, ""
        if change := numerics_change(work, worker.status):
            logger.warning(
                "A request goes on with the numerics %s, since no worker has %s; its bits may differ",
                change.new,
                change.old or "those of the release that stored it",
                extra=with_request_id(req_state.id),
            )
        return wire.Assignment(
            attempt=attempt,
            request_id=req_state.id,
            job=work.job,
            priority=req_state.summary.priority,
            unfinished=work.unfinished(),
            next_event=work.next_event,
            worker=worker.identity,
            detokenizer=req_state.assigned_to["detokenizer"],
            background=req_state.is_background,
            fingerprint=worker.status.fingerprint,
            numerics=worker.numerics,
            numerics_change=change,
            logged_checksum=work.logged_checksum,
        )

    # Ending attempts

    def _can_accept(self, req_state: RequestState) -> bool:
        """Whether it is at a tokenizer, and there are workers that have not been replaced since."""
        is_tokenizing = "tokenizer" in req_state.assigned_to
        return (
            is_tokenizing
            and bool(self.peers.worker_statuses())
            and self.peers.fingerprint() == req_state.fingerprint
        )

    def _accept(self, req_state: RequestState, attempt: str, job: Job) -> None:
        tokenizer = self.peers.by_identity[req_state.assigned_to["tokenizer"]]
        promise = self._promises.make(req_state.id, job, tokenizer.status.template_fingerprint)
        self._drop_attempt(req_state, abort=False)
        accept = store.Accept(
            id=req_state.id,
            attempt=attempt,
            job=codec.to_json(job),
            fingerprint=self.peers.fingerprint(),
            event=accepted_event(job, req_state.summary.created, promise.fingerprint),
            prompt_tokens=job.prompt_tokens,
            num_seqs=len(job.fresh_seq_groups()) * job.sampling.beam_width,
            numerics=promise.numerics,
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
        self._promises.forget(req_state.id)
        del self.requests[req_state.id]
        self._count_by_queue_class[req_state.summary.queue_class] -= 1

    def _drop_attempt(self, req_state: RequestState, abort: bool = True) -> None:
        """Takes the request off its stages and out of every queue. Redis is not told."""
        for identity in req_state.assigned_to.values():
            if peer := self.peers.by_identity.get(identity):
                peer.unassign(req_state)
                if abort and req_state.attempt:
                    self.outbox.append((identity, wire.Abort(req_state.attempt)))
        self._leave_queues(req_state)
        self._by_attempt.pop(req_state.attempt or "", None)
        req_state.attempt = None
        req_state.assigned_to = {}
        req_state.resume_reader = None
        req_state.progress_reports = 0

    def _leave_queues(self, req_state: RequestState) -> None:
        self._isolation.discard(req_state)
        self._affinity.discard(req_state)
        self._cache_affinity.discard(req_state)
        for admission in self._admission.values():
            admission.discard(req_state)
