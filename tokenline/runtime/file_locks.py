"""Locks that last as long as their descriptor, so that the kernel frees those of a process that dies."""

import fcntl
import time

_POLL_SECONDS = 0.01


def try_lock(descriptor: int, shared: bool = False, timeout: float = 0.0) -> bool:
    """It polls, since a holder may be frozen and `flock` has no timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
        time.sleep(_POLL_SECONDS)
