import time


def wait_until(condition, timeout=60, what=""):
    """Returns the condition's value. The timeout only ends a failing test, so it is far above any need."""
    deadline = time.monotonic() + timeout
    interval = 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(interval)
        interval = min(1.5 * interval, 0.03)
    return result
