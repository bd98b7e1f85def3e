"""Shares one step's prefill tokens: evenly between tenants, and within one by priority and then in turn."""

import math
from collections.abc import Iterable

from gpu_workers.engine.admission import PASSING_RATIO, Admission
from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.chunks import ScheduledChunk
from gpu_workers.engine.config import MAX_EXTRA_LOGITS, SchedulerStats
from gpu_workers.engine.kv_cache_manager import KVCacheManager
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.tenant import Tenant, Tenants


class PrefillPlan:
    """A chunk reads only blocks that an earlier step computed, or that a chunk before it in the plan does."""

    def __init__(
        self,
        step: int,
        tenants: Tenants,
        admission: Admission,
        kv_cache: KVCacheManager,
        stats: SchedulerStats,
        plain_prefill_depth: int,
    ) -> None:
        self.chunks: dict[Sequence, ScheduledChunk] = {}
        self.num_tokens = 0
        # What the budgets count: tokens, of which one deep in a prompt counts as several.
        self._cost = 0
        self.num_extra_logits = 0
        self._step = step
        self._tenants = tenants
        self._admission = admission
        self._kv_cache = kv_cache
        self._stats = stats
        self._plain_prefill_depth = plain_prefill_depth
        self._max_slots = 0
        self._max_extra_logits = 0
        self._includes_background = False

    @property
    def num_slots(self) -> int:
        """One for each chunk, and one for each prompt logprob beyond those that every step has room for."""
        return len(self.chunks) + max(0, self.num_extra_logits - MAX_EXTRA_LOGITS)

    def fill(self, max_tokens: int, max_slots: int, include_background: bool) -> None:
        """Adds to the plan until it is this large. What a tenant leaves of its share goes to the others."""
        self._max_slots, self._includes_background = max_slots, include_background
        # Prompt logprobs may also use the slots of which no running sequence, nor a newcomer, has need.
        max_extra_logits = MAX_EXTRA_LOGITS + max(0, max_slots - self._tenants.num_active - 1)
        hungry = [tenant for tenant in self._tenants.by_name.values() if tenant.prefilling or tenant.by_turn]
        hungry.sort(key=lambda tenant: (tenant.last_prefill_step, tenant.num_blocks))
        while hungry and self._cost < max_tokens:
            this_round, hungry = hungry, []
            for index, tenant in enumerate(this_round):
                num_tenants = len(this_round) - index
                # Rounded up in some steps and down in others, so that the odd tokens even out.
                share = (max_tokens - self._cost + self._step % num_tenants) // num_tenants
                logits_share = max(0, max_extra_logits - self.num_extra_logits) // num_tenants
                self._max_extra_logits = self.num_extra_logits + logits_share
                end = self._cost + share
                self._fill_for_tenant(tenant, end)
                if self._cost == end:
                    hungry.append(tenant)
                if num_tenants > 1:
                    self._admission.renew_claim(tenant)

    def finish(self) -> None:
        """Sequences with at most their last token left count as decoding from now on."""
        for tenant in self._tenants.by_name.values():
            for sequence in [one for one in tenant.prefilling if one.num_uncomputed_tokens <= 1]:
                del tenant.prefilling[sequence]

    def _fill_for_tenant(self, tenant: Tenant, end: int) -> None:
        """Until the plan has `end` tokens."""
        # The next one last.
        begun = [sequence for sequence in tenant.prefilling if self._may_continue(tenant, sequence)]
        begun.sort(key=tenant.prefilling.__getitem__)
        begun.reverse()
        while self._cost < end and self.num_slots < self._max_slots:
            sequence, waiting = None, tenant.first_waiting
            if waiting and not (begun and tenant.prefilling[begun[-1]] <= (waiting.priority, waiting.turn)):
                sequence = self._start(tenant, waiting)
                if not sequence and (backfill := self._admission.find_backfill(tenant)):
                    sequence = self._start(tenant, *backfill)
            if not (sequence or begun):
                return
            sequence = sequence or begun.pop()
            self._skip_cached_blocks(tenant, sequence)
            if sequence.num_uncomputed_tokens * self._cost_per_token(sequence) > end - self._cost:
                # It keeps half, so no stream of short prompts can starve it. They take turns at an odd token.
                half = (end - self._cost + self._step % 2) // 2
                self._let_shorter_prompts_pass(tenant, sequence, begun, self._cost + half)
            self._add_chunk(tenant, sequence, end)

    def _let_shorter_prompts_pass(
        self, tenant: Tenant, long: Sequence, begun: list[Sequence], end: int
    ) -> None:
        priority, _ = tenant.prefilling[long]
        while self._cost < end and self.num_slots + (long not in self.chunks) < self._max_slots:
            sequence = self._take_shortest(
                tenant, priority, long.num_uncomputed_tokens // PASSING_RATIO, begun
            )
            if not sequence:
                return
            self._add_chunk(tenant, sequence, end)

    def _take_shortest(
        self, tenant: Tenant, priority: int, max_tokens: int, begun: list[Sequence]
    ) -> Sequence | None:
        """Of this priority, with at most `max_tokens` to compute. It is started, or taken from `begun`."""
        peers = [one for one in reversed(begun) if tenant.prefilling[one][0] == priority]
        shortest = min(peers, key=lambda one: one.num_uncomputed_tokens, default=None)
        if shortest and shortest.num_uncomputed_tokens > max_tokens:
            shortest = None
        # The first in the queue may be short in effect, as a chat's next turn is.
        for attempt in _distinct([tenant.first_waiting, tenant.shortest_waiting]):
            if attempt.priority != priority or not (waiting := attempt.next_waiting):
                continue
            limit = shortest.num_uncomputed_tokens // PASSING_RATIO if shortest else max_tokens
            if self._kv_cache.num_uncached_tokens(waiting) <= limit and self._start(tenant, attempt):
                return waiting
        if shortest:
            begun.remove(shortest)
        return shortest

    def _start(self, tenant: Tenant, attempt: Attempt, passing: Sequence | None = None) -> Sequence | None:
        waiting = attempt.next_waiting
        # It would hold a whole prompt's blocks, and a place ahead of later requests, to score a token a step.
        cannot_score = self.chunks and self.num_extra_logits >= self._max_extra_logits
        if (waiting and waiting.num_unscored_tokens and cannot_score) or not self._includes(tenant, attempt):
            return None
        return self._admission.start(attempt, passing)

    def _includes(self, tenant: Tenant, attempt: Attempt) -> bool:
        return self._includes_background or not tenant.gives_way(attempt)

    def _may_continue(self, tenant: Tenant, sequence: Sequence) -> bool:
        attempt = self._tenants.attempts[sequence.attempt]
        if attempt.throttled or not sequence.num_uncomputed_tokens:
            return False
        return self._includes(tenant, attempt) and self._admission.has_slot(attempt)

    def _skip_cached_blocks(self, tenant: Tenant, sequence: Sequence) -> None:
        # A chunk has no gaps.
        if sequence not in self.chunks:
            self._stats.cached_tokens += self._kv_cache.skip_cached_blocks(sequence, tenant)

    def _cost_per_token(self, sequence: Sequence) -> float:
        return max(1, sequence.num_computed_tokens / self._plain_prefill_depth)

    def _add_chunk(self, tenant: Tenant, sequence: Sequence, plan_end: int) -> None:
        """Or lengthens the chunk that the sequence has, until the plan has `plan_end` tokens."""
        self._skip_cached_blocks(tenant, sequence)
        done = sequence.num_computed_tokens
        old = self.chunks.get(sequence) or ScheduledChunk(sequence, done, done, num_logits=0)
        first_logits = max(old.start, sequence.first_logits_position)
        other_extra_logits = self.num_extra_logits - max(0, old.num_logits - 1)
        # It must leave a slot for itself, and one for a long prompt that it may be passing.
        num_free_slots = max(0, self._max_slots - len(self.chunks) - 2)
        max_extra_logits = min(self._max_extra_logits, MAX_EXTRA_LOGITS + num_free_slots)
        num_extra_logits = min(MAX_EXTRA_LOGITS, max(0, max_extra_logits - other_extra_logits))
        cost_per_token = self._cost_per_token(sequence)
        end = min(
            sequence.num_tokens if sequence.can_sample else sequence.num_tokens - 1,
            done + math.ceil((plan_end - self._cost) / cost_per_token),
            first_logits + 1 + num_extra_logits,
        )
        if end > done:
            num_logits = max(0, end - first_logits)
            self.chunks[sequence] = ScheduledChunk(sequence, old.start, end, num_logits)
            self.num_tokens += end - done
            self._cost = min(plan_end, self._cost + math.ceil((end - done) * cost_per_token))
            self.num_extra_logits = other_extra_logits + max(0, num_logits - 1)
            tenant.last_prefill_step = self._step
            sequence.num_computed_tokens = end
            # Each layer writes the whole batch's keys before any row reads them, so requests
            # that arrive together can share these blocks within this very step.
            self._kv_cache.cache_full_blocks(sequence, done)
        if sequence.num_uncomputed_tokens <= 1:
            self._kv_cache.lend_prompt_blocks(sequence)


def _distinct(attempts: list[Attempt | None]) -> Iterable[Attempt]:
    return dict.fromkeys(filter(None, attempts))
