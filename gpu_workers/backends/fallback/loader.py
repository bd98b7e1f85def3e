"""Loads a model with Transformers, and puts it on the paged KV cache."""

import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import transformers

from gpu_workers.backends.fallback import probe
from gpu_workers.backends.fallback.executors import FallbackExecutor
from gpu_workers.backends.fallback.precision import choose_dtype
from gpu_workers.backends.interface import BatchLimits, LoadedWeights, StepBudget
from gpu_workers.weights.checkpoint import check_weights
from gpu_workers.weights.quantized.registry import find_quantization
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)


def load_fallback(
    files: ModelFiles, settings: Settings, reason: str, check_fit: Callable[[int], None]
) -> LoadedWeights:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(settings.threads_per_rank)
    _refuse_quantized(files, reason)
    config = _load_config(files, settings, reason)
    if settings.tensor_parallel > 1:
        raise StartupError(f"{reason} Without them, --tensor-parallel must be 1.")
    if settings.backend not in ("auto", "reference"):
        raise StartupError(f"{reason} Without them, --backend must be auto or reference.")
    if settings.device == "cuda" or settings.dtype == "float16":
        raise StartupError(f"{reason} Without them it runs on the CPU, without --device cuda or --dtype.")
    if settings.quantize:
        raise StartupError(f"{reason} Without them, --quantize cannot be used.")
    try:
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(
                deepcopy(config), trust_remote_code=settings.trust_remote_code
            )
        probe.check_layers(outline, files.config)
        parameters = outline.num_parameters()
        dtype = choose_dtype(parameters, settings.workers)
        check_fit(parameters * dtype.itemsize)
        model = _load_model(files, config, settings, dtype)
        executor_type = probe.find_executor(model)
        block_bytes = probe.measure_block_bytes(executor_type, model)
    except probe.CannotBePaged as error:
        raise _unsupported(files, reason, str(error)) from error
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{reason} Transformers cannot load {files.name}: {_first_line(error)}") from error
    logger.warning(
        "%s It runs on Transformers' modules on the CPU, in %s. There requests still always end, but replies "
        "are not deterministic on this back end, and it is slow.",
        reason,
        str(dtype).removeprefix("torch."),
    )

    def make_executor(limits: BatchLimits) -> FallbackExecutor:
        executor = executor_type(model, limits.num_blocks)
        executor.watch_modules()
        return executor

    text_config = config.get_text_config()
    return LoadedWeights(
        backend="transformers",
        numerics=f"transformers-{str(dtype).removeprefix('torch.')}",
        deterministic=False,
        dtype=dtype,
        step_budget=StepBudget.for_cpu(settings.threads_per_rank),
        weight_bytes=parameters * dtype.itemsize,
        block_bytes=block_bytes,
        vocab_size=text_config.vocab_size,
        max_model_len=getattr(text_config, "max_position_embeddings", None)
        or getattr(text_config, "max_seq_len", 2048),
        multiply_adds_per_token=parameters,
        make_executor=make_executor,
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _unsupported(files: ModelFiles, reason: str, problem: str) -> StartupError:
    family = files.config.get("model_type")
    return StartupError(f"{reason} Without them, the architecture {family} is not supported: {problem}.")


def _refuse_quantized(files: ModelFiles, reason: str) -> None:
    try:
        quantization = find_quantization(files)
    except StartupError as error:
        raise StartupError(
            f"{reason} Without them, no quantized checkpoint can be loaded. {error}"
        ) from error
    if quantization:
        raise StartupError(
            f"{reason} Without them, a checkpoint that is quantized with {quantization.method} cannot be "
            "loaded; use the model's original weights."
        )


def _load_config(files: ModelFiles, settings: Settings, reason: str) -> Any:
    family = files.config.get("model_type")
    remote = "AutoModelForCausalLM" in files.config.get("auto_map", {})
    if family not in transformers.CONFIG_MAPPING and remote and not settings.trust_remote_code:
        raise StartupError(
            f"{files.name} needs its own code to run. If you trust it, pass --trust-remote-code."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(
            files.folder, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:
        raise _unsupported(files, reason, _first_line(error).rstrip(".")) from error
    if config.is_encoder_decoder or not (remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise _unsupported(files, reason, "Transformers does not have it as a decoder-only language model")
    # It can only be about activations or the cache by now, and Transformers would load a quantizer for it.
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    return config


def _load_model(files: ModelFiles, config: Any, settings: Settings, dtype: torch.dtype) -> Any:
    paths = files.weights()
    check_weights(paths)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        files.folder,
        config=config,
        dtype=dtype,
        trust_remote_code=settings.trust_remote_code,
        use_safetensors=paths[0].suffix == ".safetensors",
        weights_only=True,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise StartupError(f"The checkpoint has no tensor {min(report['missing_keys'])}.")
    # Weights that needed no conversion are still mapped, and would change if their file were overwritten.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model
