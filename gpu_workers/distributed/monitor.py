"""Shares progress and readiness among a group's ranks, from a thread, also in the middle of a step."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import torch

from gpu_workers.distributed.group import GroupBroken, TensorParallelGroup, detecting_lost_ranks
from tokenline.runtime.liveness import StallDetector, freeze_timeout

logger = logging.getLogger(__name__)

_MAX_ROUND_SECONDS = 0.25
# News can take a few rounds to arrive, and must do so well within --stall-timeout.
_MIN_ROUNDS_PER_STALL_TIMEOUT = 8


def leave_group(rank: int, error: GroupBroken) -> NoReturn:
    logger.error("Rank %d is leaving its group: %s", rank, error)
    os._exit(1)


class GroupMonitor:
    """A rank that waits for another has not stalled as long as `progress` rises."""

    def __init__(
        self,
        tp_group: TensorParallelGroup,
        own_progress: Callable[[], int],
        is_welcomed: Callable[[], bool],
        stall_timeout: float,
        ranks_are_remote: bool,
    ) -> None:
        """`ranks_are_remote` says that this rank must judge the others by their silence alone."""
        # The sum of all ranks' counts.
        self.progress = 0
        # Whether the broker has welcomed rank 0, which alone talks to it.
        self.is_welcomed = False
        self._tp_group = tp_group
        self._own_progress = own_progress
        self._is_welcomed = is_welcomed
        self._ranks_are_remote = ranks_are_remote
        self._round_seconds = min(_MAX_ROUND_SECONDS, stall_timeout / _MIN_ROUNDS_PER_STALL_TIMEOUT)
        # Longer than for a process that is seen to be stopped: silence may only mean a busy GIL.
        silence_timeout = max(freeze_timeout(stall_timeout), stall_timeout / 4)
        self._silence = StallDetector(silence_timeout, self._round_seconds)
        self._num_rounds = 0
        threading.Thread(target=self._run, name="group monitor", daemon=True).start()

    def _run(self) -> None:
        try:
            with detecting_lost_ranks():
                while True:
                    self._run_round()
        except GroupBroken as error:
            leave_group(self._tp_group.rank, error)

    def _run_round(self) -> None:
        totals = torch.tensor([self._own_progress(), int(self._is_welcomed())], device="cpu")
        summing = self._tp_group.start_background_sum(totals)
        time.sleep(self._round_seconds)
        while not summing.is_completed():
            # Until the first round has ended, a rank may still be starting.
            if self._ranks_are_remote and self._num_rounds and self._silence.has_stalled(self._num_rounds):
                raise GroupBroken(f"a rank has been silent for {self._silence.timeout:g} s")
            time.sleep(self._round_seconds)
        summing.wait()
        self.progress, num_welcomed = totals.tolist()
        self.is_welcomed = num_welcomed > 0
        self._num_rounds += 1
