"""Picks the back end that a setting names, or the fastest that can run here."""

import logging

from gpu_workers.backends.cpu.backend import CpuBackend, available_paths
from gpu_workers.backends.interface import Backend
from gpu_workers.backends.reference import ReferenceBackend
from tokenline.errors import StartupError
from tokenline.settings import Settings

logger = logging.getLogger(__name__)


def select_backend(settings: Settings) -> Backend:
    name, threads = settings.backend, settings.threads_per_rank
    native = [f"cpu-{path}" for path in available_paths()]
    if name == "auto" and not native:
        logger.warning(
            "The CPU kernels are not built, so this is the slow path. "
            "Install a C++ compiler, then install Tokenline again."
        )
        name = "reference"
    if name == "reference":
        if settings.quantize:
            raise StartupError("--quantize needs the CPU kernels; the reference back end lacks it.")
        return ReferenceBackend(threads)
    if name in ("auto", "cpu") and native:
        name = native[0]
    if name not in native:
        choices = ", ".join(["auto", *native, "reference"])
        raise StartupError(f"--backend {name} cannot run here. Choose from: {choices}.")
    return CpuBackend(name.removeprefix("cpu-"), threads, settings.quantize == "int8")
