"""Looks at a source, on this host or on the hub. All of it blocks, and so runs off the loop."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from tokenline.errors import ModelLoadFailed

logger = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
_MAX_CONFIG_BYTES = 1 << 20


def absolute_if_local(source: str) -> str:
    """Other stages have other working directories. A GGUF source may end in `:QUANTIZATION`."""
    folder, colon, choice = source.partition(":")
    for place, suffix in [(source, ""), (folder, colon + choice)]:
        if place and os.path.exists(os.path.expanduser(place)):
            return os.path.abspath(os.path.expanduser(place)) + suffix
    return source


def adapter_config(source: str, revision: str | None) -> dict[str, Any] | None:
    """None unless the source can be seen from here to be an adapter."""
    is_local = source.startswith(("/", ".", "~"))
    path = os.path.join(source, _ADAPTER_CONFIG) if is_local else _from_hub(source, revision)
    if path is None or not os.path.isfile(path):
        return None
    try:
        with Path(path).open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise ModelLoadFailed(f"Cannot read the {_ADAPTER_CONFIG} of {source}: {error}", "source") from None
    if not isinstance(config, dict):
        raise ModelLoadFailed(f"The {_ADAPTER_CONFIG} of {source} is not a JSON object.", "source")
    return config


def _from_hub(repository: str, revision: str | None) -> str | None:
    # Most gateways never get here, and the hub's client is slow to import.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, _ADAPTER_CONFIG, revision=revision)
        if isinstance(cached, str):
            return cached
        is_known_absent = cached is not None
        model_config = try_to_load_from_cache(repository, "config.json", revision=revision)
        if is_known_absent or isinstance(model_config, str):
            return None
        return str(hf_hub_download(repository, _ADAPTER_CONFIG, revision=revision))
    except Exception as error:
        # The hub's errors have no common base. Whatever is wrong with the source, a worker will say it.
        logger.debug("%s gave no %s: %s", repository, _ADAPTER_CONFIG, error)
        return None
