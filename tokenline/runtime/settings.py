"""Every setting, as a flag and as a TOKENLINE_* variable. All processes read the same ones."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import date
from pathlib import Path
from typing import Any

from tokenline.errors import StartupError
from tokenline.protocol.reply_formats import REASONING_FORMATS, TOOL_FORMATS
from tokenline.runtime import setting_values as values
from tokenline.runtime.cores import usable_cores

_PREFIX = "TOKENLINE_"
# Read by the client commands, and so likely to be set in a shell that also starts a server.
URL_VARIABLE = "TOKENLINE_URL"
# Their flags take values separated by spaces too, as vLLM's do.
_LISTS = ("served_model_name", "api_key", "lora_modules")

ROUNDED_AT_LOAD = ("int8", "int4")
# The rest are formats of files, each with vLLM's and TGI's other names for it.
_QUANTIZE_ALIASES: dict[str, tuple[str, ...]] = dict.fromkeys(ROUNDED_AT_LOAD, ()) | {
    "gguf": (),
    "awq": ("awq_marlin",),
    "gptq": ("gptq_marlin", "marlin"),
    "auto-round": (),
    "compressed-tensors": (),
    "fp8": (),
    "fbgemm_fp8": (),
    "mxfp8": (),
    "mxfp4": (),
    "modelopt": ("modelopt_fp4",),
}


def _setting(default: Any, parse: Callable[[str], Any], description: str, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"parse": parse, "help": description})


@dataclass(frozen=True)
class Settings:
    model: str = _setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct", str, "hub name, folder, FILE.gguf or REPO:Q4_K_M"
    )
    served_model_name: str | None = _setting(
        None, values.names, "names that requests may use; replies have the first (default: --model)"
    )
    revision: str | None = _setting(None, str, "the model's branch, tag or commit on the hub")
    tokenizer: str | None = _setting(None, str, "hub name or folder of the tokenizer (default: the model's)")
    lora_modules: str | None = _setting(
        None, values.lora_modules, "LoRA adapters to serve, each as NAME=PATH"
    )
    max_loras: int = _setting(32, values.integer(1, 4096), "adapters that a worker holds in memory at once")
    max_lora_rank: int = _setting(256, values.integer(1, 4096), "highest rank that an adapter may have")
    trust_remote_code: bool = _setting(False, values.boolean, "run Python code that comes with the model")
    chat_template: Path | None = _setting(
        None, values.path, "a Jinja file to use in place of the model's template"
    )
    default_chat_template_kwargs: str | None = _setting(
        None, values.json_object, "a JSON object of template variables; a request's own win"
    )
    template_date: date | None = _setting(
        None, values.day, "the date that templates see, as 2025-01-31 (default: today)"
    )
    tool_call_parser: str | None = _setting(
        None,
        values.name_or_alias(TOOL_FORMATS),
        "the form of the model's tool calls (default: by its template)",
    )
    reasoning_parser: str | None = _setting(
        None, values.name_or_alias(REASONING_FORMATS), "the form of its reasoning (default: by its template)"
    )
    strict_fields: bool = _setting(False, values.boolean, "refuse unknown request fields on every route")
    host: str = _setting("127.0.0.1", str, "address to listen on")
    port: int = _setting(8000, values.integer(0, 65535), "HTTP port; 0 takes any free one")
    grpc_port: int | None = _setting(
        None, values.integer(0, 65535), "gRPC port; 0 is off (default: the next after --port)"
    )
    data_dir: Path | None = _setting(
        None, values.path, "folder of the private Redis (default: ~/.local/share/tokenline/PORT)"
    )
    redis_url: str | None = _setting(
        None,
        values.starting_with("redis://", "rediss://", "unix://", "redis+sentinel://", "rediss+sentinel://"),
        "use this Redis, not a private one",
        secret=True,
    )
    redis_port: int | None = _setting(
        None, values.integer(1, 65535), "also open the private Redis on this loopback port"
    )
    redis_memory: int | None = _setting(
        None,
        values.byte_size,
        "most that requests may take in Redis, such as 2GiB (default: from its memory)",
    )
    evict_finished: bool = _setting(
        False, values.boolean, "forget the oldest results before --retention when --redis-memory runs short"
    )
    broker_address: str | None = _setting(
        None,
        values.starting_with("ipc://", "tcp://"),
        "the broker's ZeroMQ address (default: a private socket)",
    )
    cluster_secret: str | None = _setting(
        None,
        values.long_secret,
        "lets stages join over TCP, encrypted; every stage needs the same",
        secret=True,
    )
    api_key: str | None = _setting(
        None, values.api_keys, "keys that clients must send, separated by commas", secret=True
    )
    admin_key: str | None = _setting(
        None,
        values.api_keys,
        "turns on the routes that load and remove models, which take only this",
        secret=True,
    )
    cors_allow_origin: str | None = _setting(
        None, values.origins, "web origins that may call, separated by commas"
    )
    workers: int = _setting(1, values.integer(1), "workers, each with its own KV cache")
    tensor_parallel: int = _setting(
        1, values.integer(1, 64), "processes that each worker's model is split among"
    )
    tokenizers: int = _setting(1, values.integer(1), "tokenizer processes")
    detokenizers: int = _setting(1, values.integer(1), "detokenizer processes")
    gateways: int = _setting(1, values.integer(1), "gateway processes, sharing the port")
    threads: int | None = _setting(
        None, values.integer(1, 1024), "threads of each rank (default: its share of cores)"
    )
    device: str = _setting(
        "auto", values.one_of("auto", "cpu", "cuda"), "auto takes CUDA when there is a GPU"
    )
    dtype: str = _setting(
        "bfloat16", values.one_of("bfloat16", "float16"), "of weights and cache; float16 needs CUDA"
    )
    gpu_memory_fraction: float = _setting(
        0.9, values.fraction, "how full the cache may make the GPU's memory"
    )
    backend: str = _setting(
        "auto",
        str,
        "auto, reference, cpu, or cpu- and one of avx512, avx512vnni, avx512f, avxvnni, avx2, neon, portable",
    )
    quantize: str | None = _setting(
        None,
        values.name_or_alias(_QUANTIZE_ALIASES),
        "int8 or int4 rounds the weights as they load; a format, such as awq, must be that of the files",
    )
    speculate: int = _setting(
        16, values.integer(0, 64), "most draft tokens for a sequence, by n-gram lookup; 0 is off"
    )
    kv_cache_tokens: int | None = _setting(
        None, values.integer(16), "cache size of each worker (default: from available memory)"
    )
    keep_kv_cache: bool = _setting(
        True, values.boolean, "keep the cache in files, for a worker's successor to adopt"
    )
    kv_cache_dir: Path = _setting(Path("/dev/shm"), values.path, "the memory-backed folder of those files")
    weight_store: bool = _setting(
        True, values.boolean, "keep packed weights on disk, for quick starts and for workers to share"
    )
    weight_store_dir: Path | None = _setting(
        None, values.path, "their folder (default: ~/.cache/tokenline/weights)"
    )
    weight_store_size: int | None = _setting(
        None, values.byte_size, "most that they may take, such as 50GB (default: a quarter of the free disk)"
    )
    spare_worker: bool = _setting(
        True, values.boolean, "`tokenline serve` keeps a process waiting to replace a dead worker"
    )
    max_batch_size: int = _setting(256, values.integer(1), "sequences that a worker runs at once")
    max_batch_tokens: int | None = _setting(
        None, values.integer(1), "tokens in one step (default: by model size and hardware)"
    )
    max_prefill_tokens: int | None = _setting(
        None, values.integer(1), "prompt tokens in a step that also decodes (default: by hardware)"
    )
    max_input_tokens: int | None = _setting(
        None, values.integer(1), "longest prompt (default: the model's context)"
    )
    max_total_tokens: int | None = _setting(
        None, values.integer(2), "longest prompt and reply (default: the model's context)"
    )
    max_queue: int = _setting(4096, values.integer(1), "unfinished requests before new ones get 429")
    max_key_requests: int = _setting(1024, values.integer(1), "the same, for each API key")
    keep_alive: float = _setting(4.0, values.seconds, "seconds between comment lines on a quiet stream")
    pause_after: float = _setting(10.0, values.seconds, "seconds with no reader before a request pauses")
    retention: float = _setting(3600.0, values.seconds, "seconds that a paused or ended request is kept")
    stall_timeout: float = _setting(20.0, values.seconds, "seconds before a stuck process is replaced")
    unavailable_timeout: float = _setting(
        300.0, values.seconds, "seconds that a request waits for Redis or a missing stage"
    )
    drain_timeout: float = _setting(
        25.0, values.seconds_or_zero, "seconds that a stopping gateway lets open requests finish"
    )
    log_level: str = _setting(
        "info", values.one_of("debug", "info", "warning", "error"), "least level logged"
    )
    log_format: str = _setting("text", values.one_of("text", "json"), "text or json")
    otlp_endpoint: str | None = _setting(
        None,
        values.starting_with("http://", "https://"),
        "send OpenTelemetry spans to this OTLP/HTTP collector",
    )

    @property
    def model_source(self) -> str:
        """All that says which files the model is. Stages that agree on it need not compare their files."""
        revision = f"@{self.revision}" if self.revision else ""
        has_other_tokenizer = self.tokenizer not in (None, self.model)
        return (
            self.model + revision + (f" with the tokenizer {self.tokenizer}" if has_other_tokenizer else "")
        )

    @property
    def model_names(self) -> tuple[str, ...]:
        """Those that a request may use."""
        return tuple(values.split_list(self.served_model_name)) or (self.model,)

    @property
    def model_name(self) -> str:
        """The one in replies."""
        return self.model_names[0]

    @property
    def threads_per_rank(self) -> int:
        return self.threads or max(1, usable_cores() // (self.workers * self.tensor_parallel))

    def required(self, name: str) -> str:
        """For what `tokenline serve` fills in, and a stage started by hand must be told."""
        if (value := getattr(self, name)) is None:
            raise StartupError(f"A stage started on its own needs {flag_for(name)} or {_variable(name)}.")
        return str(value)

    def to_environment(self) -> dict[str, str]:
        return {_variable(name): str(value) for name, value in vars(self).items() if value is not None}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for setting in fields(Settings):
        default = "" if setting.default is None else f" (default: {setting.default})"
        # A boolean flag needs no value.
        options: dict[str, Any] = {"nargs": "?", "const": "true"} if setting.type is bool else {}
        if setting.name in _LISTS:
            options = {"nargs": "+"}
        parser.add_argument(flag_for(setting.name), help=setting.metadata["help"] + default, **options)


def read_settings(flags: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> Settings:
    """A flag wins over its variable. An empty variable is unset."""
    known = {_variable(setting.name) for setting in fields(Settings)} | {URL_VARIABLE}
    for name, text in environment.items():
        if name.startswith(_PREFIX) and text and name not in known:
            raise StartupError(f"{name} is not a setting. `tokenline serve --help` lists them.")
    parsed = {}
    for setting in fields(Settings):
        # A flag may have been typed under another server's name for it.
        source = getattr(flags, "sources", {}).get(setting.name) or flag_for(setting.name)
        given = getattr(flags, setting.name)
        if isinstance(given, list):
            given = ",".join(given)
        if given is None:
            source = _variable(setting.name)
            given = environment.get(source) or None
        if given is None:
            continue
        try:
            parsed[setting.name] = setting.metadata["parse"](given)
        except ValueError as error:
            is_secret = not setting.repr
            quoted = "" if is_secret else f", not {given!r}"
            raise StartupError(f"{source} must be {error}{quoted}.") from None
    return Settings(**parsed)


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return _PREFIX + name.upper()
