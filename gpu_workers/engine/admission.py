"""Decides which sequences run: starts those that have a slot and room, and pre-empts others to make room.

Only blocks are taken by pre-emption. A sequence within its share starts even when every slot is taken,
and those over their share then take turns at the rows that are left, which throws no work away.
"""

from typing import NamedTuple

from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.backfill import Backfill
from gpu_workers.engine.config import SchedulerConfig, SchedulerStats
from gpu_workers.engine.fair_share import fair_level
from gpu_workers.engine.kv_cache_manager import KVCacheManager, Room
from gpu_workers.engine.preemption import PreemptionPolicy, large_attempts
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.tenant import Tenant, Tenants
from gpu_workers.kv_cache.spec import BLOCK_SIZE

# A prompt passes an earlier one that has this many times as much left to compute. The two then share each
# step, which from this ratio on lowers their mean time to the first token.
PASSING_RATIO = 2
# A request with up to this part of its tenant's slots starts whole: first come, first served. A larger one
# takes turns with the requests behind it.
_SHARE_OF_SLOTS_PER_TURN = 1 / 16
# Starting a sequence takes time for each token that it looks up, and each token of its job's bad words.
# No more start in a step once this many have been handled.
_MAX_SETUP_TOKENS = 1 << 18
# A sequence that is larger than its tenant's share waits one step for each of its blocks, and at least
# this many, before others have to leave room for it.
_MIN_STEPS_BEFORE_RESERVING = 64
# A sequence passes one of its own tenant that waits for this many times as many blocks.
_BACKFILL_RATIO = 8


class _Claim(NamedTuple):
    """A waiting sequence's claim to blocks. Between tenants, the least goes first."""

    gives_way: bool
    # What its tenant would hold with it.
    num_blocks_after: int
    turn: int
    num_needed: int
    room_needed: Room
    sequence: Sequence


class Admission:
    def __init__(
        self, config: SchedulerConfig, tenants: Tenants, kv_cache: KVCacheManager, stats: SchedulerStats
    ) -> None:
        self._config = config
        self._tenants = tenants
        self._kv_cache = kv_cache
        self._stats = stats
        self._policy = PreemptionPolicy(tenants, kv_cache)
        self._backfill = Backfill(kv_cache)
        self._setup_tokens_left = 0
        # Of each tenant's first waiting sequence, if it has a slot.
        self._claims: dict[Tenant, _Claim] = {}
        # The tenant for which the others leave room, and its claim.
        self._reservation: tuple[Tenant, _Claim] | None = None

    # Before any row of a step is planned. A planned row's blocks are already in the prefix cache, where
    # others may read them, so its sequence must not be pre-empted any more.

    def grow(self, sequence: Sequence) -> None:
        """Finds a block for a running sequence's newest token, unless it has to be pre-empted itself."""
        while sequence.block_table and not self._kv_cache.can_grow:
            self.preempt(self._policy.victim_for_growth().sequence)
        if sequence.block_table:
            tenant = self._tenants.of(self._tenants.attempts[sequence.attempt])
            self._kv_cache.extend(sequence, tenant, sequence.num_tokens)

    def begin_step(self) -> None:
        """Shares out the slots, and starts each tenant's next sequence if others must make room for it."""
        self._setup_tokens_left = _MAX_SETUP_TOKENS
        self._share_slots()
        self._claims.clear()
        self._reservation = None
        for tenant in self._tenants.by_name.values():
            self._pass_over_large_attempts(tenant)
            self.renew_claim(tenant)
        self._reserve_for_longest_wait()
        for tenant in sorted(self._claims, key=self._claims.__getitem__):
            if attempt := tenant.first_waiting:
                self._make_room_and_start(tenant, attempt)

    # While rows are planned

    def start(self, attempt: Attempt, passing: Sequence | None = None) -> Sequence | None:
        """Starts its next waiting sequence, if that has a slot and room. It backfills for `passing`."""
        sequence, tenant = attempt.next_waiting, self._tenants.of(attempt)
        if not (sequence and self._setup_tokens_left > 0 and self._can_start(attempt, sequence)):
            return None
        passed = [passing] if passing else []
        if self._reservation and self._breaks_reservation(tenant, self._claim(attempt, sequence)):
            passed.append(self._reservation[1].sequence)
        if not self._kv_cache.allocate(sequence, tenant):
            return None
        self._backfill.add(sequence, passed)
        self._stats.admitted_tokens += sequence.num_tokens
        self._stats.cached_tokens += sequence.num_computed_tokens
        self._setup_tokens_left -= sequence.num_tokens - sequence.num_borrowed_blocks * BLOCK_SIZE
        if not attempt.running:
            self._setup_tokens_left -= sum(map(len, sequence.sampling.banned_sequences))
        attempt.running[sequence] = None
        tenant.prefilling[sequence] = attempt.priority, attempt.turn
        if not passing:
            tenant.steps_without_room = 0
            self._claims.pop(tenant, None)
            if self._reservation and self._reservation[0] is tenant:
                self._reservation = None
        if sequence is attempt.unstarted:
            attempt.make_next_group()
            self._count_towards_turn(attempt, sequence)
        else:
            del attempt.preempted[sequence]
        self._tenants.update(attempt)
        return sequence

    def find_backfill(self, tenant: Tenant) -> tuple[Attempt, Sequence] | None:
        """A much smaller request that may pass the tenant's first, which lacks blocks; and that sequence."""
        first, shortest = tenant.first_waiting, tenant.shortest_waiting
        if not (first and shortest and first.next_waiting and shortest.next_waiting) or first is shortest:
            return None
        if not self._has_free_slot(first):
            return None
        claim = self._claim(first, first.next_waiting)
        is_small = (
            self._kv_cache.room_needed(shortest.next_waiting).blocks * _BACKFILL_RATIO
            <= claim.room_needed.blocks
        )
        return (shortest, claim.sequence) if is_small and self._may_pass(tenant, claim) else None

    def renew_claim(self, tenant: Tenant) -> None:
        attempt = tenant.first_waiting
        if attempt and (sequence := attempt.next_waiting) and self._has_free_slot(attempt):
            self._claims[tenant] = self._claim(attempt, sequence)
        else:
            self._claims.pop(tenant, None)

    def has_slot(self, attempt: Attempt) -> bool:
        """For a running sequence: whether more urgent work leaves it any rows."""
        if self._tenants.num_active <= self._config.max_num_seqs:
            return True
        return self._num_slots_taken(attempt, most_per_peer=0) < self._tenants.of(attempt).num_slots

    def release(self, attempt: Attempt, sequence: Sequence) -> None:
        """Takes a running sequence's blocks."""
        tenant = self._tenants.of(attempt)
        self._kv_cache.free(sequence, tenant)
        self._backfill.discard(sequence)
        del attempt.running[sequence]
        tenant.prefilling.pop(sequence, None)

    # Slots

    def _share_slots(self) -> None:
        """Foreground work first. Within a tenant, its priorities then decide what its slots are used for."""
        tenants, num_slots = self._tenants.by_name.values(), self._config.max_num_seqs
        foreground = [tenant.foreground_demand for tenant in tenants]
        background = [tenant.background_demand for tenant in tenants]
        foreground_level = fair_level(num_slots, foreground)
        background_level = fair_level(max(0, num_slots - sum(foreground)), background)
        for tenant in tenants:
            tenant.num_slots = min(tenant.foreground_demand, foreground_level)
            tenant.num_slots += min(tenant.background_demand, background_level)

    def _has_free_slot(self, attempt: Attempt) -> bool:
        if self._tenants.num_active < self._config.max_num_seqs:
            return True
        # It may take from requests that have more than it will. A part of a small request is of little use,
        # since a request streams only when all of its sequences do.
        is_small = not self._has_many_sequences(attempt)
        num_wanted = attempt.num_unfinished_sequences if is_small else len(attempt.running) + 1
        return self._num_slots_taken(attempt, num_wanted) < self._tenants.of(attempt).num_slots

    def _has_many_sequences(self, attempt: Attempt) -> bool:
        sequences_per_turn = self._tenants.of(attempt).num_slots * _SHARE_OF_SLOTS_PER_TURN
        return attempt.num_groups > 1 and attempt.num_unfinished_sequences > sequences_per_turn

    def _num_slots_taken(self, attempt: Attempt, most_per_peer: int) -> int:
        """By its tenant's more urgent sequences, and by those of its own priority up to a limit for each."""
        num_taken = 0
        for other in self._tenants.of(attempt).running:
            if other.priority > attempt.priority:
                break
            if not other.throttled:
                num_running = len(other.running)
                is_limited = num_running > most_per_peer and other.priority == attempt.priority
                num_taken += most_per_peer if is_limited else num_running
        return num_taken

    # Turns among one tenant's requests

    def _count_towards_turn(self, attempt: Attempt, started: Sequence) -> None:
        if not attempt.unstarted:
            return
        attempt.sequences_this_turn += 1
        attempt.tokens_this_turn += started.num_uncomputed_tokens
        # The samples of one prompt stay together, since all but the first cost next to nothing to start.
        starts_another_prefill = (
            attempt.unstarted.prompt is not started.prompt or attempt.unstarted.scores_prompt
        )
        has_filled_a_step = attempt.tokens_this_turn >= self._config.max_num_batched_tokens
        is_over = starts_another_prefill and has_filled_a_step
        if is_over or attempt.sequences_this_turn >= self._config.max_num_seqs * _SHARE_OF_SLOTS_PER_TURN:
            self._tenants.end_turn(attempt)

    def _pass_over_large_attempts(self, tenant: Tenant) -> None:
        """One that has its share and cannot start more does not keep those behind it waiting."""
        passed_over = set()
        while (attempt := tenant.first_waiting) and attempt not in passed_over:
            sequence = attempt.next_waiting
            if not (sequence and attempt.running and attempt.num_groups > 1):
                return
            if self._can_start(attempt, sequence):
                return
            has_its_slots = self._has_many_sequences(attempt) and not self._has_free_slot(attempt)
            if not (has_its_slots or attempt in large_attempts(tenant)):
                return
            passed_over.add(attempt)
            self._tenants.end_turn(attempt)

    # Blocks

    def _claim(self, attempt: Attempt, sequence: Sequence) -> _Claim:
        tenant, room = self._tenants.of(attempt), self._kv_cache.room_needed(sequence)
        num_needed = self._kv_cache.as_blocks(room)
        num_blocks_after = tenant.num_blocks + num_needed
        return _Claim(tenant.gives_way(attempt), num_blocks_after, attempt.turn, num_needed, room, sequence)

    def _can_start(self, attempt: Attempt, sequence: Sequence) -> bool:
        if not self._has_free_slot(attempt):
            return False
        tenant, claim = self._tenants.of(attempt), self._claim(attempt, sequence)
        if self._reservation and self._breaks_reservation(tenant, claim):
            return self._may_pass(*self._reservation) and not self._shortage(tenant, claim).is_any
        return not self._shortage(tenant, claim).is_any

    def _may_pass(self, tenant: Tenant, claim: _Claim) -> bool:
        return self._backfill.may_pass(claim.sequence, self._shortage(tenant, claim))

    def _shortage(self, tenant: Tenant, claim: _Claim) -> Room:
        spare = self._kv_cache.spare_room(self._tenants.num_running)
        has_reservation = self._reservation is not None and self._reservation[0] is tenant
        for other, earlier in self._claims.items():
            if other is tenant or earlier > claim or self._breaks_reservation(other, earlier):
                continue
            if not has_reservation or earlier.gives_way < claim.gives_way:
                spare = spare.less(earlier.room_needed)
        return claim.room_needed.less(spare)

    def _reserve_for_longest_wait(self) -> None:
        """Without this, tenants that keep within their shares could keep a larger sequence out for ever."""
        overdue = []
        for tenant, claim in self._claims.items():
            if all(sequence in self._backfill for attempt in tenant.running for sequence in attempt.running):
                tenant.steps_without_room += 1
                if tenant.steps_without_room > max(_MIN_STEPS_BEFORE_RESERVING, claim.num_needed):
                    overdue.append((tenant, claim))
        if overdue:
            self._reservation = min(overdue, key=lambda one: (one[1].gives_way, -one[0].steps_without_room))

    def _breaks_reservation(self, tenant: Tenant, claim: _Claim) -> bool:
        """The other tenants may each fill an equal part of what it leaves. Past that, they only backfill."""
        if not self._reservation:
            return False
        holder, reserved = self._reservation
        if holder is tenant or claim.gives_way < reserved.gives_way:
            return False
        num_left = self._config.num_blocks - reserved.num_needed
        return claim.num_blocks_after > num_left // (len(self._tenants.by_name) - 1)

    def _make_room_and_start(self, tenant: Tenant, attempt: Attempt) -> None:
        sequence, has_preempted = attempt.next_waiting, False
        while sequence and self._setup_tokens_left > 0:
            claim = self._claim(attempt, sequence)
            if self._breaks_reservation(tenant, claim):
                return
            if not (shortage := self._shortage(tenant, claim)).is_any:
                if has_preempted:
                    # At once, so that the room cannot go back to those who made it.
                    self.start(attempt)
                return
            victim = self._backfill.victim_for(sequence, shortage) or self._fair_victim(
                attempt, claim, shortage
            )
            if not (victim and (has_preempted or self._would_prefill_now(attempt, sequence))):
                return
            self.preempt(victim)
            has_preempted = True
            loser = self._tenants.attempts[victim.attempt]
            if self._tenants.of(loser) is tenant and loser.priority == attempt.priority:
                self._tenants.end_turn(loser)

    def _fair_victim(self, attempt: Attempt, claim: _Claim, shortage: Room) -> Sequence | None:
        victim = self._policy.victim_for_admission(
            attempt, claim.num_needed, self._kv_cache.as_blocks(shortage)
        )
        return victim.sequence if victim else None

    def _would_prefill_now(self, attempt: Attempt, sequence: Sequence) -> bool:
        """Whether it has a slot and would go before, or pass, each prefill that its tenant has begun."""
        num_tokens = self._kv_cache.num_uncached_tokens(sequence)
        for other, (priority, turn) in self._tenants.of(attempt).prefilling.items():
            is_later = (priority, turn) > (attempt.priority, attempt.turn)
            is_longer = other.num_uncomputed_tokens >= PASSING_RATIO * num_tokens
            is_passed = priority == attempt.priority and is_longer
            if not (is_later or is_passed or self._tenants.attempts[other.attempt].throttled):
                return False
        return self._has_free_slot(attempt)

    def preempt(self, sequence: Sequence) -> None:
        attempt = self._tenants.attempts[sequence.attempt]
        if sequence.num_uncomputed_tokens:
            # Beams that wait for this one must not hold the blocks that it needs.
            for beam in attempt.groups[sequence.seq_group].sequences:
                if beam.block_table and not beam.num_uncomputed_tokens:
                    self.release(attempt, beam)
            attempt.preempted[sequence] = None
        self.release(attempt, sequence)
        self._tenants.update(attempt)
        self._stats.preemptions += 1
