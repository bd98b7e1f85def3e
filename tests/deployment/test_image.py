"""What can be checked of the image without building it."""

import re
import tomllib

from tests.support.processes import ROOT


def test_only_the_sources_are_sent_to_the_build():
    """So `.env`, keys and weights in the checkout stay out, whatever they are called."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", "CMakeLists.txt", "constraints.txt", pyproject["project"]["readme"]}
    needed |= {
        *(path.partition("/")[0] for path in pyproject["project"]["license-files"]),
        *pyproject["tool"]["scikit-build"]["wheel"]["packages"],
    }
    assert patterns[0] == "*"
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == needed


def test_the_cuda_image_finds_a_driver_where_gke_mounts_it():
    stages = re.split(r"^FROM ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    (cuda_stage,) = [stage for stage in stages if " AS base-cuda" in stage]
    library_path = re.search(r"^ENV .*LD_LIBRARY_PATH=(\S+)", cuda_stage, re.MULTILINE)[1]
    assert "/usr/local/nvidia/lib64" in library_path.split(":")
