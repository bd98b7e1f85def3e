"""One call to each generating route, through the official SDKs with a resuming transport."""

import asyncio
from operator import attrgetter
from typing import NamedTuple

import anthropic
import httpx2
import openai

from tokenline import AsyncResumingTransport, ResumingTransport

_HI = [{"role": "user", "content": "Hi"}]
# Reasoning, text and a call, so that some events are several frames.
SCRIPT = '<think>H</think>é<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>'
_FUNCTION = {"name": "f", "parameters": {"type": "object"}}


class Route(NamedTuple):
    path: str
    method: str
    fields: dict


ROUTES = {
    "chat": Route(
        "/v1/chat/completions",
        "chat.completions.create",
        {"messages": _HI, "tools": [{"type": "function", "function": _FUNCTION}]},
    ),
    "completions": Route("/v1/completions", "completions.create", {"prompt": "Hi", "max_tokens": 12}),
    "responses": Route(
        "/v1/responses", "responses.create", {"input": "Hi", "tools": [{"type": "function", **_FUNCTION}]}
    ),
    "messages": Route(
        "/v1/messages",
        "messages.create",
        {"messages": _HI, "max_tokens": 99, "tools": [{"name": "f", "input_schema": {"type": "object"}}]},
    ),
}


class Sdk:
    """The same blocking interface to the sync and the async clients. The SDK's own retries are off."""

    def __init__(self, route, url, is_async, inner=None, patience=60):
        self.route = ROUTES[route]
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop) if is_async else None
        if is_async:
            http_client = httpx2.AsyncClient(transport=AsyncResumingTransport(inner, patience=patience))
        else:
            http_client = httpx2.Client(transport=ResumingTransport(inner, patience=patience))
        if route == "messages":
            client_type = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        else:
            client_type, url = openai.AsyncOpenAI if is_async else openai.OpenAI, f"{url}/v1"
        self.client = client_type(base_url=url, api_key="unused", max_retries=0, http_client=http_client)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.wait(self.client.close())
        if self._runner:
            self._runner.close()

    def wait(self, result):
        async def awaited():
            return await result

        return self._runner.run(awaited()) if self._runner else result

    def create(self, **options):
        create = attrgetter(self.route.method)(self.client)
        return self.wait(create(model="scripted", **self.route.fields, **options))

    def events(self, stream):
        advance = anext if self._runner else next
        while (event := self.wait(advance(stream, None))) is not None:
            yield event.to_dict()

    def read(self, stream, **options):
        """All of a reply, as plain data."""
        reply = self.create(stream=stream, **options)
        return list(self.events(reply)) if stream else reply.to_dict()
