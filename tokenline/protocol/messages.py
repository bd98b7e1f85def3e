"""Everything that processes say to each other. Any message may be lost, late or repeated.

Work is named by its attempt: a random id that stands for one try at one request.
"""

from dataclasses import dataclass, field
from typing import Literal

from tokenline.errors import ErrorRecord
from tokenline.protocol.models import (
    Adapter,
    LaunchPlan,
    LaunchStatus,
    ModelCard,
    ModelSource,
    PendingChange,
    TextModel,
    TextModelStatus,
)
from tokenline.protocol.request import Chat, Job, Request

PROTOCOL_VERSION = 6
HEARTBEAT_SECONDS = 0.25
# The address of a message that is for the broker itself, not for it to forward.
BROKER = ""

Role = Literal["gateway", "broker", "tokenizer", "worker", "detokenizer", "launcher"]


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int
    host: str
    weight_bytes: int
    kv_bytes: int


@dataclass(frozen=True)
class WorkerStatus:
    backend: str
    # Names its arithmetic.
    numerics: str
    deterministic: bool
    ranks: tuple[RankStatus, ...]
    max_sequence_tokens: int
    max_batch_size: int
    kv_tokens: int
    kv_tokens_used: int = 0
    running: int = 0
    waiting: int = 0
    steps: int = 0
    preemptions: int = 0
    admitted_tokens: int = 0
    cached_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    # Of the GPU or processor and the libraries that it computes with. The CPU kernels have none.
    platform_fingerprint: str = ""
    release_fingerprint: str = ""
    # A successor that adopts the cache has the same id.
    kv_cache_id: str = ""
    kv_cache_outlives_worker: bool = False
    adopted_tokens: int = 0
    # Tokens a second.
    estimated_prefill_rate: int = 0
    # The Launch that started it. Empty if it was started by hand.
    launch_id: str = ""
    # Its weights are mapped from the store, from which a successor can load this version without its files.
    is_stored: bool = False
    # Its `--model` and its own options. None for a launch other than DEFAULT_LAUNCH.
    source: ModelSource | None = None
    # Its `--lora-modules`, by name.
    adapters: dict[str, Adapter] = field(default_factory=dict)
    # The ids of those that are in memory.
    loaded_adapters: tuple[str, ...] = ()
    # What the CUDA kernels' check at start-up found, if they failed it.
    self_check_failure: str = ""

    @property
    def exact_numerics(self) -> str:
        """What a request is bound to. Deterministic workers alike in this and their model give equal bits."""
        return f"{self.numerics}+{self.platform_fingerprint}" if self.platform_fingerprint else self.numerics


@dataclass(frozen=True)
class StageStatus:
    role: Role
    pid: int
    host: str
    # Empty where the role does not load them.
    tokenizer_fingerprint: str = ""
    # Of the files, followed by each setting that makes another model of them, as in "-int8".
    weights_fingerprint: str = ""
    # From a tokenizer: of the settings that change how chats are written and read.
    template_fingerprint: str = ""
    # From a worker, a gateway or a launcher: its `Settings.model_source` and `model_names`.
    model: str = ""
    model_names: tuple[str, ...] = ()
    # From a worker: the fingerprint that stored format 1 would have for it.
    format_1_fingerprint: str = ""
    worker: WorkerStatus | None = None
    # How many it holds. A gateway reports this itself, and the broker fills it in for the other roles.
    requests: int = 0
    # Why its last write to Redis failed. Empty if that succeeded, or the role does not write.
    store_error: str = ""
    # From a tokenizer or a detokenizer: by id, those of its Welcome that it has finished with.
    text_models: dict[str, TextModelStatus] = field(default_factory=dict)
    # The broker fills it in for a worker. Empty while that is on trial, or no longer wanted.
    version: str = ""
    # From a launcher.
    launches: tuple[LaunchStatus, ...] = ()

    @property
    def fingerprint(self) -> str:
        """Of a worker's model."""
        return f"{self.tokenizer_fingerprint}-{self.weights_fingerprint}"

    @property
    def files_fingerprint(self) -> str:
        """Without the settings."""
        return f"{self.tokenizer_fingerprint}-{self.weights_fingerprint.partition('-')[0]}"


@dataclass(frozen=True)
class ClusterStatus:
    # Without launchers.
    stages: tuple[StageStatus, ...]
    # What is needed to serve and is not there: roles, or "redis".
    missing: tuple[str, ...]
    queued: int
    # Why "redis" is missing, if it is.
    store_error: str = ""
    # The default model first, unless it has been deleted. None until the broker has read the catalog.
    models: tuple[ModelCard, ...] | None = None
    # Those that have yet to be made, oldest first.
    changes: tuple[PendingChange, ...] = ()


@dataclass(frozen=True)
class Heartbeat:
    """The first one asks to join.

    `held` lists the sender's attempts, once it had handled every message up to the Welcome with `epoch`.
    """

    status: StageStatus
    held: tuple[str, ...]
    epoch: int
    # From a worker: the attempts that a finished step has worked on, and how many sequences each has left.
    progress: dict[str, int] = field(default_factory=dict)
    # From a worker: those that get no rows until their adapter is in memory.
    set_aside: tuple[str, ...] = ()


@dataclass(frozen=True)
class Welcome:
    """Accepts a stage, and repeats as the broker's heartbeat. Only gateways get the cluster's status."""

    epoch: int
    cluster: ClusterStatus | None = None
    # For a tokenizer or a detokenizer: all that it is to have loaded. None changes nothing.
    text_models: tuple[TextModel, ...] | None = None
    # For a launcher. None changes nothing.
    plan: LaunchPlan | None = None


@dataclass(frozen=True)
class Refusal:
    """Tells a stage that asked to join why it does not fit this cluster."""

    reason: str


@dataclass(frozen=True)
class Goodbye:
    """A stage is stopping on purpose, so its requests are not to blame."""


@dataclass(frozen=True)
class Submit:
    """Saves the broker from having to find a queued request in Redis."""

    request_id: str


@dataclass(frozen=True)
class ModelsChanged:
    """Saves the broker from having to find a ModelChange in Redis."""


@dataclass(frozen=True)
class CheckAdapter:
    """Has a worker read an adapter, keep a copy by content, and make sure that it can run it.

    It is repeated until it is answered. With an id, the adapter must have that content.
    """

    check_id: str
    adapter: Adapter


@dataclass(frozen=True)
class AdapterChecked:
    check_id: str
    adapter_id: str = ""
    error: ErrorRecord | None = None


@dataclass(frozen=True)
class KeepAdapters:
    """Tells a worker now and then which adapters have a name, so that it keeps their copies."""

    adapter_ids: tuple[str, ...]


@dataclass(frozen=True)
class Tokenize:
    attempt: str
    request: Request
    max_sequence_tokens: int
    request_id: str = ""
    # The id of a TextModel. Empty for the stage's own.
    text_model: str = ""


@dataclass(frozen=True)
class Tokenized:
    attempt: str
    job: Job


@dataclass(frozen=True)
class NumericsChange:
    # None for stored format 1, which does not say.
    old: str | None
    new: str


@dataclass(frozen=True)
class Assignment:
    """Sent to a worker and a detokenizer alike, for a first try and a recovery alike."""

    attempt: str
    request_id: str
    job: Job
    priority: int
    # The logged tokens of each sequence group that has yet to finish, packed by `pack_token_ids`.
    unfinished: dict[int, bytes]
    next_event: int
    worker: str
    detokenizer: str
    # Background work gives way to other tenants' work. Apart from that, `priority` acts only within a tenant.
    background: bool = False
    # The worker's. They are stored with the attempt's first events, which also tell of a change.
    fingerprint: str = ""
    numerics: str = ""
    numerics_change: NumericsChange | None = None
    # For a job that reruns: the CRC-32 of its packed events so far, which this attempt has to make again.
    logged_checksum: int = 0
    # As in Tokenize, for the detokenizer.
    text_model: str = ""


@dataclass(frozen=True)
class LiveBeam:
    # Its index among the beams of the step before.
    parent: int
    token_id: int
    score: float


@dataclass(frozen=True)
class BeamToken:
    """A token that no hypothesis can now contradict. A choice's last one has its score."""

    choice: int
    token_id: int
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...]
    finish_reason: str | None
    score: float | None


@dataclass(frozen=True)
class BeamStep:
    attempt: str
    seq_group: int
    position: int
    # Empty at the search's last step.
    beams: tuple[LiveBeam, ...]
    tokens: tuple[BeamToken, ...]


@dataclass(frozen=True)
class StepOutput:
    """One step's output for one detokenizer. All before `beams` are columns, with a row for each token."""

    attempts: tuple[str, ...] = ()
    seq_groups: tuple[int, ...] = ()
    positions: tuple[int, ...] = ()
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[float | None, ...] = ()
    top_logprobs: tuple[tuple[tuple[int, float], ...], ...] = ()
    finish_reasons: tuple[str | None, ...] = ()
    # 0 except in a scored prompt.
    ranks: tuple[int, ...] = ()
    beams: tuple[BeamStep, ...] = ()
    # By attempt, when it has risen: how many of its prompts' tokens came from the prefix cache.
    cached_tokens: dict[str, int] = field(default_factory=dict)

    @property
    def has_equal_columns(self) -> bool:
        return (
            len(self.attempts)
            == len(self.seq_groups)
            == len(self.positions)
            == len(self.token_ids)
            == len(self.logprobs)
            == len(self.top_logprobs)
            == len(self.finish_reasons)
            == len(self.ranks)
        )


@dataclass(frozen=True)
class TokenizerCall:
    """Text or a chat to tokenize, or ids to turn into text, with no request made of it."""

    call_id: str
    gateway: str
    # Ids are packed by `pack_token_ids`.
    prompt: str | Chat | bytes
    add_special_tokens: bool
    with_spans: bool = False
    tenant: str = ""
    # The gateway gives the model's key, and the broker then fills in `text_model`, as in Tokenize.
    model: str = ""
    text_model: str = ""


@dataclass(frozen=True)
class TokenizerResult:
    call_id: str
    # Packed by `pack_token_ids`.
    token_ids: bytes = b""
    # Only for a call that gave ids.
    text: str = ""
    # The start and the stop of each token in the text's UTF-8, packed as ids are.
    spans: bytes = b""
    error: ErrorRecord | None = None
    # No result yet: the tokenizer still has the call, so there is no need to send it again.
    pending: bool = False


@dataclass(frozen=True)
class Failed:
    """Another attempt would fail too. A worker sends this to the detokenizer, behind its tokens."""

    attempt: str
    error: ErrorRecord


@dataclass(frozen=True)
class Abort:
    """Drop an attempt, or one sequence group of it."""

    attempt: str
    seq_group: int | None = None


@dataclass(frozen=True)
class Throttle:
    """A detokenizer has fallen behind with an attempt, which its worker is to skip, or has caught up.

    A throttle also ends at the worker's next Welcome, so a lost message cannot leave an attempt stopped.
    """

    attempt: str
    throttled: bool


@dataclass(frozen=True)
class WorkerDone:
    """The worker has no more to send, so a detokenizer that is still waiting has missed something."""

    attempt: str


@dataclass(frozen=True)
class Released:
    """A detokenizer is done with an attempt: the request ended, or needs another."""

    attempt: str
    ended: bool


Message = (
    Heartbeat
    | Welcome
    | Refusal
    | Goodbye
    | Submit
    | ModelsChanged
    | CheckAdapter
    | AdapterChecked
    | KeepAdapters
    | Tokenize
    | Tokenized
    | Assignment
    | StepOutput
    | TokenizerCall
    | TokenizerResult
    | Failed
    | Abort
    | Throttle
    | WorkerDone
    | Released
)
# A message and the identity of the process that it is for.
Addressed = tuple[str, Message]
