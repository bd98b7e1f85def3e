"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import ClassVar

from tokenline.protocol.request import Request
from tokenline.schemas.chat import ChatFields, Messages
from tokenline.schemas.generation import GenerationBody, ModelNames, Prompts, TopLogprobs, prompts_of
from tokenline.schemas.reading import StrictModel

_COMPLETION_MAX_TOKENS = 16


class StreamOptions(StrictModel):
    no_op_values: ClassVar = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}

    include_usage: bool = False


class StreamFields(GenerationBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChatBody(ChatFields, StreamFields):
    messages: Messages

    def to_request(self, served_model: ModelNames, random_seed: int) -> Request:
        chat = self.to_chat(self.messages)
        return self.build_request(
            served_model, random_seed, prompts=(chat,), top_logprobs=self.num_top_logprobs
        )


class CompletionBody(StreamFields):
    prompt: Prompts
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def to_request(self, served_model: ModelNames, random_seed: int) -> Request:
        return self.build_request(
            served_model,
            random_seed,
            prompts=prompts_of(self.prompt),
            top_logprobs=self.logprobs,
            default_max_tokens=_COMPLETION_MAX_TOKENS,
            echo=self.echo,
        )
