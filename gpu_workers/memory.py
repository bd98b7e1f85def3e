"""How much memory this process may still take, and memory that costs nothing until touched."""

import mmap
import os
from contextlib import suppress
from pathlib import Path

HUGE_PAGE = 2 << 20


def available_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each enclosing cgroup still allows."""
    try:
        machine = _fields(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return max(0, min([machine, *_cgroup_headroom(root)]))


def _cgroup_headroom(root: Path) -> list[int]:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    headroom = []
    for _, controllers, path in memberships:
        if controllers == "":
            mount, limit, usage, cached = "", "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            mount, limit, usage = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            cached = "total_inactive_file"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            # A level may be hidden by the container, or say "max".
            with suppress(OSError, ValueError):
                used = int((folder / usage).read_text()) - _fields(folder / "memory.stat").get(cached, 0)
                headroom.append(int((folder / limit).read_text()) - used)
    return headroom


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def untouched_zeros(size: int) -> mmap.mmap:
    """Zeroed memory, in huge pages where the system offers them."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
