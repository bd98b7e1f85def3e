"""A container's limits are found wherever its cgroup is mounted."""

import os

import pytest

from gpu_workers.memory import available_bytes
from tokenline.runtime.cores import usable_cores


def mount(cgroup, mount_point, controllers=None):
    filesystem = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw"
    return f"37 36 0:33 {cgroup} {mount_point} rw,relatime shared:9 - {filesystem}\n"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


def write_root(root, membership, mounts, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree |= {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts, "proc/meminfo": "MemAvailable: 8"}
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


V2 = mount("/", "/sys/fs/cgroup")
# Without a cgroup namespace, a container's own cgroup is mounted as the top of the hierarchy.
V1_CPU = mount("/docker/abc", "/sys/fs/cgroup/cpu,cpuacct", "cpu,cpuacct")
V1_MEMORY = mount("/docker/abc", "/sys/fs/cgroup/memory", "memory")


@pytest.mark.parametrize(
    ("membership", "mounts", "files", "expected"),
    [
        ("0::/", V2, {"cpu.max": "max 100000"}, 64),
        ("0::/", V2, {"cpu.max": "250000 100000"}, 3),
        ("0::/", V2, {"cpu.max": "12800000 100000"}, 64),
        ("0::/a/b", V2, {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a/b", V2, {"a/cpu.max": "800000 100000", "a/b/cpu.max": "10000 100000"}, 1),
        ("0::/../elsewhere", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/a", "", {"a/cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/docker/abc", V1_CPU, v1_quota("cpu,cpuacct", 400000), 4),
        ("3:cpu,cpuacct:/docker/abc", V1_CPU, v1_quota("cpu,cpuacct", -1), 64),
        ("3:cpu,cpuacct:/docker/abc/inner", V1_CPU, v1_quota("cpu,cpuacct/inner", 200000), 2),
        ("4:cpuset:/a\n3:cpu:/b", mount("/", "/sys/fs/cgroup/cpu", "cpu"), v1_quota("cpu/a", 200000), 64),
        ("0::/a", mount("/", r"/sys/fs/cgroup/v\0402"), {"v 2/a/cpu.max": "200000 100000"}, 2),
    ],
)
def test_the_tightest_cpu_quota_counts(membership, mounts, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert usable_cores(write_root(tmp_path, membership, mounts, files)) == expected


def test_a_system_without_cgroups_has_all_its_cores(tmp_path):
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("membership", "mounts", "files"),
    [
        pytest.param(
            "4:memory:/docker/abc/inner",
            V1_MEMORY,
            {
                "memory/inner/memory.limit_in_bytes": "900",
                "memory/inner/memory.usage_in_bytes": "200",
                "memory/inner/memory.stat": "",
            },
            id="nested in a container",
        ),
        pytest.param(
            "4:memory:/docker/abc",
            V1_MEMORY,
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/memory.usage_in_bytes": "200",
                "memory/memory.stat": "hierarchical_memory_limit 900",
            },
            id="set on a hidden parent",
        ),
        pytest.param("0::/", V2, {"memory.max": "900", "memory.current": "200"}, id="without statistics"),
    ],
)
def test_a_memory_limit_is_seen(membership, mounts, files, tmp_path):
    assert available_bytes(write_root(tmp_path, membership, mounts, files)) == 700
