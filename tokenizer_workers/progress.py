"""How work tells whoever runs it what it is about to do."""

import math
from collections.abc import Callable

# Called before each step with the request field that it is for, and its size in characters. It may raise.
OnStep = Callable[[str, float], None]
# The size of a step whose cost cannot be told from its input.
UNKNOWN_SIZE = math.inf


def ignore_step(param: str, size: float) -> None:
    pass
