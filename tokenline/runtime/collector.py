"""A garbage collection stops every stream, for longer the more objects it walks."""

import atexit
import gc


def tune_garbage_collector() -> None:
    """Call once start-up is over."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    # Or extensions would report the frozen objects as leaks.
    atexit.register(gc.unfreeze)
