"""The builds of the kernels, one for each instruction set, and which of them give the same bits."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Raise its number whenever a change to the kernels, or to a table made at load, changes their bits.
SHARED_NUMERICS = "cpu-1"
# These round activations to bf16 for the processor's dot instruction, so each has numerics of its own.
_BF16_PATHS = ("avx512", "avx512_emulated")
# Sixteen lanes in plain C++, built only for tests.
_EMULATED_PATHS = ("avx512f_emulated", "avx512_emulated")


def load_kernels(path: str) -> Any:
    return import_module(_module_name(path))


def available_paths() -> list[str]:
    """The paths that were built and that this processor can run, fastest first."""
    try:
        supported: list[str] = load_kernels("portable").supported_paths()
    except ImportError:
        return []
    return [path for path in (*supported, *_EMULATED_PATHS) if find_spec(_module_name(path))]


def numerics_of(path: str) -> str:
    return f"cpu-{path}" if path in _BF16_PATHS else SHARED_NUMERICS


def _module_name(path: str) -> str:
    return f"gpu_workers.backends.cpu._{path}"
