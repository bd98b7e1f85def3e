"""Moves each request from Redis to a tokenizer, then to a worker, and back after any fault.

Messages, store results and the time come in; messages and store operations go out, through
`outbox` and `operations`. Operations must be run in order. Nothing here is more than a cache:
when in doubt a ticket is forgotten, and the next sweep of Redis brings it back.
"""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from broker.inbox import ingestion_of
from broker.peers import Peer, Peers
from broker.records import Progress, read_record
from broker.request_state import RequestQueue, RequestState
from tokenline.errors import DeadlineExceeded, ErrorRecord, RequestCrashed, TokenlineError, Unavailable
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.events import accepted_event, error_event
from tokenline.protocol.request import Request
from tokenline.runtime.logs import with_request_id
from tokenline.runtime.settings import Settings
from tokenline.store import operations as store

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 0.5
INBOX_SECONDS = 0.1
# A request that was on this many crashed processes without progress runs alone next.
ALONE_AFTER_CRASHES = 2
_INBOX_BATCH = 32
_INBOX_BUSY_SECONDS = 10
_DEADLINE_EVENT = error_event(DeadlineExceeded("The request's `timeout` passed.", "timeout").to_record())


class Dispatcher:
    def __init__(self, settings: Settings, own: wire.StageStatus, random_token: Callable[[], str]) -> None:
        self.identity = random_token()
        self.outbox: list[wire.Addressed] = []
        self.operations: list[store.Operation[Any]] = []
        self.peers = Peers()
        self.tickets: dict[str, RequestState] = {}
        self._settings = settings
        self._own = own
        self._random_token = random_token
        self._attempts: dict[str, RequestState] = {}
        self._queues = {"alone": RequestQueue(), "tokenizer": RequestQueue(), "worker": RequestQueue()}
        # Tickets that have left each queue and are not yet with a stage.
        self._starting: dict[RequestState, str] = {}
        self._queue_classes: Counter[str] = Counter()
        self._now = 0.0
        # Rises with each round of welcomes and each sweep, to order reports against changes.
        self._epoch = 1
        self._sweep_epoch: int | None = None
        self._inbox_operations = 0
        self._inbox_busy_until = 0.0
        self._due = {"welcome": 0.0, "sweep": 0.0, "inbox": 0.0}
        self._store_works = False
        self._complete_at: float | None = None

    def receive(self, sender: str, message: wire.Message, now: float) -> None:
        self._now = now
        ticket = self._attempts.get(getattr(message, "attempt", ""))
        match message:
            case wire.Heartbeat():
                self._on_heartbeat(sender, message)
            case wire.Goodbye():
                self.lose(sender, crashed=False)
            case wire.Submit(request_id) if request_id not in self.tickets:
                self.operations.append(store.Describe(request_id))
            case wire.TokenizerCall() if tokenizer := self.peers.least_loaded("tokenizer"):
                self.outbox.append((tokenizer.identity, message))
            case wire.Tokenized(attempt, job) if ticket and self.peers.workers():
                self._withdraw(ticket, abort=False)
                event = accepted_event(job, ticket.summary.created)
                stored, fingerprint = codec.to_json(job), self.peers.fingerprint()
                self._ask(
                    ticket,
                    store.Accept(ticket.id, attempt, stored, fingerprint, event, job.prompt_tokens),
                )
            case wire.Failed(_, error) if ticket:
                self._fail(ticket, error)
            case wire.Released(_, True) if ticket:
                self._forget(ticket)
            case wire.Released() | wire.Tokenized() if ticket:
                self._recover(ticket)

    def lose(self, identity: str, crashed: bool = True) -> None:
        if (peer := self.peers.by_identity.pop(identity, None)) is None:
            return
        role, count = peer.status.role, len(peer.tickets)
        level = logging.WARNING if crashed and role != "gateway" else logging.DEBUG
        logger.log(level, "Lost the %s with pid %d; recovering %d requests", role, peer.status.pid, count)
        for ticket in list(peer.tickets):
            logger.info("Recovering a request from that %s", role, extra=with_request_id(ticket.id))
            self._recover(ticket, role if crashed else None)

    def stored(self, operation: store.Operation[Any], result: Any, now: float) -> None:
        """Takes an operation's result, or the Unavailable error that it raised."""
        self._now = now
        failed = isinstance(result, Unavailable)
        self._inbox_operations -= isinstance(operation, store.ReadInbox | store.Ingest)
        if isinstance(operation, store.Sweep):
            self._store_works = not failed
            if not failed:
                self._reconcile(result)
            self._sweep_epoch = None
        elif isinstance(operation, store.ReadInbox):
            if not failed and result:
                self._inbox_operations += len(result)
                self.operations += [ingestion_of(entry, self._settings) for entry in result]
                self._due["inbox"], self._inbox_busy_until = now, now + _INBOX_BUSY_SECONDS
        elif isinstance(operation, store.Describe | store.Ingest):
            if not failed and result and result.id not in self.tickets:
                self._adopt(result)
        elif (ticket := self.tickets.get(getattr(operation, "id", ""))) and ticket.awaited is operation:
            ticket.awaited = None
            if failed or result is None or isinstance(operation, store.End):
                self._forget(ticket)
            elif isinstance(operation, store.Begin):
                self._on_begun(ticket, result)
            else:
                self._enqueue(ticket, result)

    def advance(self, now: float) -> float:
        """Call after each batch of input. Returns the time by which to call it again."""
        self._now = now
        if now >= self._due["welcome"]:
            self._due["welcome"] = now + wire.HEARTBEAT_SECONDS
            self._check_liveness()
            self._welcome(list(self.peers.by_identity.values()))
        if now >= self._due["sweep"] and self._sweep_epoch is None:
            # Only a sweep shows that a request running alone has made progress.
            self._due["sweep"] = now + (INBOX_SECONDS if self._isolating() else SWEEP_SECONDS)
            self._epoch = self._sweep_epoch = self._epoch + 1
            self.operations.append(store.Sweep(_DEADLINE_EVENT))
        # Even tokenizing needs a worker, for its limits and its fingerprint.
        if self.peers.workers():
            self._start_what_fits()
        if not self.peers.missing():
            self._read_inbox()
        return min(due for due in self._due.values() if due > now)

    # Liveness

    def _on_heartbeat(self, sender: str, heartbeat: wire.Heartbeat) -> None:
        peer = self.peers.by_identity.get(sender)
        if peer is None:
            if objection := self.peers.objection_to(heartbeat.status):
                logger.warning("Refused a %s: %s", heartbeat.status.role, objection)
                self.outbox.append((sender, wire.Refusal(objection)))
                return
            peer = self.peers.by_identity[sender] = Peer(sender, heartbeat.status, self._now)
            self._welcome([peer, *(gateway for gateway in self.peers.of("gateway") if gateway is not peer)])
        peer.status, peer.heard_at = heartbeat.status, self._now
        held = set(heartbeat.held)
        for attempt in heartbeat.held:
            if self._attempts.get(attempt) not in peer.tickets:
                self.outbox.append((sender, wire.Abort(attempt)))
        for ticket in list(peer.tickets):
            # A epoch that this broker never gave out is left over from the one before.
            if (
                ticket.attempt is None
                or ticket.attempt in held
                or not ticket.epoch < heartbeat.epoch <= self._epoch
            ):
                continue
            if peer.status.role == "worker":
                # It may simply have finished. Only the detokenizer can tell.
                self.outbox.append((ticket.holders["detokenizer"], wire.WorkerDone(ticket.attempt)))
            else:
                self._recover(ticket)

    def _welcome(self, peers: list[Peer]) -> None:
        self._epoch += 1
        cluster = wire.ClusterStatus(
            stages=(self._own, *(peer.report() for peer in self.peers.by_identity.values())),
            missing=self.peers.missing() + (() if self._store_works else ("redis",)),
            queued=sum(map(len, self._queues.values())),
        )
        for peer in peers:
            shown = cluster if peer.status.role == "gateway" else None
            self.outbox.append((peer.identity, wire.Welcome(self._epoch, shown)))

    def _check_liveness(self) -> None:
        for peer in list(self.peers.by_identity.values()):
            if self._now - peer.heard_at > max(self._settings.stall_timeout / 4, 4 * wire.HEARTBEAT_SECONDS):
                self.lose(peer.identity)
        missing, patience = self.peers.missing(), self._settings.unavailable_timeout
        if not missing or self._complete_at is None:
            self._complete_at = self._now
        if self._now - self._complete_at > patience:
            error = Unavailable(f"No {' or '.join(missing)} has been up for {patience:g} s.").to_record()
            for queue in self._queues.values():
                for ticket in queue.tickets():
                    if self._now - ticket.queued_at > patience:
                        self._fail(ticket, error)

    # Learning from Redis

    def _reconcile(self, summaries: list[store.Summary]) -> None:
        assert self._sweep_epoch is not None
        current = {summary.id: summary for summary in summaries}
        for ticket in list(self.tickets.values()):
            if ticket.epoch >= self._sweep_epoch:
                continue
            summary = current.get(ticket.id)
            if summary is None or (summary.attempt or None) != ticket.attempt:
                self._forget(ticket)
            elif ticket.holders and summary.crashes < ticket.summary.crashes:
                ticket.summary = summary
                for identity in ticket.holders.values():
                    self.peers.by_identity[identity].reserved_for = None
        for summary in summaries:
            if summary.id not in self.tickets:
                self._adopt(summary)

    def _read_inbox(self) -> None:
        # Enough to keep every worker full. The rest stays in Redis.
        window = 2 * sum(worker.max_batch_size for worker in self.peers.workers())
        room = min(window - self._queue_classes["inbox"], _INBOX_BATCH)
        if room > 0 and self._now >= self._due["inbox"] and self._store_works and not self._inbox_operations:
            # An inbox that has long been empty is read only when the broker wakes anyway.
            busy = self._now < self._inbox_busy_until
            self._due["inbox"] = self._now + INBOX_SECONDS if busy else self._due["welcome"]
            self._inbox_operations += 1
            self.operations.append(store.ReadInbox(room))

    def _adopt(self, summary: store.Summary) -> None:
        ticket = self.tickets[summary.id] = RequestState(summary, self._epoch)
        self._queue_classes[summary.queue_class] += 1
        self._enqueue(ticket, summary)

    def _enqueue(self, ticket: RequestState, summary: store.Summary) -> None:
        ticket.summary, ticket.epoch, ticket.queued_at = summary, self._epoch, self._now
        if summary.attempt:
            self._ask(ticket, store.Requeue(ticket.id, summary.attempt, None, ALONE_AFTER_CRASHES))
        elif summary.crashes > ALONE_AFTER_CRASHES:
            logger.error(
                "A request crashed a %s on its own", summary.suspect, extra=with_request_id(ticket.id)
            )
            error = RequestCrashed(f"The request crashed a {summary.suspect} even when it ran alone.")
            self._fail(ticket, error.to_record())
        elif summary.crashes == ALONE_AFTER_CRASHES:
            self._queues["alone"].add(ticket)
        else:
            self._queues["worker" if summary.tokenized else "tokenizer"].add(ticket)

    # Starting attempts

    def _isolating(self) -> bool:
        return "alone" in self._starting.values() or any(
            p.reserved_for for p in self.peers.by_identity.values()
        )

    def _start_what_fits(self) -> None:
        for name, queue in self._queues.items():
            while (ticket := queue.first()) and self._has_room(name, ticket):
                queue.discard(ticket)
                self._starting[ticket] = name
                ticket.attempt = self._random_token()
                self._ask(ticket, store.Begin(ticket.id, ticket.attempt, self.identity))

    def _has_room(self, queue: str, ticket: RequestState) -> bool:
        if queue == "alone":
            return not self._isolating() and not self.peers.missing()
        if "alone" in self._starting.values() or (
            queue == "worker" and not self.peers.unreserved("detokenizer")
        ):
            return False
        return self.peers.room(queue, ticket.summary.priority) > list(self._starting.values()).count(queue)

    def _on_begun(self, ticket: RequestState, record: store.Record) -> None:
        alone = self._starting.pop(ticket) == "alone"
        if not self.peers.workers():
            self._recover(ticket)
            return
        try:
            work = read_record(record, self.peers.fingerprint())
        except TokenlineError as error:
            self._fail(ticket, error.to_record())
            return
        takers = self._takers(ticket, work)
        if takers is None:
            self._recover(ticket)
            return
        assert ticket.attempt is not None
        self._attempts[ticket.attempt] = ticket
        ticket.epoch = self._epoch
        ticket.weight = (
            1 if isinstance(work, Request) else len(work.unfinished) * work.job.sampling.beam_width
        )
        ticket.holders = {peer.status.role: peer.identity for peer in takers}
        message = self._message_for(ticket, ticket.attempt, work)
        for peer in takers:
            if alone and peer.status.role == ticket.summary.suspect:
                for other in list(peer.tickets):
                    self._recover(other)
                peer.reserved_for = ticket
            peer.take(ticket)
            self.outbox.append((peer.identity, message))

    def _takers(self, ticket: RequestState, work: Request | Progress) -> list[Peer] | None:
        if isinstance(work, Request):
            tokenizer = self.peers.least_loaded("tokenizer")
            return [tokenizer] if tokenizer else None
        detokenizer = self.peers.least_loaded("detokenizer")
        worker = self.peers.worker_for(work.job.prompts[0], ticket.summary.priority, work.job.tenant)
        # The detokenizer is told first, so that it is ready for the first token.
        return [detokenizer, worker] if detokenizer and worker else None

    def _message_for(self, ticket: RequestState, attempt: str, work: Request | Progress) -> wire.Message:
        if isinstance(work, Request):
            longest = min(worker.max_sequence_tokens for worker in self.peers.workers())
            return wire.Tokenize(attempt, work, longest, ticket.id)
        return wire.Assignment(
            attempt=attempt,
            request_id=ticket.id,
            job=work.job,
            priority=ticket.summary.priority,
            unfinished=work.unfinished,
            next_event=work.next_event,
            worker=ticket.holders["worker"],
            detokenizer=ticket.holders["detokenizer"],
        )

    # Ending attempts

    def _recover(self, ticket: RequestState, crashed: str | None = None) -> None:
        """The one way back from every fault: give up the attempt and queue for another."""
        attempt = ticket.attempt or ""
        self._withdraw(ticket)
        self._ask(ticket, store.Requeue(ticket.id, attempt, crashed, ALONE_AFTER_CRASHES))

    def _fail(self, ticket: RequestState, error: ErrorRecord) -> None:
        attempt = ticket.attempt or ""
        logger.info("Failed with %s", error.code, extra=with_request_id(ticket.id))
        self._withdraw(ticket)
        self._ask(ticket, store.End(ticket.id, error_event(error), attempt))

    def _forget(self, ticket: RequestState) -> None:
        self._withdraw(ticket)
        del self.tickets[ticket.id]
        self._queue_classes[ticket.summary.queue_class] -= 1

    def _withdraw(self, ticket: RequestState, abort: bool = True) -> None:
        for identity in ticket.holders.values():
            if peer := self.peers.by_identity.get(identity):
                peer.give_up(ticket)
                if abort and ticket.attempt:
                    self.outbox.append((identity, wire.Abort(ticket.attempt)))
        for queue in self._queues.values():
            queue.discard(ticket)
        self._starting.pop(ticket, None)
        self._attempts.pop(ticket.attempt or "", None)
        ticket.attempt, ticket.holders = None, {}

    def _ask(self, ticket: RequestState, operation: store.Operation[Any]) -> None:
        ticket.awaited, ticket.epoch = operation, self._epoch
        self.operations.append(operation)
