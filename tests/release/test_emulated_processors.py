"""The golden bits on processors that this machine is not. The real kernel modules run under qemu."""

import platform
import sys

import pytest

from gpu_workers.backends import selection
from gpu_workers.backends.cpu import backend
from gpu_workers.backends.cpu.paths import load_kernels
from tests.release.golden_cases import CASES, bits_of, recorded
from tests.support import arm_kernels
from tests.support.programs import program
from tests.support.remote_kernels import remote_kernels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for an x86 host"),
]
# Between them, these have every kind of operation that multiplies and adds.
SOME_CASES = ["gpt2", "gpt_oss-int8", "qwen3_5_moe", "compressed-mixed"]


@pytest.fixture(scope="module")
def arm_modules(pytestconfig):
    return arm_kernels.build(pytestconfig.cache.mkdir("arm64"))


def x86_python(processor):
    return [program("qemu-x86_64"), "-cpu", processor, sys.executable]


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(case, python, path, module_file):
        with remote_kernels(python, module_file) as kernels:
            monkeypatch.setattr(selection, "available_paths", kernels.supported_paths)
            monkeypatch.setattr(backend, "load_kernels", {path: kernels}.get)
            assert bits_of(case, tmp_path, f"cpu-{path}") == recorded()[case]

    return check


@pytest.mark.parametrize("case", CASES)
def test_neon(check, case, arm_modules):
    check(case, arm_kernels.arm_python("neoverse-n1"), "neon", arm_modules["neon"])


@pytest.mark.parametrize("case", SOME_CASES)
def test_the_portable_path_on_arm(check, case, arm_modules):
    check(case, arm_kernels.arm_python("cortex-a53"), "portable", arm_modules["portable"])


@pytest.mark.parametrize("case", SOME_CASES)
def test_the_portable_path_on_an_x86_without_fused_multiply_add(check, case):
    check(case, x86_python("Nehalem"), "portable", load_kernels("portable").__file__)


@pytest.mark.parametrize(
    ("processor", "paths"), [("cortex-a53", ["portable"]), ("neoverse-n1", ["neon", "portable"])]
)
def test_an_arm_processor_is_offered_the_paths_that_it_can_run(processor, paths, arm_modules):
    with remote_kernels(arm_kernels.arm_python(processor), arm_modules["portable"]) as kernels:
        assert kernels.supported_paths() == paths


@pytest.mark.parametrize(
    ("processor", "paths"),
    [("Nehalem", ["portable"]), ("Haswell,-f16c", ["portable"]), ("Haswell", ["avx2", "portable"])],
)
def test_an_x86_processor_is_offered_the_paths_that_it_can_run(processor, paths):
    with remote_kernels(x86_python(processor), load_kernels("portable").__file__) as kernels:
        assert kernels.supported_paths() == paths
