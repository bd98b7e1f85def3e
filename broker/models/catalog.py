"""What Redis keeps of the models. It is stored as JSON, so its fields are never renamed."""

from dataclasses import dataclass, field

from tokenline.protocol.models import DEFAULT_MODEL, Adapter, ModelSource


@dataclass(frozen=True)
class StaticModel:
    """As its workers' flags describe it. It is remembered, so that it is known while they restart."""

    names: tuple[str, ...]
    model: ModelSource
    version: str
    adapters: dict[str, Adapter] = field(default_factory=dict)
    format_1_fingerprint: str = ""
    is_stored: bool = False


@dataclass(frozen=True)
class Entry:
    """What a change has made of a key: a model with its version, an adapter with its base, or nothing."""

    model: ModelSource | None = None
    version: str = ""
    adapter: Adapter | None = None
    base: str = DEFAULT_MODEL

    @property
    def is_deletion(self) -> bool:
        return self.model is None and self.adapter is None


@dataclass(frozen=True)
class Version:
    """One that launchers can start. It is *retired* once no key has it, and forgotten with its requests."""

    launch_id: str
    model: ModelSource
    # Of the model that it was loaded for.
    key: str
    # Whether it can be started again without its files.
    is_stored: bool
    # It was a static model's, whose workers may still run it.
    was_static: bool = False
    format_1_fingerprint: str = ""


@dataclass
class Catalog:
    # Both by key. An entry hides the static model or adapter with its key.
    static: dict[str, StaticModel] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    versions: dict[str, Version] = field(default_factory=dict)
    # The `--model` that the default model's entry was made under. A restart with another drops the entry.
    default_source: str = ""

    def is_worth_storing(self) -> bool:
        """A lone default model says all that there is to say when its workers join."""
        has_static_extras = any(key != DEFAULT_MODEL or each.adapters for key, each in self.static.items())
        return bool(self.entries or self.versions or has_static_extras)
