"""Loads a model with Transformers, and finds a way to page it that gives the model's own logits."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers

from gpu_workers.backends.fallback.executors import BatchedExecutor, FallbackExecutor, SerialExecutor
from gpu_workers.backends.interface import BatchLimits, LoadedWeights, StepBudget
from gpu_workers.batch import Batch
from tokenline.errors import StartupError
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

_PROBE_BLOCKS = 2


def load_fallback(
    files: ModelFiles, settings: Settings, reason: str, check_fit: Callable[[int], None]
) -> LoadedWeights:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(settings.threads_per_rank)
    family = files.config.get("model_type")
    config = _load_config(files, settings)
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
        weight_bytes = parameters * torch.float32.itemsize
        check_fit(weight_bytes)
        # Downloads them, if need be.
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

    probe = _probe_executors(model, family)
    logger.warning(
        "%s It runs on Transformers' modules on the CPU. There requests still always end, but replies are "
        "not deterministic on this back end, and it is slow.",
        reason,
    )

    def make_executor(limits: BatchLimits) -> FallbackExecutor:
        executor = type(probe)(model, limits.num_blocks)
        executor.watch_modules()
        return executor

    text_config = config.get_text_config()
    return LoadedWeights(
        backend="transformers",
        deterministic=False,
        dtype=torch.float32,
        step_budget=StepBudget.for_cpu(settings.threads_per_rank),
        weight_bytes=weight_bytes,
        block_bytes=sum(cache.nbytes for cache in probe.kv_caches()) // _PROBE_BLOCKS,
        vocab_size=text_config.vocab_size,
        max_model_len=getattr(text_config, "max_position_embeddings", None)
        or getattr(text_config, "max_seq_len", 2048),
        multiply_adds_per_token=parameters,
        make_executor=make_executor,
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _load_config(files: ModelFiles, settings: Settings) -> Any:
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


def _probe_executors(model: Any, family: object) -> FallbackExecutor:
    """The first executor that gives the model's own logits, on two sequences over two steps."""
    first, second = [3, 9, 4, 7, 5, 8], [6, 5, 9, 3]
    model.set_attn_implementation("eager")
    with torch.no_grad():
        expected = torch.stack([model(torch.tensor([tokens])).logits[0, -1] for tokens in (first, second)])
    prefill, decode = Batch(), Batch()
    prefill.add_chunk(first[:4], first_position=0, block_table=[1], num_logits=0)
    prefill.add_chunk(second[:3], first_position=0, block_table=[0], num_logits=0)
    decode.add_chunk(first[4:], first_position=4, block_table=[1], num_logits=1)
    decode.add_chunk(second[3:], first_position=3, block_table=[0], num_logits=1)
    # A mask that reaches further than the probe would go unnoticed.
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    plain_masks = layer_types <= {"full_attention", "sliding_attention"}
    batched = [BatchedExecutor] if model.is_backend_compatible() and plain_masks else []
    for executor_type in [*batched, SerialExecutor]:
        executor = executor_type(model, _PROBE_BLOCKS)
        try:
            executor.forward(prefill)
            executor.forward(decode)
            if (executor.logits() - expected).abs().max() <= 1e-3 * expected.abs().max():
                return executor
        except Exception:
            logger.debug("%s does not fit this model", executor_type.__name__, exc_info=True)
    raise StartupError(
        f"The architecture {family} is not supported: its state is not just attention keys and values."
    )
