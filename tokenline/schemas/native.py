"""The body of POST /v1/requests, and of an inbox entry."""

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Request
from tokenline.schemas.chat import ChatFields, Messages
from tokenline.schemas.generation import Prompts, prompts_of


class NativeBody(ChatFields):
    prompt: Prompts | None = None
    messages: Messages | None = None
    echo: bool = False
    background: bool = False

    def to_request(self, served_model: str, random_seed: int) -> Request:
        chat = self.chat_if_given(self.messages, self.prompt is not None)
        if chat and self.echo:
            raise InvalidRequest("`echo` needs `prompt`.", "echo")
        prompts = (chat,) if chat else prompts_of(self.prompt or [])
        return self.request(
            served_model, random_seed, prompts, self.alternatives, self.background, echo=self.echo
        )
