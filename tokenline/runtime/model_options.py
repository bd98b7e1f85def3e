"""The settings that each model has of its own."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.protocol.models import ModelSource
from tokenline.runtime.settings import Settings

# They say which files are meant, so new weights never inherit them.
SOURCE_OPTIONS = ("revision", "tokenizer")
TEXT_OPTIONS = (
    "chat_template",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "reasoning_parser",
    "max_input_tokens",
    "max_total_tokens",
)
# A server's flags set these only for its default model.
_UNSHARED_OPTIONS = (*TEXT_OPTIONS, "quantize")
_SHARED_OPTIONS = (
    "dtype",
    "gpu_memory_fraction",
    "kv_cache_tokens",
    "max_batch_size",
    "max_queue",
    "speculate",
    "tensor_parallel",
    "threads",
    "workers",
)
MODEL_OPTIONS = (*SOURCE_OPTIONS, *_UNSHARED_OPTIONS, *_SHARED_OPTIONS)

_FIELDS = {setting.name: setting for setting in fields(Settings)}


def parse_options(options: Mapping[str, str]) -> dict[str, Any]:
    parsed = {}
    for name, text in options.items():
        if name not in MODEL_OPTIONS:
            known = ", ".join(sorted(MODEL_OPTIONS))
            raise UnsupportedParameter(
                f"`{name[:64]}` is not a model's setting. Those are {known}.", name[:64]
            )
        try:
            parsed[name] = _FIELDS[name].metadata["parse"](text) if text else _FIELDS[name].default
        except ValueError as error:
            raise InvalidRequest(f"`{name}` must be {error}.", name) from None
    return parsed


def settings_for(model: ModelSource, own: Settings) -> Settings:
    """A stage's settings for a model other than the one that it was started with. It runs no remote code."""
    reset = [*SOURCE_OPTIONS, "served_model_name", "lora_modules", "trust_remote_code"]
    if not model.is_default:
        reset += _UNSHARED_OPTIONS
    defaults: dict[str, Any] = {name: _FIELDS[name].default for name in reset}
    return replace(own, model=model.source, **defaults | parse_options(model.options))


def options_of(settings: Settings) -> dict[str, str]:
    """Those that are not at their defaults."""
    values = {name: getattr(settings, name) for name in MODEL_OPTIONS}
    return {name: str(value) for name, value in values.items() if value != _FIELDS[name].default}
