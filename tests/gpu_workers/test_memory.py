import psutil
import pytest

from gpu_workers.backends import selection
from gpu_workers.memory import available_bytes
from tests.support.engines import generate, job, load
from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"memory.max": "max", "memory.current": "10", "memory.stat": ""}, 8192),
        ({"a/memory.max": "5000", "a/memory.current": "3000", "a/memory.stat": "inactive_file 1000"}, 3000),
        (
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "200",
                "memory/memory.stat": "",
            },
            700,
        ),
    ],
)
def test_the_tightest_limit_counts(files, expected, tmp_path):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree |= {"proc/meminfo": "MemAvailable: 8 kB\n", "proc/self/cgroup": "4:memory:/hidden\n0::/a/b\n"}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected


def test_the_cache_costs_only_what_is_used(tiny_model):
    before = psutil.Process().memory_info().rss
    model = load(tiny_model, kv_cache_tokens=4_000_000)
    generate(model, [job([1] * 100, 5)])
    assert model.ranks[0].kv_bytes > 1e9 and psutil.Process().memory_info().rss - before < 2e8


def test_a_cache_that_cannot_fit_is_refused(tiny_model):
    with pytest.raises(StartupError, match=r"--kv-cache-tokens .* room for \d+ tokens"):
        load(tiny_model, kv_cache_tokens=2**31)


def test_without_kernels_the_slow_path_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(selection, "available_paths", list)
    assert selection.select_backend(Settings(threads=1), None, 0).name == "reference"
    assert "slow path" in caplog.text
    with pytest.raises(StartupError, match="--backend cpu cannot run here"):
        selection.select_backend(Settings(backend="cpu"), None, 0)
