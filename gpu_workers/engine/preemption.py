"""Chooses the sequence that gives up its blocks.

A tenant, or a request, loses a sequence to another only if it then still holds at least as much as the
other will. So the loser has no claim in return, and pre-emption never goes in a circle.
"""

from typing import NamedTuple

from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.kv_cache_manager import KVCacheManager
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.tenant import Tenant, Tenants

# A request of several sequence groups is large once it holds more than this part of its tenant's blocks.
_LARGE_SHARE_OF_BLOCKS = 1 / 8


class Victim(NamedTuple):
    """A tenant's least urgent sequence. Of several tenants' victims, the greatest goes first."""

    gives_way: bool
    # What its tenant would still hold without it.
    num_blocks_left: int
    arrival: int
    attempt: Attempt
    sequence: Sequence


def large_attempts(tenant: Tenant) -> dict[Attempt, int]:
    """With the blocks that each holds. They give way to their tenant's other requests of like priority."""
    if all(attempt.num_groups == 1 for attempt in tenant.running):
        return {}
    held = {attempt: attempt.num_blocks for attempt in tenant.running}
    share = sum(held.values()) * _LARGE_SHARE_OF_BLOCKS
    return {attempt: blocks for attempt, blocks in held.items() if attempt.num_groups > 1 and blocks > share}


class PreemptionPolicy:
    def __init__(self, tenants: Tenants, kv_cache: KVCacheManager) -> None:
        self._tenants = tenants
        self._kv_cache = kv_cache

    def victim_for_growth(self) -> Victim:
        """When a running sequence needs a block, and none is free."""
        return max(self._victims().values())

    def victim_for_admission(self, claimant: Attempt, num_needed: int, shortage: int) -> Victim | None:
        """For a waiting sequence that needs `num_needed` blocks, which is `shortage` too many."""
        tenant, victims = self._tenants.of(claimant), self._victims()
        if not victims:
            return None
        gives_way, first = tenant.gives_way(claimant), max(victims.values())
        if first.gives_way and not gives_way:
            return first
        own = victims.pop(tenant, None)
        num_claimed = tenant.num_blocks + num_needed
        over_share = {
            other: victim
            for other, victim in victims.items()
            if victim.gives_way == gives_way and victim.num_blocks_left >= num_claimed
        }
        # Each sequence that goes also gives back the block that was kept for it to grow into.
        if 2 * sum(other.num_blocks - num_claimed for other in over_share) >= shortage:
            return max(over_share.values())
        if own and own.attempt.priority > claimant.priority:
            return own
        if (
            own
            and own.attempt.priority == claimant.priority
            and self._may_take_from(own, claimant, num_needed)
        ):
            return own
        return None

    def _may_take_from(self, victim: Victim, claimant: Attempt, num_needed: int) -> bool:
        """Between two requests of one tenant and priority."""
        if len(victim.attempt.running) == 1:
            return False
        large = large_attempts(self._tenants.of(claimant))
        if claimant in large or victim.attempt not in large:
            return False
        num_left = large[victim.attempt] - self._kv_cache.num_blocks_freed_by(victim.sequence)
        return num_left >= claimant.num_blocks + num_needed

    def _victims(self) -> dict[Tenant, Victim]:
        return {tenant: self._victim(tenant) for tenant in self._tenants.by_name.values() if tenant.running}

    def _victim(self, tenant: Tenant) -> Victim:
        """Of the least urgent priority: from the largest request of many sequences, or else the newest."""
        attempt = tenant.running[-1]
        large = large_attempts(tenant)
        if peers := [one for one in large if one.priority == attempt.priority and len(one.running) > 1]:
            attempt = max(reversed(peers), key=large.__getitem__)
        sequence = next(reversed(attempt.running))
        num_left = tenant.num_blocks - self._kv_cache.num_blocks_freed_by(sequence)
        return Victim(tenant.gives_way(attempt), num_left, attempt.arrival, attempt, sequence)
