"""Models, their versions and their adapters, as stages describe them to each other and to Redis.

A model's *key* is its first name, or DEFAULT_MODEL. A request is bound to one *version* when it is accepted.
A static model's version is its workers' fingerprint. That of a model that was put also has the id of its
launch, since two launches of the same weights may have other limits.
"""

from dataclasses import dataclass, field
from typing import Literal

from tokenline.errors import ErrorRecord

# The key of the model that `--model` names, which answers the requests that name none.
DEFAULT_MODEL = ""
# The id of the launch that runs a launcher's own `--model`.
DEFAULT_LAUNCH = "default"
MAX_NAMES = 1024
MAX_PENDING_CHANGES = 64


def launched_version(fingerprint: str, launch_id: str) -> str:
    return f"{fingerprint}@{launch_id}"


def fingerprint_in(version: str) -> str:
    return version.partition("@")[0]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter as PEFT saves it."""

    # A folder or a hub name.
    source: str
    # Of its content. Empty until a worker has read it.
    id: str = ""
    revision: str | None = None


@dataclass(frozen=True)
class ModelSource:
    """Where a model is, and how it is to be run. `runtime/model_options.py` turns this into settings."""

    source: str
    # Settings by their field's name, as text. Empty text unsets one.
    options: dict[str, str] = field(default_factory=dict)
    # It takes the place of `--model`, and so has the stage's own template and limits as its defaults.
    is_default: bool = False


@dataclass(frozen=True)
class TextModel:
    """What a tokenizer or a detokenizer is to load, beside its own `--model`."""

    id: str
    model: ModelSource
    tokenizer_fingerprint: str


@dataclass(frozen=True)
class TextModelStatus:
    """Of one that has been loaded, or could not be."""

    # From a tokenizer.
    template_fingerprint: str = ""
    error: str = ""


@dataclass(frozen=True)
class Launch:
    """Workers that a launcher is to keep running. They report its `id`."""

    id: str
    # None for DEFAULT_LAUNCH.
    model: ModelSource | None = None
    # If set, a worker must load exactly this: from the store, or else from files that still have it.
    fingerprint: str = ""
    # For DEFAULT_LAUNCH: by name, the ids that `--lora-modules` had when they were first loaded.
    adapter_ids: dict[str, str] = field(default_factory=dict)
    # New weights, which serve nothing yet. Each worker tries a step first, and a failure is final.
    is_trial: bool = False
    # On the launcher's host, of the other workers: the weights that they map, and the caches of other models.
    other_weight_bytes: int = 0
    other_cache_bytes: int = 0


@dataclass(frozen=True)
class LaunchPlan:
    """A launcher stops whatever is not here."""

    launches: tuple[Launch, ...]
    # Fingerprints of what it is to keep in the store, whether or not that runs.
    pinned: tuple[str, ...] = ()


@dataclass(frozen=True)
class LaunchStatus:
    """A launch is reported until the last of its processes has exited."""

    id: str
    num_workers: int
    # As it was last told, or for DEFAULT_LAUNCH first.
    fingerprint: str = ""
    # Why its last worker could not start. Empty again once one has.
    error: str = ""
    is_out_of_memory: bool = False


@dataclass(frozen=True)
class ModelCard:
    """A model or an adapter, as the broker tells gateways of it."""

    key: str
    # Replies have the first.
    names: tuple[str, ...]
    source: str
    # For an adapter, the key of the model that it runs on, whose queue it shares.
    base: str | None = None
    # Short, and covers the adapter too. Empty until a worker has loaded it.
    version: str = ""
    # What a request would get as its `system_fingerprint`, if that is certain.
    fingerprint: str | None = None
    ready: bool = False
    # Why it is not ready, if more is known than that it has no worker.
    problem: str = ""
    # A change through the API has taken the place of what its workers were started with.
    is_replaced: bool = False
    # None while it has no worker.
    max_model_len: int | None = None
    # None is no limit; but a default model that has not been replaced has the gateway's.
    max_input_tokens: int | None = None
    # None leaves it to the gateway's setting.
    max_queue: int | None = None
    # Requests in the broker. 0 for an adapter.
    queued: int = 0
    # The `version` in its workers' statuses.
    worker_version: str = ""
    # By the same: its older versions that requests still need.
    old_versions: dict[str, str] = field(default_factory=dict)

    @property
    def queue(self) -> str:
        return self.key if self.base is None else self.base


@dataclass(frozen=True)
class ModelChange:
    """Waits in Redis until the broker has made it, or has failed to."""

    id: str
    key: str
    action: Literal["put_model", "put_adapter", "delete", "delete_adapter"]
    source: str = ""
    # As in ModelSource. An adapter has only `revision`.
    options: dict[str, str] = field(default_factory=dict)
    # For an adapter: the key of its model.
    base: str = DEFAULT_MODEL
    # Fails if the name is in use.
    only_if_new: bool = False


@dataclass(frozen=True)
class ChangeResult:
    # As in ModelCard. Empty for a deletion or an error.
    version: str = ""
    error: ErrorRecord | None = None


@dataclass(frozen=True)
class PendingChange:
    name: str
    # Empty for a deletion.
    source: str
