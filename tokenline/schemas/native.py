"""The body of POST /v1/requests, and of an inbox entry."""

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Request
from tokenline.schemas.chat import ChatFields, Messages
from tokenline.schemas.generation import ModelNames, Prompts, prompts_of


class NativeBody(ChatFields):
    prompt: Prompts | None = None
    messages: Messages | None = None
    echo: bool = False
    background: bool = False

    def to_request(self, served_model: ModelNames, random_seed: int) -> Request:
        chat = self.to_chat_if_given(self.messages, has_prompt=self.prompt is not None)
        if chat and self.echo:
            raise InvalidRequest("`echo` needs `prompt`.", "echo")
        return self.build_request(
            served_model,
            random_seed,
            prompts=(chat,) if chat else prompts_of(self.prompt or []),
            top_logprobs=self.num_top_logprobs,
            background=self.background,
            echo=self.echo,
        )
