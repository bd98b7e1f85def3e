"""Triton's statistics extension. The figures are this gateway's only."""

import time
from typing import Any

from tokenline.protocol.events import Event

_DURATIONS = (
    "success",
    "fail",
    "queue",
    "compute_input",
    "compute_infer",
    "compute_output",
    "cache_hit",
    "cache_miss",
)


class InferTimer:
    """When an inference began and gave its first token, in nanoseconds."""

    def __init__(self) -> None:
        self.started_at = time.monotonic_ns()
        self.first_token_at: int | None = None

    def observe(self, event: Event) -> None:
        if self.first_token_at is None and event["type"] != "accepted":
            self.first_token_at = time.monotonic_ns()


class ModelStatistics:
    """`queue` runs to the first token, and `compute_infer` from there."""

    def __init__(self) -> None:
        self._durations = {name: {"count": 0, "ns": 0} for name in _DURATIONS}
        self._num_rows = 0
        self._last_inference_milliseconds = 0

    def record_success(self, timer: InferTimer, num_rows: int) -> None:
        now = time.monotonic_ns()
        first_token_at = timer.first_token_at or now
        self._add("success", now - timer.started_at)
        self._add("queue", first_token_at - timer.started_at)
        self._add("compute_input", 0)
        self._add("compute_infer", now - first_token_at)
        self._add("compute_output", 0)
        self._num_rows += num_rows
        self._last_inference_milliseconds = int(1000 * time.time())

    def record_failure(self, timer: InferTimer) -> None:
        self._add("fail", time.monotonic_ns() - timer.started_at)
        self._last_inference_milliseconds = int(1000 * time.time())

    def report(self, model_name: str) -> dict[str, Any]:
        return {
            "name": model_name,
            "version": "1",
            "last_inference": self._last_inference_milliseconds,
            "inference_count": self._num_rows,
            "execution_count": self._durations["success"]["count"],
            "inference_stats": self._durations,
        }

    def _add(self, name: str, nanoseconds: int) -> None:
        self._durations[name]["count"] += 1
        self._durations[name]["ns"] += nanoseconds
