"""The bodies of /v1/chat/completions and /v1/completions."""

from dataclasses import replace
from typing import ClassVar

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Request
from tokenline.schemas.chat import ChatFields, Messages, TemplateFields
from tokenline.schemas.generation import (
    GenerationBody,
    ModelNames,
    Prompts,
    TokenCountOrRest,
    TopLogprobs,
    prompts_of,
)
from tokenline.schemas.reading import StrictModel

_COMPLETION_MAX_TOKENS = 16


class StreamOptions(StrictModel):
    no_op_values: ClassVar = {"include_obfuscation": (False,)}
    hints: ClassVar = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class StreamFields(GenerationBody):
    max_tokens: TokenCountOrRest | None = None
    max_completion_tokens: TokenCountOrRest | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    include_reasoning: bool = True

    def check_streamable(self) -> None:
        """As in vLLM, whose chunks have no place for the prompt's logprobs."""
        if self.stream and self.prompt_logprobs:
            raise InvalidRequest("`prompt_logprobs` cannot be streamed.", "prompt_logprobs")


class ChatBody(StreamFields, ChatFields):
    # The template writes the special tokens.
    no_op_values: ClassVar = {"add_special_tokens": (False,)}
    unsupported_fields: ClassVar = frozenset({"prompt", "system"})

    messages: Messages

    def to_request(self, served_model: ModelNames, random_seed: int) -> Request:
        self.check_streamable()
        chat = self.to_chat(self.messages)
        return self.build_request(
            served_model, random_seed, prompts=(chat,), top_logprobs=self.num_top_logprobs
        )


class CompletionBody(StreamFields):
    unsupported_fields: ClassVar = frozenset({"messages", "top_logprobs", *TemplateFields.model_fields})

    prompt: Prompts
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def to_request(self, served_model: ModelNames, random_seed: int) -> Request:
        self.check_streamable()
        request = self.build_request(
            served_model,
            random_seed,
            prompts=prompts_of(self.prompt),
            top_logprobs=self.logprobs,
            default_max_tokens=_COMPLETION_MAX_TOKENS,
            echo=self.echo,
        )
        return replace(request, add_special_tokens=self.add_special_tokens)
