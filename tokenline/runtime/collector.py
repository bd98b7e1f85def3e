"""A garbage collection stops every stream, for longer the more objects it walks."""

import gc


def tune_garbage_collector() -> None:
    """Call once start-up is over."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
