"""Lets `tokenline serve` start from a TGI command line and environment."""

import argparse
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from tokenline.errors import StartupError
from tokenline.runtime.settings import flag_for

# TGI's name, and the setting that it means.
_RENAMED = {
    "model_id": "model",
    "num_shard": "tensor_parallel",
    "hostname": "host",
    "cuda_memory_fraction": "gpu_memory_fraction",
    "max_input_length": "max_input_tokens",
    "max_concurrent_requests": "max_queue",
    "max_batch_prefill_tokens": "max_batch_tokens",
    "max_batch_total_tokens": "kv_cache_tokens",
    "validation_workers": "tokenizers",
    "lora_adapters": "lora_modules",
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
    "revision",
    "speculate",
    "trust_remote_code",
)
# Going on without one of these would change the results.
_REFUSED = [
    "kv_cache_dtype",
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


class _TgiValue(NamedTuple):
    # The flag or the variable that gave it.
    source: str
    text: str


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TGI's names")
    group.add_argument("-p", dest="port", help="the same as --port")
    for name, setting in _RENAMED.items():
        group.add_argument(flag_for(name), help=f"the same as {flag_for(setting)}")
    for name in [*_REFUSED, *_WITHOUT_EFFECT, "json_output"]:
        group.add_argument(flag_for(name), nargs="?", const="true", help=argparse.SUPPRESS)


def translate(flags: argparse.Namespace, environment: Mapping[str, str]) -> list[str]:
    """Fills in Tokenline's flags, and returns a notice for each TGI setting that has no effect."""
    given = _read_tgi_values(flags, environment)
    if refused := [given[name].source for name in _REFUSED if name in given]:
        raise StartupError(f"{refused[0]} is a TGI setting that Tokenline cannot honour. Remove it to go on.")
    if "json_output" in given and given["json_output"].text.lower() == "true":
        flags.log_format = flags.log_format or "json"
    if adapters := given.get("lora_adapters"):
        given["lora_adapters"] = adapters._replace(text=_as_lora_modules(adapters))
    for name, setting in (_RENAMED | {name: name for name in _SAME_NAME}).items():
        if name in given:
            _apply(given[name], setting, flags, environment)
    return [
        f"{given[name].source} is a TGI setting that has no effect here."
        for name in _WITHOUT_EFFECT
        if name in given
    ]


def _read_tgi_values(flags: argparse.Namespace, environment: Mapping[str, str]) -> dict[str, _TgiValue]:
    # Variables as plain as PORT are TGI's only where something else says that this was TGI.
    is_tgi = flags.model_id or environment.get("MODEL_ID")
    given = {}
    for name in [*_RENAMED, *_SAME_NAME, *_REFUSED, *_WITHOUT_EFFECT, "json_output"]:
        variable = name.upper()
        # Docker sets HOSTNAME to the container's name.
        variable_counts = name == "num_shard" or (is_tgi and name != "hostname")
        if getattr(flags, name) is not None:
            given[name] = _TgiValue(flag_for(name), getattr(flags, name))
        elif variable_counts and environment.get(variable):
            given[name] = _TgiValue(variable, environment[variable])
    return given


def _as_lora_modules(adapters: _TgiValue) -> str:
    modules = []
    for item in filter(None, map(str.strip, adapters.text.split(","))):
        match = re.fullmatch(r"([^=@]+)(?:=([^=@]+))?(?:@([^=@]+))?", item)
        if not match:
            raise StartupError(f"{adapters.source} takes ID, ID=PATH or ID@REVISION, not {item!r}.")
        name, path, revision = match.groups()
        modules.append(json.dumps({"name": name, "path": path or name, "revision": revision}))
    return ",".join(modules)


def _apply(value: _TgiValue, setting: str, flags: argparse.Namespace, environment: Mapping[str, str]) -> None:
    """A flag wins over a variable, and Tokenline's variable wins over TGI's."""
    current = getattr(flags, setting)
    from_flag = value.source.startswith("--")
    if from_flag and current not in (None, value.text):
        raise StartupError(f"{value.source} and {flag_for(setting)} are the same setting, and disagree.")
    if current is None and (from_flag or not environment.get(f"TOKENLINE_{setting.upper()}")):
        setattr(flags, setting, value.text)
