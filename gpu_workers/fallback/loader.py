"""Loads a model with Transformers, and finds a way to page it that gives the model's own logits."""

import logging
from array import array
from collections.abc import Callable
from typing import Any

import torch
import transformers

from gpu_workers.backends.interface import Pace, Weights
from gpu_workers.batch import Batch
from gpu_workers.fallback.executors import BatchedExecutor, FallbackExecutor, SerialExecutor
from tokenline.errors import StartupError
from tokenline.model_files import ModelFiles
from tokenline.settings import Settings

logger = logging.getLogger(__name__)

_PROBE_BLOCKS = 2


def load_fallback(
    files: ModelFiles, settings: Settings, reason: str, check_fit: Callable[[int], None]
) -> Weights:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(settings.threads_per_rank)
    family = files.config.get("model_type")
    config = _config(files, settings)
    if settings.tensor_parallel > 1:
        raise StartupError(f"{reason} Without them, --tensor-parallel must be 1.")
    if settings.backend not in ("auto", "reference"):
        raise StartupError(f"{reason} Without them, --backend must be auto or reference.")
    if settings.device == "cuda" or settings.dtype == "float16":
        raise StartupError(f"{reason} Without them it runs on the CPU, without --device cuda or --dtype.")
    if settings.quantize:
        raise StartupError(f"{reason} Without them, --quantize cannot be used.")
    options = {"dtype": torch.float32, "trust_remote_code": settings.trust_remote_code}
    try:
        with torch.device("meta"):
            parameters = transformers.AutoModelForCausalLM.from_config(config, **options).num_parameters()
        check_fit(4 * parameters)
        files.weights()
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            files.folder, use_safetensors=True, output_loading_info=True, **options
        )
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"Transformers cannot load {files.name}: {_first_line(error)}") from error
    if report["missing_keys"]:
        raise StartupError(f"The checkpoint has no tensor {min(report['missing_keys'])}.")

    probe = _working_executor(model, family)
    logger.warning(
        "%s It runs on Transformers' modules on the CPU. There requests still always end, but promise 2 "
        "(the same bits in any batch) and promise 3 (speed) are off.",
        reason,
    )
    text = config.get_text_config()
    return Weights(
        backend="transformers",
        deterministic=False,
        dtype=torch.float32,
        pace=Pace.of_processor(settings.threads_per_rank),
        weight_bytes=4 * parameters,
        block_bytes=sum(cache.nbytes for cache in probe.caches()) // _PROBE_BLOCKS,
        vocabulary=text.vocab_size,
        context=getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", 2048),
        work_per_token=parameters,
        prepare=lambda capacity: type(probe)(model, capacity.blocks),
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _config(files: ModelFiles, settings: Settings) -> Any:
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
        raise StartupError(f"The architecture {family} is not supported: {_first_line(error)}") from error
    if config.is_encoder_decoder or not (remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise StartupError(
            f"The architecture {family} is not supported: it is not a decoder-only language model."
        )
    return config


def _working_executor(model: Any, family: object) -> FallbackExecutor:
    """Tries each on two sequences that share two steps, against the model's own plain pass."""
    first, second = [3, 9, 4, 7, 5, 8], [6, 5, 9, 3]
    model.set_attn_implementation("eager")
    with torch.no_grad():
        expected = torch.stack([model(torch.tensor([tokens])).logits[0, -1] for tokens in (first, second)])
    steps = [
        (first[:4] + second[:3], [0, 4, 0, 0, 4, 3, 0, 1], [1, 0], []),
        (first[4:] + second[3:], [0, 2, 4, 0, 2, 1, 3, 1], [1, 0], [1, 2]),
    ]
    # A mask that reaches further than the probe would go unnoticed.
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    plain_masks = kinds <= {"full_attention", "sliding_attention"}
    batched = [BatchedExecutor] if model.is_backend_compatible() and plain_masks else []
    for kind in [*batched, SerialExecutor]:
        executor = kind(model, _PROBE_BLOCKS)
        try:
            for step in steps:
                executor.forward(Batch(*(array("i", column) for column in step)))
            if (executor.logits() - expected).abs().max() <= 1e-3 * expected.abs().max():
                return executor
        except Exception:
            logger.debug("%s does not fit this model", kind.__name__, exc_info=True)
    raise StartupError(
        f"The architecture {family} is not supported: its state is not just attention keys and values."
    )
