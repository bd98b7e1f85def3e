"""Lets `tokenline serve` start from a TGI command line and environment."""

import argparse
from collections.abc import Mapping

from tokenline.errors import StartupError
from tokenline.runtime.settings import flag_for

# TGI's name, and the setting that it means.
_HONOURED = {
    "model_id": "model",
    "num_shard": "tensor_parallel",
    "hostname": "host",
    "cuda_memory_fraction": "gpu_memory_fraction",
    "max_input_length": "max_input_tokens",
    "max_concurrent_requests": "max_queue",
    "max_batch_prefill_tokens": "max_batch_tokens",
    "max_batch_total_tokens": "kv_cache_tokens",
    "validation_workers": "tokenizers",
}
_SAME_NAME = (
    "api_key",
    "cors_allow_origin",
    "dtype",
    "max_batch_size",
    "max_input_tokens",
    "max_total_tokens",
    "otlp_endpoint",
    "port",
    "quantize",
    "speculate",
    "trust_remote_code",
)
# Going on without one of these would change the results.
_REFUSED = [
    "kv_cache_dtype",
    "lora_adapters",
    "revision",
    "rope_factor",
    "rope_scaling",
    "tokenizer_config_path",
    "watermark_delta",
    "watermark_gamma",
]
_WITHOUT_EFFECT = [
    "cuda_graphs",
    "disable_custom_kernels",
    "disable_grammar_support",
    "enable_prefill_logprobs",
    "graceful_termination_timeout",
    "huggingface_hub_cache",
    "master_addr",
    "master_port",
    "max_best_of",
    "max_client_batch_size",
    "max_stop_sequences",
    "max_top_n_tokens",
    "max_waiting_tokens",
    "ngrok",
    "otlp_service_name",
    "payload_limit",
    "prometheus_port",
    "shard_uds_path",
    "sharded",
    "usage_stats",
    "waiting_served_ratio",
    "weights_cache_override",
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TGI's names")
    group.add_argument("-p", dest="port", help="the same as --port")
    for name, setting in _HONOURED.items():
        group.add_argument(flag_for(name), help=f"the same as {flag_for(setting)}")
    for name in [*_REFUSED, *_WITHOUT_EFFECT, "json_output"]:
        group.add_argument(flag_for(name), nargs="?", const="true", help=argparse.SUPPRESS)


def translate(flags: argparse.Namespace, environment: Mapping[str, str]) -> list[str]:
    """Fills in our own flags, and returns a notice for each setting that has no effect."""
    # Names as plain as PORT are TGI's only where something else says that this was TGI.
    is_tgi = flags.model_id or environment.get("MODEL_ID")

    def given(name: str) -> tuple[str, str] | None:
        if (value := getattr(flags, name)) is not None:
            return flag_for(name), value
        # Docker sets HOSTNAME to the container's name.
        readable = name == "num_shard" or (is_tgi and name != "hostname")
        return (name.upper(), value) if readable and (value := environment.get(name.upper())) else None

    for name in _REFUSED:
        if found := given(name):
            raise StartupError(
                f"{found[0]} is a TGI setting that Tokenline cannot honour. Remove it to go on."
            )
    if (found := given("json_output")) and found[1].lower() == "true":
        flags.log_format = flags.log_format or "json"
    for name, setting in (_HONOURED | {name: name for name in _SAME_NAME}).items():
        if not (found := given(name)):
            continue
        ours, from_flag = getattr(flags, setting), found[0].startswith("--")
        if from_flag and ours not in (None, found[1]):
            raise StartupError(f"{found[0]} and {flag_for(setting)} are the same setting, and disagree.")
        if ours is None and (from_flag or not environment.get(f"TOKENLINE_{setting.upper()}")):
            setattr(flags, setting, found[1])
    return [
        f"{found[0]} is a TGI setting that has no effect here."
        for found in map(given, _WITHOUT_EFFECT)
        if found
    ]
