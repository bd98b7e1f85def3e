"""What each name stands for, as the catalog has it at one moment."""

from functools import lru_cache
from typing import NamedTuple

from broker.models.catalog import Catalog
from tokenline.errors import ModelNotFound
from tokenline.protocol.models import DEFAULT_MODEL, MAX_NAMES, Adapter, ModelSource, fingerprint_in
from tokenline.runtime.fingerprints import fingerprint_of
from tokenline.runtime.settings import Settings

_MAX_NAMES_IN_ERROR = 20


class Target(NamedTuple):
    """A model, or an adapter with all that it takes from its base."""

    key: str
    names: tuple[str, ...]
    # The key of the model, or of the adapter's base.
    queue: str
    model: ModelSource
    # Empty until a worker has reported it.
    version: str
    adapter: Adapter | None = None
    # Whether the model is from a change, and not from workers' flags.
    is_put: bool = False

    @property
    def public_version(self) -> str:
        return self.version and public_version(self.version, self.adapter.id if self.adapter else "")


@lru_cache(4 * MAX_NAMES)
def public_version(version: str, adapter_id: str) -> str:
    return fingerprint_of([fingerprint_in(version), adapter_id])


class ModelTable:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        own = Target(
            DEFAULT_MODEL, settings.model_names, DEFAULT_MODEL, ModelSource(settings.model, {}, True), ""
        )
        # Models first, and the default one first of them.
        self.targets = {DEFAULT_MODEL: own}
        for key, static in catalog.static.items():
            self.targets[key] = Target(key, static.names, key, static.model, static.version)
        for key, entry in catalog.entries.items():
            hidden = self.targets.get(key)
            if entry.model:
                names = hidden.names if hidden else (key,)
                self.targets[key] = Target(key, names, key, entry.model, entry.version, is_put=True)
            elif hidden:
                del self.targets[key]
        self.models = dict(self.targets)
        self.keys_by_name = {
            name: key for key, model in reversed(self.models.items()) for name in model.names
        }
        if DEFAULT_MODEL in self.models:
            self.keys_by_name = dict.fromkeys(settings.model_names, DEFAULT_MODEL) | self.keys_by_name
        for key, entry in catalog.entries.items():
            if entry.adapter:
                self._add_adapter(key, entry.adapter, entry.base)
        for base, static in catalog.static.items():
            for key, adapter in static.adapters.items():
                if key not in catalog.entries:
                    self._add_adapter(key, adapter, base)

    def adapters_of(self, base: str) -> list[Target]:
        return [target for target in self.targets.values() if target.adapter and target.queue == base]

    def not_found(self, name: str) -> ModelNotFound:
        names = [name for target in self.targets.values() for name in target.names]
        listed = " or ".join(names[:_MAX_NAMES_IN_ERROR]) or "no model"
        more = f" or {len(names) - _MAX_NAMES_IN_ERROR} more" if len(names) > _MAX_NAMES_IN_ERROR else ""
        return ModelNotFound(
            f"This server runs {listed}{more}, not {name[:200] or 'a default model'}.", "model"
        )

    def _add_adapter(self, key: str, adapter: Adapter, base: str) -> None:
        if base in self.models and key not in self.keys_by_name:
            self.targets[key] = self.models[base]._replace(key=key, names=(key,), adapter=adapter)
            self.keys_by_name[key] = key
