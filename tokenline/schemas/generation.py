"""The fields of every generating route, and how they become a request."""

import re
from array import array
from dataclasses import replace
from operator import countOf
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from tokenline.errors import InvalidRequest, ModelNotFound, UnsupportedParameter
from tokenline.protocol.request import (
    BACKGROUND_PRIORITY,
    INTERACTIVE_PRIORITY,
    Chat,
    Prompt,
    Request,
    SamplingParams,
)
from tokenline.schemas.constraints import ConstraintFields
from tokenline.schemas.field_policy import report_ignored
from tokenline.schemas.foreign_fields import HINTS, NO_OP_VALUES, NOTES
from tokenline.schemas.limits import (
    MAX_BAD_WORD_CHARACTERS,
    MAX_BAD_WORDS,
    MAX_BEAMS,
    MAX_LOGIT_BIASES,
    MAX_STOP_CHARACTERS,
    MAX_STOP_TOKEN_IDS,
    MAX_TOP_LOGPROBS,
)
from tokenline.schemas.limits import MAX_CHOICES as MAX_CHOICES
from tokenline.schemas.limits import MAX_N as MAX_N
from tokenline.schemas.limits import MAX_PROMPT_TOKENS as MAX_PROMPT_TOKENS
from tokenline.schemas.limits import MAX_STOPS as MAX_STOPS

_INT32_MAX = (1 << 31) - 1
# As `max_tokens`, in llama.cpp and LM Studio.
REST_OF_CONTEXT = -1

TokenId = Annotated[int, Field(ge=0, le=_INT32_MAX)]
TokenCount = Annotated[int, Field(ge=1, le=_INT32_MAX)]
TokenCountOrRest = Annotated[int, Field(ge=REST_OF_CONTEXT, le=_INT32_MAX)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]

# The name or names that `model` may have.
ModelNames = str | tuple[str, ...] | None
# For a caller that looks the name up itself.
ANY_MODEL = None
# What TGI's clients send when they are given only a URL. They stand for the default model.
PLACEHOLDER_NAMES = ("tgi", "dummy")

# Fields that a model's generation_config.json may give a default for.
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _as_stop_list(value: Any) -> Any:
    """Clients send an empty string for no stop."""
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or len(stops) > MAX_STOPS:
        return stops
    return [stop for stop in stops if stop != ""]


def _as_prompts(value: Any) -> Any:
    is_token_ids = isinstance(value, list) and value and type(value[0]) is int
    prompts = [value] if isinstance(value, str) or is_token_ids else value
    if not isinstance(prompts, list):
        raise ValueError("Input should be text, token ids, or a list of either")
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"Input has {len(prompts)} prompts, over the limit of {MAX_CHOICES}")
    if not prompts or "" in prompts or [] in prompts:
        raise ValueError("Input should not be empty")
    num_token_ids = sum(len(prompt) for prompt in prompts if isinstance(prompt, list))
    if num_token_ids > MAX_PROMPT_TOKENS:
        raise ValueError(f"Input has {num_token_ids} token ids in all, over the limit of {MAX_PROMPT_TOKENS}")
    for prompt in prompts:
        if isinstance(prompt, str):
            continue
        if not isinstance(prompt, list) or countOf(map(type, prompt), int) != len(prompt):
            raise ValueError("Input should be text, token ids, or a list of either")
        if not _fit_31_bits(prompt):
            raise ValueError("A token id is outside the vocabulary")
    return prompts


def _fit_31_bits(numbers: list[int]) -> bool:
    """Three times as fast as `min` and `max`."""
    try:
        little_endian = array("I", numbers).tobytes()
    except OverflowError:
        return False
    top_bytes = little_endian[3::4]
    # An ASCII byte is one whose top bit is clear.
    return top_bytes.isascii()


def _as_logit_bias(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if len(value) > MAX_LOGIT_BIASES:
        raise ValueError(f"Input has {len(value)} entries, over the limit of {MAX_LOGIT_BIASES}")
    for key in value:
        if not re.fullmatch(r"[0-9]{1,9}", key):
            raise ValueError(f"The key {key[:40]!r} is not a token id")
    return {int(key): bias for key, bias in value.items()}


Prompts = Annotated[
    list[str | list[int]],
    # Plain, so that pydantic does not go over every token id again.
    PlainValidator(_as_prompts, json_schema_input_type=str | list[TokenId] | list[str | list[TokenId]]),
]


def prompts_of(prompts: list[str | list[int]]) -> tuple[Prompt, ...]:
    return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts)


def check_model(requested: str | None, served: ModelNames) -> None:
    names = (served,) if isinstance(served, str) else served
    if requested and names is not None and requested not in (*names, *PLACEHOLDER_NAMES):
        raise ModelNotFound(f"This server runs {' or '.join(names)}, not {requested[:200]}.", "model")


def _without_strict_tools(prompt: Prompt) -> Prompt:
    """A grammar would decide where the reply ends, and the request wants to."""
    if not isinstance(prompt, Chat) or not any(tool["function"].get("strict") for tool in prompt.tools):
        return prompt
    report_ignored("tools[].function.strict")
    return replace(prompt, enforces_strict_tools=False)


class GenerationBody(ConstraintFields):
    """The fields that mean the same on every route."""

    no_op_values: ClassVar = NO_OP_VALUES
    ignored_fields: ClassVar = NOTES
    hints: ClassVar = HINTS

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0, le=_INT32_MAX)] | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Field(ge=0, le=_INT32_MAX)] = 0
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1000)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=_INT32_MAX), AfterValidator(lambda k: max(0, k))] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    truncate_prompt_tokens: TokenCount | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=1000)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_as_logit_bias),
        Field(max_length=MAX_LOGIT_BIASES),
    ] = Field(default_factory=dict)
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_as_stop_list, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=MAX_STOP_TOKEN_IDS)] = Field(
        default_factory=list
    )
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    best_of: Annotated[int, Field(ge=1, le=MAX_N)] | None = None
    beam_width: Annotated[int, Field(ge=1, le=MAX_BEAMS)] | None = None
    use_beam_search: bool = False
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    bad_words: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_CHARACTERS)]],
        Field(max_length=MAX_BAD_WORDS),
    ] = Field(default_factory=list)
    priority: Annotated[int, Field(ge=-1000, le=1000)] | None = None
    timeout: Annotated[float, Field(gt=0, le=30 * 86400)] | None = None

    def build_request(
        self,
        served_model: ModelNames,
        random_seed: int,
        *,
        prompts: tuple[Prompt, ...],
        top_logprobs: int | None,
        background: bool = False,
        default_max_tokens: int | None = None,
        echo: bool = False,
    ) -> Request:
        """The keyword arguments are what each dialect spells in its own way."""
        check_model(self.model, served_model)
        beam_width = self._checked_beam_width()
        sequences_per_prompt = max(self.n, self.best_of or 0, beam_width)
        if len(prompts) * sequences_per_prompt > MAX_CHOICES:
            raise InvalidRequest(f"`n` times the number of prompts is over the limit of {MAX_CHOICES}.", "n")
        if echo and beam_width > 1:
            raise UnsupportedParameter("`echo` cannot be combined with beam search.", "echo")
        if self.prompt_logprobs is not None and beam_width > 1:
            raise UnsupportedParameter(
                "`prompt_logprobs` cannot be combined with beam search.", "prompt_logprobs"
            )
        max_tokens = self._checked_max_tokens(default_max_tokens, echo)
        if self.min_tokens or self.ignore_eos:
            prompts = tuple(map(_without_strict_tools, prompts))
        default_priority = BACKGROUND_PRIORITY if background else INTERACTIVE_PRIORITY
        return Request(
            prompts=prompts,
            sampling=self._sampling_params(random_seed, beam_width, top_logprobs, echo),
            unset=self._fields_left_to_the_model(beam_width),
            max_tokens=max_tokens,
            priority=default_priority if self.priority is None else self.priority,
            background=background,
            timeout=self.timeout,
            constraint=self.constraint(),
            bad_words=tuple(self.bad_words),
            truncate=self.truncate_prompt_tokens,
        )

    def _checked_max_tokens(self, default: int | None, echo: bool) -> int | None:
        if self.max_completion_tokens == 0:
            raise InvalidRequest("`max_completion_tokens` cannot be 0.", "max_completion_tokens")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens == REST_OF_CONTEXT:
            return None
        if max_tokens is None:
            return max(default, self.min_tokens) if default else None
        if max_tokens == 0 and not echo:
            raise InvalidRequest("`max_tokens` may be 0 only with `echo`.", "max_tokens")
        if self.min_tokens > max_tokens:
            raise InvalidRequest(f"`min_tokens` is above `max_tokens`, which is {max_tokens}.", "min_tokens")
        return max_tokens

    def _sampling_params(
        self, random_seed: int, beam_width: int, top_logprobs: int | None, echo: bool
    ) -> SamplingParams:
        best_of = self.best_of or 0
        discards_some_choices = best_of > self.n and beam_width == 1
        return SamplingParams(
            seed=random_seed if self.seed is None else self.seed,
            n=self.n,
            temperature=0 if self._is_beam_search(beam_width) else self.temperature,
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
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
            best_of=best_of if discards_some_choices else 0,
            beam_width=beam_width,
            length_penalty=self.length_penalty,
        )

    def _is_beam_search(self, beam_width: int) -> bool:
        """`use_beam_search` with a width of 1 is greedy decoding."""
        return self.use_beam_search or beam_width > 1

    def _fields_left_to_the_model(self, beam_width: int) -> tuple[str, ...]:
        applicable = ("repetition_penalty",) if self._is_beam_search(beam_width) else MODEL_DEFAULTS
        return tuple(name for name in applicable if name not in self.model_fields_set)

    def _checked_beam_width(self) -> int:
        if self.best_of and self.best_of < self.n:
            raise InvalidRequest("`best_of` must be at least `n`.", "best_of")
        if self.beam_width:
            width = self.beam_width
        elif self.use_beam_search:
            width = self.best_of or self.n
        else:
            width = 1
        if width > MAX_BEAMS or 1 < width < self.n:
            raise InvalidRequest(
                f"With beam search, `n` is at most the width, which is at most {MAX_BEAMS}.", "n"
            )
        if width == 1:
            if self.length_penalty != 1 and not self.use_beam_search:
                raise InvalidRequest("`length_penalty` needs a `beam_width` above 1.", "length_penalty")
            return 1
        allowed_with_beams = {
            "temperature": (0, 1),
            "top_k": (0,),
            "top_p": (1,),
            "min_p": (0,),
            "typical_p": (1,),
            "best_of": (None, 1, width),
        }
        for name, values in allowed_with_beams.items():
            if getattr(self, name) not in values:
                raise UnsupportedParameter(f"Beam search does not sample, so `{name}` cannot apply.", name)
        return width
