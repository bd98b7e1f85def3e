"""Checks JSON request bodies: the native one, and the parts that other dialects share with it."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from tokenline.errors import InvalidRequest, ModelNotFound, RequestTooLarge, UnsupportedParameter
from tokenline.request import BACKGROUND_PRIORITY, INTERACTIVE_PRIORITY, Chat, Prompt, Request, Sampling

MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
_MAX_DEPTH = 64
_LARGEST = (1 << 31) - 1

Parsed = TypeVar("Parsed", bound=BaseModel)
TokenId = Annotated[int, Field(ge=0, le=_LARGEST)]
TokenCount = Annotated[int, Field(ge=1, le=_LARGEST)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]

# Fields that a model's generation_config.json may give a default for.
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_json(raw: bytes) -> dict[str, Any]:
    if len(raw) > MAX_BODY_BYTES:
        raise RequestTooLarge(f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
    try:
        content = from_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return content


def parse_body(kind: type[Parsed], content: dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:200]
    if first["type"] == "extra_forbidden":
        raise UnsupportedParameter(f"`{place}` is not supported.", place)
    problem = first["msg"].removeprefix("Value error, ")
    problem = "Input should be an object" if first["type"] == "model_type" else problem
    raise InvalidRequest(f"`{place}`: {problem}.", place)


class Strict(BaseModel):
    """Null means unset, and an unknown field is refused unless its value asks for nothing."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Unimplemented fields, with the values at which they would change nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that are notes for other systems, and cannot change a result.
    notes: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {
            name: value
            for name, value in content.items()
            if value is not None and name not in cls.notes and value not in cls.neutral.get(name, ())
        }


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


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('Only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _as_bias(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for key in value:
        if not re.fullmatch(r"[0-9]{1,9}", key):
            raise ValueError(f"The key {key[:40]!r} is not a token id")
    return {int(key): bias for key, bias in value.items()}


def _plain(value: Any, depth: int = 0) -> Any:
    """Free-form JSON must fit every format that it will travel in."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"Input is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _plain(inner, depth + 1)
    elif isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        raise ValueError("A number is out of range")
    return value


Prompts = Annotated[list[str | list[int]], BeforeValidator(_as_prompts), Field(max_length=MAX_CHOICES)]


class ChatMessage(Strict):
    # SDKs send these back when a reply is appended to the conversation as it came.
    neutral: ClassVar = {"annotations": ([],), "tool_calls": ([],), "refusal": ("",)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], BeforeValidator(_plain)] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("`content` is required")
        return self


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=10_000)]


class GenerationBody(Strict):
    """The fields that mean the same on every route."""

    neutral: ClassVar = {
        "bad_words": ([],),
        "beam_width": (1,),
        "best_of": (1,),
        "echo": (False,),
        "functions": ([],),
        "length_penalty": (1,),
        "modalities": (["text"],),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "use_beam_search": (False,),
    }
    notes: ClassVar = frozenset(
        {"metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
    )

    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: Annotated[int, Field(ge=0, le=_LARGEST)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1000)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=_LARGEST), AfterValidator(lambda k: max(0, k))] = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Field(gt=0, le=1000)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_as_bias), Field(max_length=4096)
    ] = Field(default_factory=dict)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        BeforeValidator(_as_list),
        Field(max_length=64),
    ] = Field(default_factory=list)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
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
    ) -> Request:
        if self.model and self.model != served_model:
            raise ModelNotFound(f"This server runs {served_model}, not {self.model[:200]}.", "model")
        if len(prompts) * self.n > MAX_CHOICES:
            raise InvalidRequest(f"`n` times the number of prompts is over the limit of {MAX_CHOICES}.", "n")
        max_tokens = self.max_completion_tokens or self.max_tokens
        if max_tokens is None and default_max_tokens:
            max_tokens = max(default_max_tokens, self.min_tokens)
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise InvalidRequest(f"`min_tokens` is above `max_tokens`, which is {max_tokens}.", "min_tokens")
        sampling = Sampling(
            seed=random_seed if self.seed is None else self.seed,
            n=self.n,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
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
        )
        unset = tuple(name for name in MODEL_DEFAULTS if name not in self.model_fields_set)
        usual_priority = BACKGROUND_PRIORITY if background else INTERACTIVE_PRIORITY
        priority = usual_priority if self.priority is None else self.priority
        return Request(prompts, sampling, unset, max_tokens, priority, background, self.timeout)


class ChatFields(GenerationBody):
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None

    def chat(self, messages: list[ChatMessage]) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest(
                "`continue_final_message` cannot be combined with `add_generation_prompt`.",
                "continue_final_message",
            )
        return Chat(
            tuple({"content": ""} | message.model_dump(exclude_none=True) for message in messages),
            self.add_generation_prompt is not False and not self.continue_final_message,
            self.continue_final_message,
        )

    @property
    def alternatives(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None


def prompts_of(prompts: list[str | list[int]]) -> tuple[Prompt, ...]:
    return tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts)


class NativeBody(ChatFields):
    """The body of POST /v1/requests, and of an inbox entry."""

    prompt: Prompts | None = None
    messages: Messages | None = None
    background: bool = False

    def to_request(self, served_model: str, random_seed: int) -> Request:
        if self.messages is not None and self.prompt is None:
            prompts: tuple[Prompt, ...] = (self.chat(self.messages),)
        elif self.prompt is not None and self.messages is None:
            for name in sorted(self.model_fields_set & {"add_generation_prompt", "continue_final_message"}):
                raise InvalidRequest(f"`{name}` needs `messages`.", name)
            prompts = prompts_of(self.prompt)
        else:
            raise InvalidRequest("Give either `prompt` or `messages`.", "prompt")
        return self.request(served_model, random_seed, prompts, self.alternatives, self.background)
