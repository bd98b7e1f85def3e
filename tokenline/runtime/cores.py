"""How many cores this process can use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from tokenline.runtime.cgroups import Cgroup, enclosing_cgroups


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Under a container's CPU quota, more threads than that are only throttled.
    for cgroup in enclosing_cgroups("cpu", root):
        # A level may be hidden by the container. One with no quota says "max", or -1.
        with suppress(OSError, ValueError):
            quota, period = _read_quota_and_period(cgroup)
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _read_quota_and_period(cgroup: Cgroup) -> tuple[int, int]:
    if cgroup.version == 2:
        quota, period = (cgroup.folder / "cpu.max").read_text().split()
    else:
        quota = (cgroup.folder / "cpu.cfs_quota_us").read_text()
        period = (cgroup.folder / "cpu.cfs_period_us").read_text()
    return int(quota), int(period)
