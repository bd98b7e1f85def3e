"""Lets `tokenline serve` start from a vLLM command line."""

import argparse
import json
import re
from collections.abc import MutableMapping
from contextlib import suppress

from tokenline.errors import StartupError
from tokenline.runtime.settings import flag_for

# vLLM's name, and the setting that it means.
_RENAMED = {
    "max_model_len": "max_total_tokens",
    "tensor_parallel_size": "tensor_parallel",
    "data_parallel_size": "workers",
    "api_server_count": "gateways",
    "gpu_memory_utilization": "gpu_memory_fraction",
    "device_memory_utilization": "gpu_memory_fraction",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_batch_tokens",
    "quantization": "quantize",
    "allowed_origins": "cors_allow_origin",
    "shutdown_timeout": "drain_timeout",
}
_SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "pipeline_parallel_size": "-pp",
    "quantization": "-q",
    "compilation_config": "-cc",
    "optimization_level": "-O",
}
# The hub's client reads these variables.
_HUB_VARIABLES = {"hf_token": "HF_TOKEN", "download_dir": "HF_HUB_CACHE"}
_DTYPES = {"auto": None, "half": "float16"}
# A flag whose name begins so takes no value.
_SWITCH_PREFIXES = ("async_", "disable_", "enable_", "enforce_", "no_", "return_", "skip_", "use_")
_OTHER_SWITCHES = ("fully_sharded_loras", "specialize_active_lora")
# What Tokenline does anyway.
_ALWAYS_ON = [
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_lora",
    "enable_prefix_caching",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "exclude_tools_when_tool_choice_none",
    "language_model_only",
]
# Going on without one of these would change the results, or who can connect. Each has its harmless values.
_REFUSED = {
    "code_revision": (),
    "config_format": ("auto", "hf"),
    "default_mm_loras": (),
    "enable_force_include_usage": (),
    "enable_lora_bias": (),
    "generation_config": ("auto",),
    "hf_overrides": (),
    "load_format": ("auto", "safetensors", "pt", "gguf"),
    "logits_processors": (),
    "logprobs_mode": ("raw_logprobs",),
    "long_lora_scaling_factors": (),
    "lora_dtype": ("auto", "bfloat16"),
    "lora_target_modules": (),
    "middleware": (),
    "override_generation_config": (),
    "pipeline_parallel_size": ("1",),
    "reasoning_parser_plugin": (),
    "response_role": ("assistant",),
    "return_tokens_as_token_ids": (),
    "root_path": (),
    "runner": ("auto", "generate"),
    "ssl_certfile": (),
    "ssl_keyfile": (),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    "tokenizer_revision": (),
    "tool_parser_plugin": (),
    "uds": (),
}
# TGI has these too, and declares them.
_REFUSED_WITH_TGI = {"kv_cache_dtype": ("auto",), "rope_scaling": ()}
_WITHOUT_EFFECT = [
    "all2all_backend",
    "allowed_local_media_path",
    "async_scheduling",
    "attention_backend",
    "attention_config",
    "block_size",
    "chat_template_content_format",
    "compilation_config",
    "cpu_offload_gb",
    "cuda_graph_sizes",
    "cudagraph_capture_sizes",
    "disable_access_log_for_endpoints",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_fastapi_docs",
    "disable_frontend_multiprocessing",
    "disable_hybrid_kv_cache_manager",
    "disable_log_requests",
    "disable_log_stats",
    "disable_uvicorn_access_log",
    "distributed_executor_backend",
    "enable_eplb",
    "enable_expert_parallel",
    "enable_flashinfer_autotune",
    "enable_log_outputs",
    "enable_log_requests",
    "enable_tower_connector_lora",
    "enforce_eager",
    "fully_sharded_loras",
    "guided_decoding_backend",
    "kv_cache_memory_bytes",
    "limit_mm_per_prompt",
    "long_prefill_token_threshold",
    "lora_extra_vocab_size",
    "max_cudagraph_capture_size",
    "max_log_len",
    "max_logprobs",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "media_io_kwargs",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "mm_processor_kwargs",
    "model_impl",
    "moe_backend",
    "no_async_scheduling",
    "no_enable_chunked_prefill",
    "no_enable_flashinfer_autotune",
    "no_enable_log_requests",
    "no_enable_prefix_caching",
    "no_enforce_eager",
    "num_gpu_blocks_override",
    "num_scheduler_steps",
    "optimization_level",
    "otlp_traces_endpoint",
    "performance_mode",
    "safetensors_load_strategy",
    "scheduling_policy",
    "seed",
    "skip_mm_profiling",
    "specialize_active_lora",
    "speculative_config",
    "stream_interval",
    "structured_outputs_config",
    "swap_space",
    "use_v2_block_manager",
    "uvicorn_log_level",
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("vLLM's names")
    group.add_argument("model_tag", nargs="?", metavar="MODEL", help="the same as --model")
    group.add_argument("--config", help="a YAML file of flags; those on the command line win")
    for name, setting in _RENAMED.items():
        group.add_argument(*_spellings(name), help=f"the same as {flag_for(setting)}")
    group.add_argument("--max-cpu-loras", help="the same as --max-loras; the larger counts")
    for name in _ALWAYS_ON:
        group.add_argument(flag_for(name), action="store_true", help=argparse.SUPPRESS)
    group.add_argument(
        "--no-trust-remote-code",
        dest="trust_remote_code",
        action="store_const",
        const="false",
        help=argparse.SUPPRESS,
    )
    for name in [*_HUB_VARIABLES, *_REFUSED, *_WITHOUT_EFFECT]:
        if name.startswith(_SWITCH_PREFIXES) or name in _OTHER_SWITCHES:
            group.add_argument(flag_for(name), action="store_const", const="true", help=argparse.SUPPRESS)
        elif name == "hf_token":
            # With no value it asks for the saved token, which the hub's client uses anyway.
            group.add_argument(flag_for(name), nargs="?", help=argparse.SUPPRESS)
        elif name in ("logits_processors", "lora_target_modules"):
            group.add_argument(flag_for(name), nargs="+", help=argparse.SUPPRESS)
        else:
            group.add_argument(*_spellings(name), help=argparse.SUPPRESS)


def _spellings(name: str) -> list[str]:
    return [flag_for(name), _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [flag_for(name)]


def translate(flags: argparse.Namespace, environment: MutableMapping[str, str]) -> list[str]:
    """Fills in Tokenline's flags, and returns a notice for each vLLM setting that has no effect."""
    _set(flags, "model", flags.model_tag, "MODEL")
    if flags.tokenizer_revision == flags.revision and flags.tokenizer in (None, flags.model):
        flags.tokenizer_revision = None
    # The same flag is TGI's, which has no value for "as the weights".
    if flags.kv_cache_dtype == "auto":
        flags.kv_cache_dtype = None
    for name, harmless in (_REFUSED | (_REFUSED_WITH_TGI if flags.model_tag else {})).items():
        if getattr(flags, name) not in (None, *harmless):
            remedy = f"Remove it, or make it {harmless[0]}." if harmless else "Remove it to go on."
            raise StartupError(f"{flag_for(name)} is a vLLM setting that Tokenline cannot honour. {remedy}")
    for name, setting in _RENAMED.items():
        _set(flags, setting, _converted(name, getattr(flags, name)), flag_for(name))
    # All adapters in memory can share a batch here, so vLLM's two limits are one.
    with suppress(TypeError, ValueError):
        if int(flags.max_loras) > 0:
            flags.max_loras = flags.max_cpu_loras = max(flags.max_loras, flags.max_cpu_loras, key=int)
    _set(flags, "max_loras", flags.max_cpu_loras, "--max-cpu-loras")
    _check_model_was_not_swallowed(flags, environment)
    flags.dtype = _DTYPES.get(flags.dtype, flags.dtype)
    # Passing over this one would leave the server open.
    if flags.api_key is None and not environment.get("TOKENLINE_API_KEY"):
        flags.api_key = environment.get("VLLM_API_KEY") or None
    for name, variable in _HUB_VARIABLES.items():
        if value := getattr(flags, name):
            environment[variable] = value
    notices = [
        f"{flag_for(name)} is a vLLM setting that has no effect here."
        for name in _WITHOUT_EFFECT
        if getattr(flags, name) is not None
    ]
    has_admin_key = flags.admin_key or environment.get("TOKENLINE_ADMIN_KEY")
    if environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true") and not has_admin_key:
        notices.append(
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING has no effect here. --admin-key turns those routes on."
        )
    return notices


def _set(flags: argparse.Namespace, setting: str, text: str | None, source: str) -> None:
    if text is None:
        return
    if getattr(flags, setting) not in (None, text):
        raise StartupError(f"{source} and {flag_for(setting)} are the same setting, and disagree.")
    setattr(flags, setting, text)
    flags.sources = getattr(flags, "sources", {}) | {setting: source}


def _converted(name: str, text: str | None) -> str | None:
    if text is None or (name == "max_model_len" and text in ("-1", "auto")):
        return None
    if name in ("max_model_len", "max_num_batched_tokens") and re.fullmatch(r"\d{1,9}(\.\d+)?[kKmM]", text):
        unit = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[text[-1]]
        return str(round(float(text[:-1]) * unit))
    if name == "allowed_origins":
        with suppress(ValueError, TypeError):
            return ",".join(json.loads(text)) or None
    return text


def _check_model_was_not_swallowed(flags: argparse.Namespace, environment: MutableMapping[str, str]) -> None:
    """In `--api-key KEY MODEL`, the model's name would become a second key."""
    if flags.model or flags.model_id or environment.get("TOKENLINE_MODEL") or environment.get("MODEL_ID"):
        return
    for name in ("api_key", "served_model_name"):
        if len(getattr(flags, name) or ()) > 1:
            raise StartupError(
                f"{flag_for(name)} has several values, and no model is named. Put the model first, or "
                "separate the values with commas."
            )
