"""Turns what an admin asks for into a change for the broker: whose key, and a model or an adapter."""

import asyncio
from pathlib import Path
from typing import Any, Literal

from gateway.api.admin.bodies import Wanted, check_new_name
from gateway.api.admin.sources import absolute_if_local, adapter_config
from gateway.model_directory import listed
from gateway.request_service import RequestService
from tokenline.errors import InvalidRequest, Unavailable, UnsupportedParameter
from tokenline.protocol.models import DEFAULT_MODEL, ModelChange
from tokenline.runtime.model_options import with_template_text

_PATH_OPTIONS = ("tokenizer", "chat_template")
_LOOK_SECONDS = 60


class ChangePlanner:
    def __init__(self, service: RequestService) -> None:
        self._service = service
        self._models = service.models

    async def put(
        self, change_id: str, name: str, wanted: Wanted, *, is_adapter: bool = False, param: str = "name"
    ) -> ModelChange:
        await self._require_cards()
        if self._key_of(name) is None:
            check_new_name(name, param)
        try:
            wanted, config = await asyncio.wait_for(asyncio.to_thread(_look_at, wanted), _LOOK_SECONDS)
        except TimeoutError:
            raise Unavailable(f"{wanted.source} did not answer in {_LOOK_SECONDS} s.") from None
        known_key = self._key_of(name)
        key = name if known_key is None else known_key
        old = self._models.by_key.get(key)
        old_base = old.card.base if old else None
        if not is_adapter and wanted.base is None and old_base is None and config is None:
            return ModelChange(
                change_id,
                key,
                "put_model",
                wanted.source,
                await asyncio.to_thread(with_template_text, wanted.options),
            )
        options = {option: text for option, text in wanted.options.items() if text}
        if others := options.keys() - {"revision"}:
            option = min(others)
            raise UnsupportedParameter(
                f"`{option}` is a setting of a model. An adapter takes only `revision` and `base`.", option
            )
        if wanted.base is not None:
            base = self._named_base(wanted.base)
        else:
            base = self._inferred_base(config or {}) if old_base is None else old_base
        return ModelChange(change_id, key, "put_adapter", wanted.source, options, base)

    async def delete(
        self, change_id: str, name: str, action: Literal["delete", "delete_adapter"], param: str = "name"
    ) -> ModelChange:
        await self._require_cards()
        key = self._key_of(name)
        if key is None or key not in self._models.by_key:
            # That cancels the load.
            if action == "delete" and any(
                each.name == name for each in self._service.broker.cluster_status.changes
            ):
                return ModelChange(change_id, name if key is None else key, action)
            raise self._models.unknown(name, param)
        return ModelChange(change_id, key, action)

    async def _require_cards(self) -> None:
        await self._models.wait_for_cards()
        if self._models.cards is None:
            raise self._models.unknown(None)

    def _key_of(self, name: str) -> str | None:
        """None for a new name. No placeholder stands for the default here, so none can replace it."""
        entry = self._models.by_name.get(name)
        if entry is None:
            # This brings back a default that was deleted.
            return DEFAULT_MODEL if name in self._service.settings.model_names else None
        # Then the default is not the model that this gateway has the name for.
        is_mismatch = entry.is_checked and self._service.broker.served_model.problem
        return None if is_mismatch and name not in entry.card.names else entry.card.key

    def _named_base(self, name: str) -> str:
        base = self._models.get(name)
        if base is None:
            raise self._models.unknown(name, "base")
        if base.card.base is not None:
            raise InvalidRequest(f"`base` must be a model, and {base.name} is an adapter.", "base")
        return base.card.key

    def _inferred_base(self, config: dict[str, Any]) -> str:
        models = [entry for entry in self._models.by_key.values() if entry.card.base is None]
        trained_on = str(config.get("base_model_name_or_path") or "").rstrip("/")
        by_name = [entry for entry in models if trained_on in (entry.name, *entry.card.names)]
        by_source = [entry for entry in models if trained_on == entry.card.source.rstrip("/")]
        candidates = by_name or by_source or models
        if not candidates:
            raise self._models.unknown(None, "base")
        if len(candidates) > 1:
            clue = f"It was trained on {trained_on[:200]}" if trained_on else "It names no base model"
            raise InvalidRequest(
                f"The adapter could be for {listed(entry.name for entry in candidates)}. {clue}. "
                "Say which with `base`, in PUT /v1/models/{name}.",
                "base",
            )
        return candidates[0].card.key


def _look_at(wanted: Wanted) -> tuple[Wanted, dict[str, Any] | None]:
    """Makes its paths absolute, and gives its adapter's config if that can be read and is needed."""
    options = wanted.options
    paths = {name: absolute_if_local(options[name]) for name in _PATH_OPTIONS if name in options}
    source = absolute_if_local(wanted.source)
    _refuse_common_slips(Path(source))
    config = adapter_config(source, options.get("revision") or None) if wanted.base is None else None
    return Wanted(source, wanted.base, options | paths), config


def _refuse_common_slips(source: Path) -> None:
    if source.name.startswith(("adapter_model.", "adapter_config.")):
        raise InvalidRequest(f"`source` must be the adapter's folder: {source.parent}.", "source")
    if source.is_absolute() and not any(source.glob("*config.json")):
        checkpoint = max(source.glob("checkpoint-*"), default=None)
        if checkpoint:
            raise InvalidRequest(f"{source} holds checkpoints. Name one, such as {checkpoint}.", "source")
