"""Max-min fairness: nobody gets more than they ask for, and those who ask for more get the same."""

from collections.abc import Collection
from typing import Protocol, TypeVar


class Claimant(Protocol):
    # Orders claimants by when they last had some of what does not divide evenly.
    last_remainder: int


AnyClaimant = TypeVar("AnyClaimant", bound=Claimant)


def fair_level(capacity: int, demands: Collection[int]) -> int:
    """The most that any one claimant may have, rounded up."""
    num_left = len(demands)
    for demand in sorted(demands):
        if demand * num_left > capacity:
            return -(-capacity // num_left)
        capacity -= demand
        num_left -= 1
    return max(demands, default=0)


def divide(capacity: int, demands: dict[AnyClaimant, int]) -> dict[AnyClaimant, int]:
    """Claimants take turns at the remainder, so even with more of them than units, each is served."""
    if sum(demands.values()) <= capacity:
        return demands
    even_share = max(0, fair_level(capacity, demands.values()) - 1)
    shares = {claimant: min(demand, even_share) for claimant, demand in demands.items()}
    unmet = [claimant for claimant, demand in demands.items() if demand > even_share]
    unmet.sort(key=lambda claimant: claimant.last_remainder)
    latest = unmet[-1].last_remainder
    for order, claimant in enumerate(unmet[: capacity - sum(shares.values())], start=latest + 1):
        shares[claimant] += 1
        claimant.last_remainder = order
    return shares
