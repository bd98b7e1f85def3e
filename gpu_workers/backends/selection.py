"""Picks the device and the back end that the settings name, or the fastest that can run here."""

import logging
import os

import torch

from gpu_workers.backends.cpu.backend import CpuBackend
from gpu_workers.backends.cpu.paths import available_paths
from gpu_workers.backends.interface import CPU, Backend
from gpu_workers.backends.reference import ReferenceBackend
from gpu_workers.models.architecture import Architecture
from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)


def select_backend(
    settings: Settings, architecture: Architecture, gpu: int, is_quantized: bool = False
) -> Backend:
    for_any_device = settings.backend in ("auto", "reference")
    if settings.device == "cuda" and not for_any_device:
        raise StartupError(f"--backend {settings.backend} cannot go with --device cuda.")
    auto_takes_gpu = settings.device == "auto" and for_any_device and torch.cuda.is_available()
    if settings.device == "cuda" or auto_takes_gpu:
        return _gpu_backend(settings, architecture, gpu, is_quantized)
    if settings.dtype == "float16":
        if not is_quantized:
            raise StartupError("--dtype float16 needs CUDA; on a CPU, weights are held in bfloat16.")
        # Commands for vLLM often have it beside AWQ and GPTQ, and the CPU cannot follow it.
        logger.warning("--dtype float16 has no effect on a quantized model, whose weights stay as they are.")
    return _cpu_backend(settings)


def _cpu_backend(settings: Settings) -> Backend:
    name, threads = settings.backend, settings.threads_per_rank
    native = [f"cpu-{path}" for path in available_paths()]
    if name == "auto" and not native:
        logger.warning(
            "The CPU kernels are not built, so this is the slow path. "
            "Install a C++ compiler, then install Tokenline again."
        )
        name = "reference"
    if name == "reference":
        return _reference_backend(settings, CPU)
    if name in ("auto", "cpu") and native:
        name = native[0]
    if name not in native:
        choices = ", ".join(["auto", *native, "reference"])
        raise StartupError(f"--backend {name} cannot run here. Choose from: {choices}.")
    return CpuBackend(name.removeprefix("cpu-"), threads, settings.quantize)


def _reference_backend(settings: Settings, device: torch.device, self_check_failure: str = "") -> Backend:
    if settings.quantize:
        problem = "--quantize needs the CPU or CUDA kernels; the reference back end lacks it."
        raise StartupError(f"{self_check_failure} {problem}".strip())
    return ReferenceBackend(settings.threads_per_rank, device, self_check_failure)


def _gpu_backend(settings: Settings, architecture: Architecture, gpu: int, is_quantized: bool) -> Backend:
    device = _claim_gpu(gpu)
    if settings.backend == "reference":
        return _reference_backend(settings, device)
    dtype = torch.float16 if settings.dtype == "float16" else torch.bfloat16
    try:
        from gpu_workers.backends.cuda import backend, self_check

        result = self_check.run(device, dtype, architecture, is_quantized or bool(settings.quantize))
        problem = result.wrong_kernels and f"gave wrong results ({', '.join(sorted(result.wrong_kernels))})"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logger.debug("The self-check could not run", exc_info=True)
        one_line = " ".join(str(error).split())
        problem = f"cannot run ({type(error).__name__}: {one_line[-300:]})"
    if problem:
        reference = _reference_backend(settings, device, f"The CUDA kernels {problem}.")
        logger.error(
            "THE CUDA KERNELS FAILED THEIR SELF-CHECK: they %s. Falling back to the reference back end on "
            "the GPU, which is slow and holds the weights in float32.",
            problem,
        )
        return reference
    chosen = backend.CudaBackend(device, dtype, settings.quantize, settings.max_lora_rank)
    if not result.batch_invariant:
        chosen.deterministic = False
        chosen.self_check_failure = "On this GPU a row's bits change with its batch."
        logger.error("%s So replies are not deterministic.", chosen.self_check_failure)
    return chosen


def _claim_gpu(index: int) -> torch.device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return CPU
    if not torch.cuda.is_available():
        reason = "PyTorch finds no GPU" if torch.version.cuda else "this is PyTorch's CPU build"
        raise StartupError(f"--device cuda cannot be used: {reason}.")
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"This rank would take GPU {index}, and there are only {count}. Each rank needs its own: "
            "lower --workers or --tensor-parallel, or pass --device cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
