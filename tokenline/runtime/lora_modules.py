"""The text of --lora-modules: items separated by commas, each NAME=PATH or vLLM's JSON object."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenline.protocol.models import MAX_NAMES, Adapter

_FORM = 'a list of NAME=PATH, or of objects such as {"name": "sql", "path": "./sql"}'
_KEYS = ("name", "path", "revision", "base_model_name")


class NamedAdapter(NamedTuple):
    name: str
    adapter: Adapter
    base_model_name: str | None


def parse_lora_modules(text: str) -> list[NamedAdapter]:
    """A ValueError says what the text should have been."""
    modules = [_named_adapter(item) for item in _items(text.strip())]
    if len({module.name for module in modules}) < len(modules) or len(modules) >= MAX_NAMES:
        raise ValueError(f"fewer than {MAX_NAMES} adapters, each with a name of its own")
    return modules


def _items(text: str) -> Iterator[dict[str, Any]]:
    while text:
        if text.startswith("{"):
            try:
                item, end = json.JSONDecoder().raw_decode(text)
            except ValueError:
                raise ValueError(_FORM) from None
            between, _, text = text[end:].partition(",")
            if between.strip():
                raise ValueError(_FORM)
        else:
            pair, _, text = text.partition(",")
            name, _, path = pair.partition("=")
            item = {"name": name.strip(), "path": path.strip()}
        yield item
        text = text.strip()


def _named_adapter(item: dict[str, Any]) -> NamedAdapter:
    if unknown := item.keys() - set(_KEYS):
        raise ValueError(f"without `{min(unknown)}`: an adapter's keys are {', '.join(_KEYS)}")
    are_texts = all(isinstance(value, str | None) for value in item.values())
    if not (are_texts and item.get("name") and item.get("path")):
        raise ValueError(_FORM)
    adapter = Adapter(item["path"], revision=item.get("revision"))
    return NamedAdapter(item["name"], adapter, item.get("base_model_name"))
