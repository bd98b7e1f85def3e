"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import ClassVar

from tokenline.protocol.request import Request
from tokenline.schemas.chat import ChatFields, Messages
from tokenline.schemas.generation import GenerationBody, Prompts, TopLogprobs, prompts_of
from tokenline.schemas.reading import Strict

_COMPLETION_MAX_TOKENS = 16


class StreamOptions(Strict):
    neutral: ClassVar = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}

    include_usage: bool = False


class Streaming(GenerationBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChatBody(ChatFields, Streaming):
    messages: Messages

    def to_request(self, served_model: str, random_seed: int) -> Request:
        return self.request(served_model, random_seed, (self.chat(self.messages),), self.alternatives)


class CompletionBody(Streaming):
    prompt: Prompts
    logprobs: TopLogprobs | None = None
    echo: bool = False

    def to_request(self, served_model: str, random_seed: int) -> Request:
        prompts = prompts_of(self.prompt)
        return self.request(
            served_model,
            random_seed,
            prompts,
            self.logprobs,
            default_max_tokens=_COMPLETION_MAX_TOKENS,
            echo=self.echo,
        )
