"""Chooses the decoding sequences that get a row, when not all of them can. The others keep their blocks."""

from collections import defaultdict
from itertools import groupby

from gpu_workers.engine.attempt import Attempt
from gpu_workers.engine.fair_share import divide
from gpu_workers.engine.sequence import Sequence
from gpu_workers.engine.tenant import Tenant, Tenants

# What sampling one request's rows may cost in a step that others wait for, in entries of `logit_bias`.
_MAX_SAMPLING_COST = 1 << 15

# The sequences that are ready for a row. A tenant's attempts are in order of priority.
Decodable = dict[Attempt, list[Sequence]]


def leave_out_costly_rows(decodable: Decodable, max_context_tokens: int) -> None:
    """Each request keeps as many rows as it can afford, and at least one."""
    for attempt, sequences in decodable.items():
        if len(sequences) > 1:
            decodable[attempt] = _affordable_rows(sequences, max_context_tokens)


def _affordable_rows(sequences: list[Sequence], max_context_tokens: int) -> list[Sequence]:
    num_context_tokens = sampling_cost = 0
    ordered = _furthest_behind_first(sequences)
    for index, sequence in enumerate(ordered):
        num_context_tokens += sequence.num_tokens
        sampling_cost += sequence.rules.sampling_cost(sequence)
        if index and (num_context_tokens > max_context_tokens or sampling_cost > _MAX_SAMPLING_COST):
            return ordered[:index]
    return sequences


def share_rows(decodable: Decodable, num_rows: int, tenants: Tenants) -> list[Sequence]:
    """Between tenants, foreground work first; then by priority; then between requests."""
    attempts: defaultdict[Tenant, list[Attempt]] = defaultdict(list)
    foreground: defaultdict[Tenant, int] = defaultdict(int)
    background: defaultdict[Tenant, int] = defaultdict(int)
    for attempt, sequences in decodable.items():
        tenant = tenants.of(attempt)
        attempts[tenant].append(attempt)
        (background if attempt.background else foreground)[tenant] += len(sequences)
    foreground_rows = divide(num_rows, foreground)
    background_rows = divide(num_rows - sum(foreground_rows.values()), background)
    chosen = []
    for tenant in attempts:
        rows_left = foreground_rows.get(tenant, 0) + background_rows.get(tenant, 0)
        for _, peers in groupby(attempts[tenant], key=lambda attempt: attempt.priority):
            shares = divide(rows_left, {attempt: len(decodable[attempt]) for attempt in peers})
            for attempt, share in shares.items():
                sequences = decodable[attempt]
                chosen += sequences if share == len(sequences) else _furthest_behind_first(sequences)[:share]
                rows_left -= share
    return chosen


def _furthest_behind_first(sequences: list[Sequence]) -> list[Sequence]:
    """A request's tokens are logged by position, so it streams as fast as its slowest sequence."""
    return sorted(sequences, key=lambda sequence: (len(sequence.output_ids), sequence.seq_group))
