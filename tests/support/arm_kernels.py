"""Cross-compiles the kernels for 64-bit Arm, against the Python that scripts/install-test-tools unpacks."""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.support.programs import program, require

_SOURCE = Path(__file__).parents[2]
_ARM_ROOT = Path(sys.prefix, "tools-arm64")


def arm_python(processor):
    python = _ARM_ROOT / "usr/bin/python3"
    require(python.exists(), "an arm64 Python")
    return [program("qemu-aarch64"), "-cpu", processor, "-L", str(_ARM_ROOT), str(python.resolve())]


def build(folder):
    """Each path's module file. A folder that was used before is only brought up to date."""
    nanobind = require(find_spec("nanobind"), "nanobind")
    launcher = folder / "python"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(arm_python("cortex-a53"))} "$@"\n')
    launcher.chmod(0o755)
    (headers,) = (_ARM_ROOT / "usr/include").glob("python3.*")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": program("aarch64-linux-gnu-g++"),
        # Debian keeps pyconfig.h in a folder for each architecture.
        "CMAKE_CXX_FLAGS": f"-idirafter {shlex.quote(str(headers.parent))}",
        "Python_EXECUTABLE": launcher,
        "Python_INCLUDE_DIR": headers,
        "nanobind_DIR": Path(nanobind.origin).with_name("cmake"),
    }
    definitions = [f"-D{name}={value}" for name, value in options.items()]
    # Under `make test-all`, the inner make must not look for the outer one's job server.
    environment = os.environ | {"MAKEFLAGS": ""}
    for arguments in (["-S", _SOURCE, "-B", folder, *definitions], ["--build", folder, "--parallel", "2"]):
        subprocess.run([program("cmake"), *arguments], check=True, env=environment)
    return {path: next(folder.glob(f"_{path}.*so")) for path in ("neon", "portable")}
