"""The settings that each model has of its own."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.protocol.models import ModelSource
from tokenline.runtime.settings import Settings

# They say which files are meant, so new weights never inherit them.
SOURCE_OPTIONS = ("revision", "tokenizer")
# Beside `chat_template`: what that file held when the model was given it.
TEMPLATE_TEXT = "chat_template_text"
_TEXT_SETTINGS = (
    "chat_template",
    "default_chat_template_kwargs",
    "tool_call_parser",
    "reasoning_parser",
    "max_input_tokens",
    "max_total_tokens",
)
TEXT_OPTIONS = (*_TEXT_SETTINGS, TEMPLATE_TEXT)
# A server's flags set these only for its default model.
_UNSHARED_OPTIONS = (*_TEXT_SETTINGS, "quantize")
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

_MAX_TEMPLATE_BYTES = 256 << 10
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


def with_template_text(options: dict[str, str]) -> dict[str, str]:
    """So that the model keeps its template, whatever becomes of the file."""
    if "chat_template" not in options:
        return options
    name, text = options["chat_template"], ""
    try:
        if name:
            path = parse_options({"chat_template": name})["chat_template"]
            if not path.is_file() or not 0 < path.stat().st_size <= _MAX_TEMPLATE_BYTES:
                raise ValueError(f"it is not a file of 1 to {_MAX_TEMPLATE_BYTES} bytes")
            text = path.read_bytes().decode()
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Cannot read the `chat_template` {name}: {error}.", "chat_template") from None
    return options | {TEMPLATE_TEXT: text}


def settings_for(model: ModelSource, own: Settings) -> Settings:
    """A stage's settings for a model other than the one that it was started with. It runs no remote code."""
    reset = [*SOURCE_OPTIONS, "served_model_name", "lora_modules", "trust_remote_code"]
    if not model.is_default:
        reset += _UNSHARED_OPTIONS
    defaults: dict[str, Any] = {name: _FIELDS[name].default for name in reset}
    options = {name: text for name, text in model.options.items() if name != TEMPLATE_TEXT}
    return replace(own, model=model.source, **defaults | parse_options(options))


def options_of(settings: Settings) -> dict[str, str]:
    """Those that are not at their defaults."""
    values = {name: getattr(settings, name) for name in MODEL_OPTIONS}
    options = {name: str(value) for name, value in values.items() if value != _FIELDS[name].default}
    # A worker of the default model need not have the file, and its tokenizers have their own flag.
    with suppress(InvalidRequest):
        return with_template_text(options)
    return options
