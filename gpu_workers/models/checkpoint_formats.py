"""Tells the format of a model's weights, and opens them with its reader."""

from dataclasses import replace

from gpu_workers.models.architecture import Architecture
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.quantized.registry import find_quantization
from gpu_workers.weights.reader import WeightReader
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import ROUNDED_AT_LOAD, Settings

_GGUF_FLOAT_TYPES = {"F32", "F16", "BF16"}


def is_quantized(files: ModelFiles) -> bool:
    """Safetensors are not fetched for this."""
    if files.gguf:
        return any(tensor.type.name not in _GGUF_FLOAT_TYPES for tensor in files.gguf.tensors.values())
    return find_quantization(files) is not None


def resolve_quantize(files: ModelFiles, settings: Settings) -> Settings:
    """Checks --quantize against the files, and keeps it only if it asks for rounding."""
    if settings.quantize is None:
        return settings
    quantization = None if files.is_gguf else find_quantization(files)
    stored = "gguf" if files.is_gguf else quantization and quantization.method
    if settings.quantize == stored:
        return replace(settings, quantize=None)
    if is_quantized(files):
        raise StartupError(
            f"{files.name} is already quantized, as {stored}. Remove --quantize {settings.quantize}."
        )
    if settings.quantize not in ROUNDED_AT_LOAD:
        raise StartupError(
            f"{files.name} is not quantized as {settings.quantize}. To round its weights as they load, "
            f"use --quantize {' or '.join(ROUNDED_AT_LOAD)}."
        )
    return settings


def open_checkpoint(files: ModelFiles, architecture: Architecture) -> WeightReader:
    if files.gguf:
        # Only now, since other models have no need of the package `gguf`.
        from gpu_workers.models.gguf_layout import gguf_layout
        from gpu_workers.weights.gguf.reader import GgufReader

        return GgufReader(files.gguf, gguf_layout(files.gguf, architecture))
    return Checkpoint.of(files, architecture.renames)
