"""One thing to do to the server, and what should come of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.limits.dialects import Fields, Route
from benchmarks.limits.outcomes import ENDS, Expected, Outcome
from benchmarks.limits.sender import Sender
from benchmarks.limits.server import LOAD_KEY, USUAL, Capacity

# Takes the case's route and size.
Action = Callable[[Sender, Route, int], Awaitable[Outcome]]


@dataclass(frozen=True)
class Case:
    # With `{}` for the size.
    title: str
    route: Route
    size: int
    action: Action
    expected: Expected = ENDS
    capacity: Capacity = USUAL
    key: str = LOAD_KEY
    # Whether its size is free to change, as a limit's is not.
    scales: bool = False
    # Whether its size is one sequence's length. Attention then makes the worker's time quadratic.
    is_one_long_sequence: bool = False
    # Whether it spends all of Redis's budget, so that others rightly get 429.
    fills_redis: bool = False

    @property
    def name(self) -> str:
        return f"{self.route.name}: {self.title.format(f'{self.size:,}')}"


def sending(fields: Callable[[int], Fields]) -> Action:
    """The action of sending one request, which is made only when it is needed."""
    return lambda sender, route, size: sender.send(route, fields(size))
