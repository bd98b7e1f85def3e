"""Each tenant's attempts, in the orders and with the counts that scheduling needs."""

from bisect import bisect_left, insort
from collections import Counter
from itertools import count
from typing import NamedTuple, TypeVar

from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.sequence import Sequence

Key = TypeVar("Key", bound=tuple[object, ...])


class _Entry(NamedTuple):
    """What an attempt added to its tenant's counts and queues when they were last updated."""

    num_running: int = 0
    num_waiting: int = 0
    # The same, or 0 while it is throttled.
    num_active: int = 0
    demand: int = 0
    turn_key: tuple[int, int, Attempt] | None = None
    length_key: tuple[int, int, int, Attempt] | None = None


class Tenant:
    def __init__(self) -> None:
        # Attempts with a running sequence, by priority and then by arrival.
        self.running: list[Attempt] = []
        # Running sequences that are in prefill, each with its priority and the turn in which it started.
        self.prefilling: dict[Sequence, tuple[int, int]] = {}
        # Tenants share no prefixes, so each block that is in use counts for exactly one.
        self.num_kv_blocks = 0
        self.num_side_blocks = 0
        # Sequences that want rows, running or waiting.
        self.foreground_demand = 0
        self.background_demand = 0
        # Its fair share of `max_num_seqs`.
        self.num_slots = 0
        # Steps for which it has had nothing running, for lack of blocks.
        self.steps_without_room = 0
        self.last_prefill_step = 0
        self.last_remainder = 0
        self.entries: dict[Attempt, _Entry] = {}
        # Attempts with a waiting sequence, sorted. Throttled ones are left out.
        self.by_turn: list[tuple[int, int, Attempt]] = []
        self.by_length: list[tuple[int, int, int, Attempt]] = []
        self._foreground_priorities: Counter[int] = Counter()
        self._last_foreground_priority: int | None = None

    @property
    def num_blocks(self) -> int:
        """Its share of whichever pool it has more of."""
        return max(self.num_kv_blocks, self.num_side_blocks)

    @property
    def first_waiting(self) -> Attempt | None:
        return self.by_turn[0][-1] if self.by_turn else None

    @property
    def shortest_waiting(self) -> Attempt | None:
        """Among those of the most urgent priority."""
        return self.by_length[0][-1] if self.by_length else None

    def gives_way(self, attempt: Attempt) -> bool:
        """Whether it is background work, and none of the tenant's foreground work has to wait for it."""
        last = self._last_foreground_priority
        return attempt.background and (last is None or attempt.priority > last)

    def count_foreground(self, priority: int, change: int) -> None:
        self._foreground_priorities[priority] += change
        if not self._foreground_priorities[priority]:
            del self._foreground_priorities[priority]
        self._last_foreground_priority = max(self._foreground_priorities, default=None)


class Tenants:
    """After any change to an attempt, call `update`."""

    def __init__(self) -> None:
        self.by_name: dict[str, Tenant] = {}
        self.attempts: dict[str, Attempt] = {}
        self.num_running = 0
        self.num_waiting = 0
        # Running sequences that are not throttled.
        self.num_active = 0
        self._turns = count()

    def of(self, attempt: Attempt) -> Tenant:
        return self.by_name[attempt.job.tenant]

    def add(self, attempt: Attempt) -> None:
        if attempt.job.tenant not in self.by_name:
            self.by_name[attempt.job.tenant] = Tenant()
        tenant = self.of(attempt)
        self.attempts[attempt.name] = attempt
        attempt.arrival = attempt.turn = next(self._turns)
        tenant.entries[attempt] = _Entry()
        if not attempt.background:
            tenant.count_foreground(attempt.priority, +1)
        self.update(attempt)

    def remove(self, attempt: Attempt) -> None:
        tenant = self.of(attempt)
        self._replace_entry(tenant, attempt, _Entry())
        del self.attempts[attempt.name], tenant.entries[attempt]
        if not attempt.background:
            tenant.count_foreground(attempt.priority, -1)
        if not tenant.entries:
            del self.by_name[attempt.job.tenant]

    def end_turn(self, attempt: Attempt) -> None:
        """Sends it to the back of its priority's queue."""
        attempt.turn = next(self._turns)
        attempt.sequences_this_turn = attempt.tokens_this_turn = 0
        self.update(attempt)

    def update(self, attempt: Attempt) -> None:
        num_running, num_waiting = len(attempt.running), attempt.num_waiting
        turn_key = length_key = None
        if attempt.throttled:
            entry = _Entry(num_running, num_waiting)
        else:
            if sequence := attempt.next_waiting:
                turn_key = attempt.priority, attempt.turn, attempt
                length_key = attempt.priority, sequence.num_tokens, attempt.turn, attempt
            entry = _Entry(
                num_running, num_waiting, num_running, num_running + num_waiting, turn_key, length_key
            )
        self._replace_entry(self.of(attempt), attempt, entry)

    def _replace_entry(self, tenant: Tenant, attempt: Attempt, new: _Entry) -> None:
        old, tenant.entries[attempt] = tenant.entries[attempt], new
        self.num_running += new.num_running - old.num_running
        self.num_waiting += new.num_waiting - old.num_waiting
        self.num_active += new.num_active - old.num_active
        if attempt.background:
            tenant.background_demand += new.demand - old.demand
        else:
            tenant.foreground_demand += new.demand - old.demand
        if new.num_running and not old.num_running:
            insort(tenant.running, attempt, key=_urgency)
        elif old.num_running and not new.num_running:
            del tenant.running[bisect_left(tenant.running, _urgency(attempt), key=_urgency)]
        _replace_key(tenant.by_turn, old.turn_key, new.turn_key)
        _replace_key(tenant.by_length, old.length_key, new.length_key)


def _urgency(attempt: Attempt) -> tuple[int, int]:
    return attempt.priority, attempt.arrival


def _replace_key(keys: list[Key], old: Key | None, new: Key | None) -> None:
    if old == new:
        return
    if old:
        del keys[bisect_left(keys, old)]
    if new:
        insort(keys, new)
