"""The one request type that every dialect turns into, before and after tokenizing.

These are stored in Redis as JSON, so a renamed field needs an entry in codec.py's `_STORED_NAMES`.
"""

from dataclasses import dataclass, field
from typing import Any

from tokenline.protocol.models import Adapter
from tokenline.protocol.reply_formats import OutputParserConfig as OutputParserConfig

INTERACTIVE_PRIORITY = 0
BACKGROUND_PRIORITY = 10
# The version of the rules by which tokens become text, reasoning and tool calls. It rises when those change.
TEXT_RULES = 2


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled, when a choice stops, and what is reported of it."""

    seed: int = 0
    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # None leaves out each token's bytes as well as its alternatives.
    top_logprobs: int | None = None
    # Report the prompt's tokens too, before the reply's.
    echo: bool = False
    # How many to generate in order to keep the best n. 0 keeps all.
    best_of: int = 0
    beam_width: int = 1
    length_penalty: float = 1.0
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    stop_sequences: tuple[tuple[int, ...], ...] = ()
    # Score the prompt's tokens, each with this many alternatives.
    prompt_logprobs: int | None = None
    # Log the prompts' token ids with `accepted`.
    return_token_ids: bool = False

    @property
    def seq_groups_per_prompt(self) -> int:
        """A sequence group is a part of a job that runs independently: one sequence, or one beam search."""
        return 1 if self.beam_width > 1 else self.best_of or self.n

    @property
    def reruns(self) -> bool:
        """Whether the log holds too little to go on from, so that recovery starts at the prompt."""
        return self.beam_width > 1 or self.best_of > 0

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0


@dataclass(frozen=True)
class Chat:
    """A conversation, as the model's chat template takes it."""

    messages: tuple[dict[str, Any], ...]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_options: dict[str, Any] = field(default_factory=dict)
    tools: tuple[dict[str, Any], ...] = ()
    # When there are any, the reply must be a call to one of these.
    required_tools: tuple[str, ...] = ()
    single_call: bool = False
    # When there are any, only these may be called. The prompt still has every tool.
    allowed_tools: tuple[str, ...] = ()
    enforces_strict_tools: bool = True


@dataclass(frozen=True)
class Constraint:
    """The form that the reply must have, and the request field that asked for it."""

    param: str
    schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: tuple[str, ...] = ()
    # In EBNF (llama.cpp's GBNF) or in Lark's syntax.
    grammar: str | None = None


Prompt = str | tuple[int, ...] | Chat


@dataclass(frozen=True)
class Request:
    prompts: tuple[Prompt, ...]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # Sampling fields that the client left to the model's generation_config.json.
    unset: tuple[str, ...] = ()
    # None runs to the end of the context.
    max_tokens: int | None = None
    # Lower runs first.
    priority: int = INTERACTIVE_PRIORITY
    background: bool = False
    timeout: float | None = None
    constraint: Constraint | None = None
    bad_words: tuple[str, ...] = ()
    # For prompts of text. A chat template writes its own.
    add_special_tokens: bool = True
    # Keep only this many of each prompt's last tokens.
    truncate: int | None = None
    # Lower `max_tokens` to what fits, in place of refusing.
    cap_max_tokens: bool = False
    # Stands for the API key. Cached prefixes are shared only within a tenant.
    tenant: str = ""
    traceparent: str = ""
    # For the default model: the gateway's, and its files' fingerprint if known. Workers need either.
    model: str = ""
    files_fingerprint: str = ""


@dataclass(frozen=True)
class Grammar:
    """In llguidance's syntax. `eos` is the token that it allows once it is satisfied."""

    text: str
    eos: int
    # Allowed wherever `eos` is.
    other_eos: tuple[int, ...] = ()


@dataclass(frozen=True)
class PromptText:
    """A prompt as it was written, which its tokens may not decode to."""

    text: str
    # In characters. Token `i` stands for the text from `boundaries[i]` up to `boundaries[i + 1]`.
    boundaries: tuple[int, ...]


@dataclass(frozen=True)
class Job:
    """A request with nothing left open: enough to produce the same tokens on any worker.

    Choice `i` continues prompt `i // n`. The model's EOS ids are among `stop_token_ids`.
    """

    prompts: tuple[tuple[int, ...], ...]
    max_tokens: tuple[int, ...]
    sampling: SamplingParams
    grammar: Grammar | None = None
    output_parser: OutputParserConfig | None = None
    tenant: str = ""
    traceparent: str = ""
    # A stored job keeps the rules that it began under, since its logged text cannot change.
    text_rules: int = 1
    # With `echo`: by index, the prompts that were given as text.
    prompt_texts: dict[int, PromptText] = field(default_factory=dict)
    # The broker sets it as it accepts the request.
    adapter: Adapter | None = None

    def scores_prompt(self, seq_group: int) -> bool:
        """Whether the group reports its prompt's tokens, with their logprobs, before its own."""
        sampling = self.sampling
        if sampling.echo or sampling.prompt_logprobs is None or sampling.beam_width > 1:
            return sampling.echo
        prompt_index, offset = divmod(seq_group, sampling.seq_groups_per_prompt)
        # Once for each prompt is enough, unless that group may be dropped or the others have no token to log.
        return offset == 0 or sampling.best_of > 0 or self.max_tokens[prompt_index] == 0

    @property
    def cache_salt(self) -> str:
        """Only jobs with the same one can share a prefix."""
        return f"{self.tenant}\0{self.adapter.id}" if self.adapter else self.tenant

    def fresh_seq_groups(self) -> dict[int, tuple[int, ...]]:
        return dict.fromkeys(range(len(self.prompts) * self.sampling.seq_groups_per_prompt), ())

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.sampling.n

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))
