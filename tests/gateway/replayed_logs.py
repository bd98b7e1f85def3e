"""The dialects' routes in this process, on logs that a test writes. There is no Redis and no pipeline."""

import asyncio
import json
from collections import namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

from gateway.api.registry import DIALECTS
from gateway.app import create_app
from gateway.auth import Authenticator
from tests.support.asgi import one_model_directory
from tokenline.errors import NotFound
from tokenline.protocol.events import compact_json
from tokenline.runtime.settings import Settings
from tokenline.runtime.tracing import Tracer

EVENTS_PER_PAGE = 512

Page = namedtuple("Page", "state event_count events dialect_state")


def encode(event):
    return compact_json(event).encode()


def accepted(choices=1, max_tokens=16):
    fields = {"created": 1, "seed": 2, "choices": choices, "prompt_tokens": 3, "max_tokens": max_tokens}
    return encode({"type": "accepted"} | fields)


def token(choice=0, token_id=7, text=" wörd", logprob=-0.25, top_logprobs=None, **fields):
    event = {"type": "token", "choice": choice, "token_id": token_id, "logprob": logprob, "text": text}
    if top_logprobs is not None:
        event["bytes"] = list(text.encode())
        event["top_logprobs"] = [
            {"token_id": index, "logprob": -1.2345678 * index, "bytes": list(f" other{index}".encode())}
            for index in range(top_logprobs)
        ]
    return encode(event | fields)


def done(completion_tokens=1, state="completed"):
    usage = {
        "prompt_tokens": 3,
        "completion_tokens": completion_tokens,
        "total_tokens": 3 + completion_tokens,
    }
    return encode({"type": "done", "state": state, "usage": usage})


def finished_log(length, choices=1, **fields):
    """Each choice has `length` tokens. Equal events are one object, so a long log takes little memory."""
    step = [token(choice, **fields) for choice in range(choices)]
    last_step = [token(choice, finish_reason="length", **fields) for choice in range(choices)]
    return [accepted(choices, length), *step * (length - 1), *last_step, done(length * choices)]


@dataclass
class StoredRequest:
    events: list
    state: str = "completed"
    dialect_state: bytes = b""


class ReplayedSubscription:
    def __init__(self, service, request_id, after):
        self.request_id = request_id
        self.model_name = "model"
        self._service = service
        self._events = service.requests[request_id].events
        self._cursor = min(after, len(self._events) - 1)
        service.num_subscriptions += 1

    async def next_events(self):
        await asyncio.sleep(0)
        while self._cursor == len(self._events):
            await asyncio.sleep(0)
        page = self._events[self._cursor : self._cursor + self._service.events_per_page]
        self._service.num_events_read += len(page)
        self._cursor += len(page)
        return list(enumerate(page, self._cursor - len(page) + 1))

    def pop_keep_alive_due(self):
        return False

    def close(self):
        self._service.num_subscriptions -= 1


@dataclass
class Reply:
    status: int = 0
    headers: dict = field(default_factory=dict)
    size: int = 0
    content: bytearray = field(default_factory=bytearray)

    def json(self):
        return json.loads(self.content)

    def frames(self):
        return [line[6:] for line in self.content.decode().split("\n") if line.startswith("data: ")]


class ReplayedService:
    """Stands for `RequestService`. The requests that are submitted get these logs, and the ids r0, r1, ..."""

    def __init__(self, *logs, events_per_page=EVENTS_PER_PAGE):
        self.settings = Settings(model="model", grpc_port=0)
        self.broker = SimpleNamespace(workers=[])
        self.models = one_model_directory(self.settings)
        self.requests = {f"r{index}": StoredRequest(log) for index, log in enumerate(logs)}
        self.events_per_page = events_per_page
        self.submissions = []
        self.num_events_read = 0
        self.num_subscriptions = 0
        routers = [dialect_routes(self) for dialect_routes in DIALECTS]
        self._app = create_app(routers, Authenticator([], Tracer("gateway", None)), self.settings)

    async def submit(self, submission):
        if submission.last_event_id:
            return await self.subscribe(submission.last_event_id.request_id)
        request_id = f"r{len(self.submissions) % len(self.requests)}"
        self.submissions.append(submission)
        self.requests[request_id].dialect_state = submission.dialect_state.encode()
        return await self.subscribe(request_id)

    async def subscribe(self, request_id, after=0):
        return ReplayedSubscription(self, request_id, after)

    async def renew(self, request_id):
        if request_id not in self.requests:
            raise NotFound("No such request.")
        request = self.requests[request_id]
        return SimpleNamespace(state=request.state, event_count=len(request.events))

    async def read_page(self, request_id, first=1, count=EVENTS_PER_PAGE, with_dialect_state=False):
        await asyncio.sleep(0)
        await self.renew(request_id)
        request = self.requests[request_id]
        events = request.events[first - 1 : first - 1 + min(count, self.events_per_page)]
        self.num_events_read += len(events)
        return Page(request.state, len(request.events), events, request.dialect_state if first == 1 else b"")

    async def cancel(self, request_id):
        pass

    async def erase(self, request_id):
        del self.requests[request_id]

    async def call(self, route, body=None, headers=None, keep=True, on_chunk=None, hang_up=None):
        """`route` is a method and a URL. The client disconnects when the event `hang_up` is set."""
        method, url = route.split()
        path, _, query = url.partition("?")
        content = json.dumps(body).encode() if body else b""
        headers = {"content-length": str(len(content))} | (headers or {})
        scope = {"type": "http", "method": method, "path": path, "query_string": query.encode()}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        unread = [{"type": "http.request", "body": content}]
        reply = Reply()

        async def receive():
            if unread:
                return unread.pop()
            await (hang_up or asyncio.Event()).wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if message["type"] == "http.response.start":
                reply.status = message["status"]
                reply.headers = {name.decode(): value.decode() for name, value in message["headers"]}
                return
            reply.size += len(message["body"])
            if keep:
                reply.content += message["body"]
            if on_chunk:
                await on_chunk(reply)

        await self._app(scope, receive, send)
        return reply
