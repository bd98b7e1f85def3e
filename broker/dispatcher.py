"""Moves each request from Redis to a tokenizer, then to a worker, and back after any fault.

Messages, store results and the time come in; messages and store operations go out, through
`outbox` and `operations`. Operations must be run in order. Nothing here is more than a cache:
when in doubt a request is forgotten, and the next sweep of Redis brings it back.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from broker import assignments
from broker.admission import RouteQueues
from broker.availability import Availability
from broker.cache_affinity import CacheAffinity
from broker.compatibility import check_model
from broker.inbox import InboxReader
from broker.isolation import ISOLATE_AFTER_CRASHES, Isolation
from broker.models.manager import ModelManager
from broker.models.registry import VersionWorkers
from broker.models.router import Placement, route_call
from broker.models.table import Target
from broker.numerics import NumericsAffinity
from broker.peers import Peer, Peers
from broker.request_state import RequestState
from broker.resume import ResumeReader, read_record
from broker.sweeper import Sweeper
from tokenline.errors import ErrorRecord, ModelChanged, RequestCrashed, TokenlineError, Unavailable
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.events import accepted_event, error_event
from tokenline.protocol.request import Job, Request
from tokenline.runtime.liveness import freeze_timeout
from tokenline.runtime.logs import with_request_id
from tokenline.runtime.settings import Settings
from tokenline.store import operations as store
from tokenline.store.model_operations import ReadCatalog, SaveCatalog, ScanPaused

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
        self.models = ModelManager(self.peers, settings, self.identity)
        self._registry, self._router = self.models.registry, self.models.router
        # What waits for a slot on a tokenizer or a worker, and what has one.
        self._admission = RouteQueues()
        self._isolation = Isolation(self.peers)
        self._cache_affinity = CacheAffinity(self.peers, settings)
        self._sweeper = Sweeper(settings)
        self._inbox = InboxReader(self._registry)
        self._availability = Availability(self.peers, self._sweeper, settings.unavailable_timeout)
        # By queue class and model.
        self._num_requests: Counter[tuple[str, str]] = Counter()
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
            case wire.ModelsChanged():
                self._registry.keeper.read_soon()
            case wire.AdapterChecked():
                self.models.changes.on_adapter_checked(sender, message)
            case wire.TokenizerCall():
                self.outbox += route_call(message, self._registry)
            case wire.Tokenized(attempt, job) if req_state and "tokenizer" in req_state.assigned_to:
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
        self._registry.refresh(self._now)
        if crashed:
            self._cache_affinity.on_crashed(peer, self._now)
        role = peer.status.role
        level = logging.WARNING if crashed and role not in ("gateway", "launcher") else logging.DEBUG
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
            case ReadCatalog() | SaveCatalog() | ScanPaused():
                self._submit(self.models.on_store_result(operation, result, now))
            case store.ReadInbox():
                self.operations += self._inbox.on_entries(result, self._inbox_room, now)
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
        self._submit(self.models.advance(self.outbox, now))
        if now >= self._next_welcome_at:
            self._next_welcome_at = now + wire.HEARTBEAT_SECONDS
            self._remove_silent_peers()
            self._fail_requests_stranded_by_an_outage()
            self._registry.has_news = True
        if self._registry.has_news:
            self._registry.has_news = False
            self._welcome(list(self.peers.by_identity.values()))
        if now >= self._sweeper.due_at and not self._sweeper.is_running:
            self._start_sweep()
        for affinity in self._affinities():
            for req_state in affinity.take_released(now):
                self._enqueue(req_state, req_state.summary)
        self._start_attempts()
        if not self._availability.missing and self._registry.keeper.is_loaded:
            self._submit(self._inbox.read_if_due(self._inbox_room, now, next_wake_at=self._next_welcome_at))
        timers = (self._next_welcome_at, self._sweeper.due_at, self._inbox.due_at)
        return min(due_at for due_at in timers if due_at > now)

    def _submit(self, operation: store.Operation[Any] | None) -> None:
        if operation:
            self.operations.append(operation)

    def _affinities(self) -> list[NumericsAffinity | CacheAffinity]:
        return [*(workers.affinity for workers in self._registry.by_version.values()), self._cache_affinity]

    def _waiting_requests(self) -> list[RequestState]:
        queues = self._isolation.queue, self._admission, *self._affinities()
        return [req_state for queue in queues for req_state in queue.requests()]

    # Liveness

    def _on_heartbeat(self, sender: str, heartbeat: wire.Heartbeat) -> None:
        peer = self.peers.by_identity.get(sender)
        if peer is None:
            if reason := self._registry.static_models.refusal_reason(
                heartbeat.status, self._registry.catalog
            ):
                logger.warning("Refused a %s: %s", heartbeat.status.role, reason)
                self.outbox.append((sender, wire.Refusal(reason)))
                return
            peer = Peer(sender, heartbeat.status)
            self.peers.by_identity[sender] = peer
            self._registry.refresh(self._now)
            self._cache_affinity.on_joined(peer, self._now)
            self._welcome([peer])
        peer.status = heartbeat.status
        peer.missed_heartbeats = 0
        for attempt in heartbeat.held:
            req_state = self._by_attempt.get(attempt)
            if req_state is None or req_state not in peer.requests:
                self.outbox.append((sender, wire.Abort(attempt)))
                self._cache_affinity.locate(attempt, peer)
            elif peer.has_set_aside(req_state):
                self._admission.discard(req_state)
        for attempt, num_seqs in heartbeat.progress.items():
            req_state = self._by_attempt.get(attempt)
            if req_state and req_state in peer.requests:
                self._on_progress(req_state, attempt, num_seqs)
        if heartbeat.set_aside or peer.set_aside:
            self._update_set_aside(peer, heartbeat.set_aside)
        self._check_for_dropped_attempts(peer, heartbeat)

    def _update_set_aside(self, worker: Peer, attempts: tuple[str, ...]) -> None:
        """Requests that wait for an adapter lend their slots to those that can run."""
        before = worker.set_aside
        worker.choose_set_aside(filter(None, map(self._by_attempt.get, attempts)))
        for req_state in worker.set_aside - before:
            self._admission.discard(req_state)
        for req_state in before - worker.set_aside:
            if req_state in worker.requests:
                self._admission.count_as_admitted(req_state)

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
            self._admission.count_as_admitted(req_state)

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
        has_gateway = any(peer.status.role == "gateway" for peer in peers)
        for_gateways = wire.Welcome(self._epoch, self._cluster_status() if has_gateway else None)
        for peer in peers:
            is_gateway = peer.status.role == "gateway"
            welcome = for_gateways if is_gateway else self.models.welcome_for(peer, self._epoch, self._now)
            self.outbox.append((peer.identity, welcome))

    def _cluster_status(self) -> wire.ClusterStatus:
        stages = [peer for peer in self.peers.by_identity.values() if peer.status.role != "launcher"]
        num_queued: Counter[str] = Counter()
        for route, queue in self._admission.by_route.items():
            num_queued[route.queue] += len(queue)
        return wire.ClusterStatus(
            stages=(self._status, *(peer.status_for_gateways() for peer in stages)),
            missing=self._availability.missing,
            queued=num_queued.total() + len(self._isolation.queue) + sum(map(len, self._affinities())),
            store_error=self._availability.store_error,
            models=self.models.cards(num_queued),
            changes=self.models.changes.describe_pending(),
        )

    def _remove_silent_peers(self) -> None:
        stall_timeout = self._settings.stall_timeout
        max_missed = max(stall_timeout / 4, freeze_timeout(stall_timeout)) / wire.HEARTBEAT_SECONDS
        for peer in list(self.peers.by_identity.values()):
            peer.missed_heartbeats += 1
            if peer.missed_heartbeats > max_missed:
                self.remove_peer(peer.identity)

    def _fail_requests_stranded_by_an_outage(self) -> None:
        now, timeout = self._now, self._settings.unavailable_timeout
        routes = {route for route, queue in self._admission.by_route.items() if queue}
        routes.update(suspect.route for suspect in self._isolation.queue.requests())
        # The broker can end nothing while it cannot write.
        down = set() if self.store_error else {route for route in routes if self._router.place(route) is None}
        overdue = self._availability.overdue_routes(down, now)
        outage = self._availability.overdue_error(now)
        if not (outage or overdue):
            return
        for req_state in self._waiting_requests():
            if (outage or req_state.route in overdue) and now - req_state.queued_at > timeout:
                error = outage or Unavailable(f"The request's model could not be served for {timeout:g} s.")
                self._fail(req_state, error.to_record())

    # Learning from Redis

    def _start_sweep(self) -> None:
        interval = ISOLATION_SWEEP_SECONDS if self._isolation.is_in_use else SWEEP_SECONDS
        self._epoch += 1
        self.operations.append(self._sweeper.begin(self._epoch, next_due_at=self._now + interval))

    def _on_sweep_page(self, page: store.SweepPage) -> None:
        sweeper = self._sweeper
        self.models.note_needed({summary.fingerprint for summary in page.summaries}, self._now)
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
        self._submit(self.models.after_sweep(self._now))

    def _inbox_room(self, key: str) -> int:
        """Enough to keep each of the model's workers full. The rest stays in Redis."""
        model = self._registry.table.models.get(key)
        workers = self._registry.workers_of(model.version) if model else []
        return 2 * sum(worker.capacity for worker in workers) - self._num_requests["inbox", key]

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
        self._num_requests[summary.queue_class, summary.queue] += 1
        self._enqueue(req_state, summary)

    def _enqueue(self, req_state: RequestState, summary: store.Summary) -> None:
        req_state.summary = summary
        req_state.epoch = self._epoch
        req_state.queued_at = self._now
        self.models.note_needed([summary.fingerprint], self._now)
        workers = self._workers_for(summary)
        if summary.attempt:
            # Redis has an attempt that this broker does not know, or has forgotten.
            req_state.inherited_attempt = summary.attempt if summary.tokenized else ""
            self._requeue(req_state, summary.attempt, crashed_role=None)
        elif summary.crashes > ISOLATE_AFTER_CRASHES:
            role = summary.crashed_role
            logger.error("A request crashed a %s in isolation", role, extra=with_request_id(req_state.id))
            error = RequestCrashed(f"The request crashed a {role} even when it ran alone.")
            self._fail(req_state, error.to_record())
        elif workers and workers.affinity.must_wait(summary.numerics, self._now):
            workers.affinity.add(req_state)
        elif summary.crashes == ISOLATE_AFTER_CRASHES:
            self._isolation.queue.add(req_state)
        elif self._cache_affinity.must_wait(req_state, self._now):
            self._cache_affinity.add(req_state)
        elif summary.tokenized:
            req_state.slots = self._worker_slots(summary, summary.num_seqs)
            self._admission.add(req_state)
        else:
            req_state.slots = self.peers.tokenizer_slots(summary.stored_bytes)
            self._admission.add(req_state)

    def _workers_for(self, summary: store.Summary) -> VersionWorkers | None:
        return self._registry.by_version.get(self._registry.version_for(summary.fingerprint))

    def _worker_slots(self, summary: store.Summary, num_seqs_left: int) -> int:
        num_tokens_left = summary.num_tokens * num_seqs_left // max(summary.num_seqs, num_seqs_left, 1)
        workers = self._workers_for(summary)
        return workers.peers.worker_slots(num_seqs_left, num_tokens_left) if workers else num_seqs_left

    # Starting attempts

    def _start_attempts(self) -> None:
        """Each start leads to a result from Redis, and so to another turn, which starts more."""
        if self._isolation.queue and not self._availability.missing:
            suspect = self._isolation.start_next(lambda route: self._router.place(route) is not None)
            if suspect:
                self._begin_attempt(suspect)
        if self._isolation.starting:
            return
        for route, admission in list(self._admission.by_route.items()):
            placement = self._router.place(route) if admission else None
            if isinstance(placement, TokenlineError):
                for req_state in admission.requests()[:_MAX_STARTS_PER_TURN]:
                    self._fail(req_state, placement.to_record())
            elif placement:
                stages = (
                    placement.workers.peers.available("worker")
                    if route.fingerprint
                    else placement.text_stages
                )
                capacity = sum(stage.capacity for stage in stages)
                for _ in range(_MAX_STARTS_PER_TURN):
                    if not (admitted := admission.admit_next(capacity)):
                        break
                    self._begin_attempt(admitted)

    def _begin_attempt(self, req_state: RequestState) -> None:
        req_state.attempt = self._random_id()
        self._update_store(req_state, store.Begin(req_state.id, req_state.attempt, self.identity))

    def _go_on_reading(
        self, req_state: RequestState, attempt: str, result: store.Record | store.TokenPage
    ) -> None:
        """Reads what Redis has of an attempt that it has begun, and dispatches it once that is whole."""
        # After every page, since the workers can be replaced between two.
        placement = self._router.place(req_state.route)
        if placement is None:
            self._recover(req_state)
            return
        try:
            if isinstance(placement, TokenlineError):
                raise placement
            if isinstance(result, store.Record):
                work = read_record(result)
            else:
                assert req_state.resume_reader is not None
                work = req_state.resume_reader
                work.add_page(result)
            if isinstance(work, Request) == req_state.summary.tokenized:
                # Redis has lost its last writes, and the request is no longer where the summary has it.
                self._recover(req_state)
                return
            if isinstance(work, Request) and not self._target_of(req_state).is_put:
                check_model(work, [peer.status for peer in placement.workers.all])
        except TokenlineError as error:
            self._fail(req_state, error.to_record())
            return
        if isinstance(work, ResumeReader) and not work.is_complete:
            req_state.resume_reader = work
            self._update_store(req_state, work.next_read(req_state.id, attempt))
        else:
            req_state.resume_reader = None
            self._dispatch(req_state, attempt, work, placement)

    def _target_of(self, req_state: RequestState) -> Target:
        """Its name may have been deleted since it was queued, or given to an adapter of another model."""
        summary, table = req_state.summary, self._registry.table
        target = table.targets.get(summary.model)
        if target is None:
            raise table.not_found(summary.model)
        if target.queue != summary.queue:
            raise ModelChanged(f"{summary.model} became another model's adapter before the request began.")
        return target

    def _dispatch(
        self, req_state: RequestState, attempt: str, work: Request | ResumeReader, placement: Placement
    ) -> None:
        """Sends an attempt to the stages that will run it."""
        message: wire.Tokenize | wire.Assignment
        if isinstance(work, Request):
            peers, message = assignments.for_tokenizer(req_state, attempt, work, placement)
            slots = self.peers.tokenizer_slots(req_state.summary.stored_bytes)
        else:
            kv_cache_id = self._cache_affinity.cache_of(req_state)
            if not (worker := assignments.select_worker(req_state, work, placement, kv_cache_id, self._now)):
                self._recover(req_state)
                return
            peers, message = assignments.for_worker(req_state, attempt, work, placement, worker)
            slots = self._worker_slots(req_state.summary, work.num_seqs)
            placement.workers.promises.track(req_state.id, worker.numerics)
            req_state.kv_cache_id, req_state.inherited_attempt = worker.kv_cache_id, ""
        isolate = self._isolation.starting is req_state
        self._leave_queues(req_state)
        req_state.slots = slots
        self._admission.count_as_admitted(req_state)
        self._by_attempt[attempt] = req_state
        req_state.version = placement.version
        req_state.epoch = self._epoch
        req_state.assigned_to = {peer.status.role: peer.identity for peer in peers}
        for peer in peers:
            if isolate and peer.status.role == req_state.summary.crashed_role:
                for other in list(peer.requests):
                    self._recover(other)
                peer.isolated_request = req_state
            peer.assign(req_state)
            self.outbox.append((peer.identity, message))

    # Ending attempts

    def _accept(self, req_state: RequestState, attempt: str, job: Job) -> None:
        """Binds the request to a version and an adapter, unless its model has changed since it was sent."""
        registry, summary, version = self._registry, req_state.summary, req_state.version
        target, text = registry.table.targets.get(summary.model), registry.text_need(summary.queue, version)
        text_status = text and text.status_on(self.peers.by_identity[req_state.assigned_to["tokenizer"]])
        is_served = registry.workers_of(version) and not self._router.is_draining(summary.queue)
        if not (
            is_served
            and text_status
            and target
            and (target.queue, target.version) == (summary.queue, version)
        ):
            self._recover(req_state)
            return
        job = replace(job, adapter=target.adapter)
        promise = registry.by_version[version].promises.make(
            req_state.id, job, text_status.template_fingerprint
        )
        self.models.note_needed([version], self._now)
        self._drop_attempt(req_state, abort=False)
        accept = store.Accept(
            id=req_state.id,
            attempt=attempt,
            job=codec.to_json(job),
            fingerprint=version,
            event=accepted_event(
                job, req_state.summary.created, promise.fingerprint, target.public_version, target.key
            ),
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
        for workers in self._registry.by_version.values():
            workers.promises.forget(req_state.id)
        del self.requests[req_state.id]
        self._num_requests[req_state.summary.queue_class, req_state.summary.queue] -= 1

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
        self._admission.discard(req_state)
        for affinity in self._affinities():
            affinity.discard(req_state)
