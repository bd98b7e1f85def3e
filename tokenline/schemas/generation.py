"""The fields of every generating route, and how they become a request."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from tokenline.errors import InvalidRequest, ModelNotFound, UnsupportedParameter
from tokenline.protocol.request import (
    BACKGROUND_PRIORITY,
    INTERACTIVE_PRIORITY,
    Prompt,
    Request,
    SamplingParams,
)
from tokenline.schemas.constraints import ConstraintFields

MAX_BEAMS = 16
MAX_N = 128
MAX_STOPS = 64
MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
_LARGEST = (1 << 31) - 1

TokenId = Annotated[int, Field(ge=0, le=_LARGEST)]
TokenCount = Annotated[int, Field(ge=1, le=_LARGEST)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]

# Fields that a model's generation_config.json may give a default for.
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    single = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    prompts = [value] if single else value
    if not isinstance(prompts, list):
        raise ValueError("Input should be text, token ids, or a list of either")
    if not prompts or "" in prompts or [] in prompts:
        raise ValueError("Input should not be empty")
    for prompt in prompts:
        if isinstance(prompt, str):
            continue
        if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
            raise ValueError("Input should be text, token ids, or a list of either")
        if min(prompt) < 0 or max(prompt) > _LARGEST:
            raise ValueError("A token id is outside the vocabulary")
    return prompts


def _as_bias(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for key in value:
        if not re.fullmatch(r"[0-9]{1,9}", key):
            raise ValueError(f"The key {key[:40]!r} is not a token id")
    return {int(key): bias for key, bias in value.items()}


Prompts = Annotated[
    list[str | list[int]],
    Field(max_length=MAX_CHOICES),
    BeforeValidator(_as_prompts, json_schema_input_type=str | list[TokenId] | list[str | list[TokenId]]),
]


def prompts_of(prompts: list[str | list[int]]) -> tuple[Prompt, ...]:
    return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts)


def check_model(asked: str | None, served: str) -> None:
    # The names that TGI's two clients send when they are given only a URL.
    if asked and asked not in (served, "tgi", "dummy"):
        raise ModelNotFound(f"This server runs {served}, not {asked[:200]}.", "model")


class GenerationBody(ConstraintFields):
    """The fields that mean the same on every route."""

    neutral: ClassVar = {
        "echo": (False,),
        "functions": ([],),
        "modalities": (["text"],),
        "suffix": ("",),
    }
    notes: ClassVar = frozenset(
        {"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
    )

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0, le=_LARGEST)] | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Field(ge=0, le=_LARGEST)] = 0
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1000)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=_LARGEST), AfterValidator(lambda k: max(0, k))] = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    truncate_prompt_tokens: TokenCount | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=1000)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_as_bias), Field(max_length=4096)
    ] = Field(default_factory=dict)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    best_of: Annotated[int, Field(ge=1, le=MAX_N)] | None = None
    beam_width: Annotated[int, Field(ge=1, le=MAX_BEAMS)] | None = None
    use_beam_search: bool = False
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    bad_words: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=1024)
    ] = Field(default_factory=list)
    priority: Annotated[int, Field(ge=-1000, le=1000)] | None = None
    timeout: Annotated[float, Field(gt=0, le=30 * 86400)] | None = None

    def request(
        self,
        served_model: str,
        random_seed: int,
        prompts: tuple[Prompt, ...],
        top_logprobs: int | None,
        background: bool = False,
        default_max_tokens: int | None = None,
        echo: bool = False,
    ) -> Request:
        check_model(self.model, served_model)
        width = self._width()
        if len(prompts) * max(self.n, self.best_of or 0, width) > MAX_CHOICES:
            raise InvalidRequest(f"`n` times the number of prompts is over the limit of {MAX_CHOICES}.", "n")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens == 0 and not echo:
            raise InvalidRequest("`max_tokens` may be 0 only with `echo`.", "max_tokens")
        if echo and width > 1:
            raise UnsupportedParameter("`echo` cannot be combined with beam search.", "echo")
        if max_tokens is None and default_max_tokens:
            max_tokens = max(default_max_tokens, self.min_tokens)
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequest(f"`min_tokens` is above `max_tokens`, which is {max_tokens}.", "min_tokens")
        sampling = SamplingParams(
            seed=random_seed if self.seed is None else self.seed,
            n=self.n,
            temperature=0 if self.use_beam_search or width > 1 else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=tuple(sorted(self.logit_bias.items())),
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            top_logprobs=top_logprobs,
            echo=echo,
            best_of=self.best_of if self.best_of and self.best_of > self.n and width == 1 else 0,
            beam_width=width,
            length_penalty=self.length_penalty,
        )
        open_to_the_model = ("repetition_penalty",) if self.use_beam_search or width > 1 else MODEL_DEFAULTS
        unset = tuple(name for name in open_to_the_model if name not in self.model_fields_set)
        usual_priority = BACKGROUND_PRIORITY if background else INTERACTIVE_PRIORITY
        priority = usual_priority if self.priority is None else self.priority
        constraint, bad_words = self.constraint(), tuple(self.bad_words)
        return Request(
            prompts,
            sampling,
            unset,
            max_tokens,
            priority,
            background,
            self.timeout,
            constraint,
            bad_words,
            self.truncate_prompt_tokens,
        )

    def _width(self) -> int:
        """The beam width, once the fields around it are known to agree."""
        if self.best_of and self.best_of < self.n:
            raise InvalidRequest("`best_of` must be at least `n`.", "best_of")
        width = self.beam_width or ((self.best_of or self.n) if self.use_beam_search else 1)
        if width > MAX_BEAMS or 1 < width < self.n:
            raise InvalidRequest(
                f"With beam search, `n` is at most the width, which is at most {MAX_BEAMS}.", "n"
            )
        if width == 1:
            if self.length_penalty != 1 and not self.use_beam_search:
                raise InvalidRequest("`length_penalty` needs a `beam_width` above 1.", "length_penalty")
            return 1
        allowed = {
            "temperature": (0, 1),
            "top_k": (0,),
            "top_p": (1,),
            "min_p": (0,),
            "typical_p": (1,),
            "best_of": (None, 1, width),
        }
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                raise UnsupportedParameter(f"Beam search does not sample, so `{name}` cannot apply.", name)
        return width
