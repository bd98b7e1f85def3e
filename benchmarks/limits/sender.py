"""Sends a request by its route's transport, and follows it to its end. Large replies are not parsed."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import grpc
import numpy
import redis.asyncio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from benchmarks.limits.dialects import Fields, Route
from benchmarks.limits.outcomes import ENDED, FAILED, Outcome, error_message
from benchmarks.limits.server import LOAD_KEY, LimitsServer
from tokenline.errors import ErrorRecord

POLL_SECONDS = 0.02
# What the last event of a whole stream has. Triton's has nothing of its own.
_LAST_EVENT_MARKS = {
    "chat": b"[DONE]",
    "completions": b"[DONE]",
    "responses": b'"usage":{',
    "messages": b'"message_stop"',
    "tgi": b'"finish_reason"',
    "triton-generate": b'"model_name"',
    "native": b'"state":"completed"',
}
_DATA_PREFIX = b"\ndata: "


@dataclass(frozen=True)
class Sender:
    http: aiohttp.ClientSession
    triton: service_pb2_grpc.GRPCInferenceServiceStub
    redis: redis.asyncio.Redis
    key: str = LOAD_KEY

    def with_key(self, key: str) -> "Sender":
        return replace(self, key=key)

    async def send(self, route: Route, fields: Fields) -> Outcome:
        if route.dialect == "triton-grpc":
            return await self._send_by_grpc(route, fields)
        path, body = route.encode_json(fields)
        if route.dialect == "inbox":
            return await self._send_to_inbox(body)
        async with self.request("POST", path, body, is_gzip="gzip_members" in fields) as response:
            outcome = await read_outcome(route, response)
        if route.dialect == "native" and outcome.status == ENDED:
            return await self._follow_native(route, outcome.request_id)
        return outcome

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        last_event_id: str = "",
        is_gzip: bool = False,
    ) -> Any:
        headers = {"authorization": f"Bearer {self.key}"}
        if last_event_id:
            headers["last-event-id"] = last_event_id
        if is_gzip:
            headers["content-encoding"] = "gzip"
        return self.http.request(method, path, data=body, headers=headers)

    async def call(self, method: str, path: str) -> None:
        """For a call that must succeed."""
        async with self.request(method, path) as response:
            response.raise_for_status()
            async for _ in response.content.iter_any():
                pass

    async def wait_for_state(self, request_id: str, *states: str) -> None:
        """Asks Redis, since a GET would count as a reader."""
        while await self.redis.hget(f"tokenline:request:{request_id}", "state") not in states:
            await asyncio.sleep(POLL_SECONDS)

    async def _follow_native(self, route: Route, request_id: str) -> Outcome:
        if route.streamed:
            async with self.request("GET", f"/v1/requests/{request_id}/events") as response:
                return await read_outcome(route, response)
        outcome = await self._wait_for_last_event(request_id)
        await self.call("GET", f"/v1/requests/{request_id}")
        return outcome

    async def _send_to_inbox(self, body: bytes) -> Outcome:
        request_id = secrets.token_hex(8)
        await self.redis.xadd("tokenline:requests", {"id": request_id, "request": body})
        return await self._wait_for_last_event(request_id)

    async def _wait_for_last_event(self, request_id: str) -> Outcome:
        await self.wait_for_state(request_id, "completed", "failed", "cancelled")
        ((entry_id, entry),) = await self.redis.xrevrange(f"tokenline:events:{request_id}", count=1)
        event = json.loads(entry["data"])
        if event["type"] == "done":
            return Outcome(ENDED if event["state"] == "completed" else FAILED, event["state"], request_id)
        error = ErrorRecord(**event["error"]).to_error()
        was_accepted = entry_id != "1-0"
        return Outcome(FAILED if was_accepted else error.status, error.message, request_id)

    async def _send_by_grpc(self, route: Route, fields: Fields) -> Outcome:
        message = _grpc_message(route, fields)
        metadata = [("authorization", f"Bearer {self.key}"), ("triton_grpc_error", "true")]
        last = None
        try:
            if route.streamed:
                async for response in self.triton.ModelStreamInfer(iter([message]), metadata=metadata):
                    last = response.infer_response
            else:
                last = await self.triton.ModelInfer(message, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            return Outcome(FAILED if last else _http_status(error), error.details() or "")
        if last and last.parameters["triton_final_response"].bool_param:
            return Outcome(ENDED)
        return Outcome(FAILED, "The stream has no final response.")


@asynccontextmanager
async def connect(server: LimitsServer) -> AsyncIterator[Sender]:
    connector = aiohttp.TCPConnector(limit=0)
    grpc_address = f"127.0.0.1:{server.settings['grpc_port']}"
    async with (
        aiohttp.ClientSession(server.url, connector=connector, timeout=aiohttp.ClientTimeout()) as http,
        grpc.aio.insecure_channel(grpc_address, [("grpc.max_receive_message_length", -1)]) as channel,
        redis.asyncio.from_url(
            server.redis_url, decode_responses=True, protocol=2, socket_timeout=None
        ) as store,
    ):
        yield Sender(http, service_pb2_grpc.GRPCInferenceServiceStub(channel), store)


async def read_outcome(route: Route, response: aiohttp.ClientResponse) -> Outcome:
    request_id = response.headers.get("x-request-id", "")
    if not response.ok:
        is_tgi_refusal = route.dialect.startswith("tgi") and response.status == 422
        message = error_message(await response.json(content_type=None)) or ""
        return Outcome(400 if is_tgi_refusal else response.status, message, request_id)
    if response.content_type != "text/event-stream":
        last_chunk = b""
        async for chunk in response.content.iter_any():
            last_chunk = chunk
        is_whole = last_chunk.endswith((b"}", b"]"))
        return Outcome(ENDED, "", request_id) if is_whole else Outcome(FAILED, "The body is cut.", request_id)
    data = await _read_last_data(response)
    if data.startswith(b"{") and (message := error_message(json.loads(data))):
        return Outcome(FAILED, message, request_id)
    if _LAST_EVENT_MARKS[route.dialect] not in data:
        return Outcome(FAILED, f"The stream ends with {data[:200]!r}.", request_id)
    return Outcome(ENDED, "", request_id)


async def _read_last_data(response: aiohttp.ClientResponse) -> bytes:
    tail = bytearray(b"\n")
    async for chunk in response.content.iter_any():
        searched = max(0, len(tail) - len(_DATA_PREFIX))
        tail += chunk
        del tail[: max(0, tail.rfind(_DATA_PREFIX, searched))]
    return bytes(tail).removeprefix(_DATA_PREFIX).partition(b"\n")[0]


def _grpc_message(route: Route, fields: Fields) -> Any:
    own_fields = dict(fields)
    body_bytes = own_fields.pop("body_bytes", 0)
    path, body = route.write(own_fields, route.streamed)
    message = service_pb2.ModelInferRequest(model_name=path.split("/")[3])
    for tensor in body["inputs"]:
        message.inputs.add(name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"])
        array = numpy.array(tensor["data"], triton_to_np_dtype(tensor["datatype"]))
        raw = serialize_byte_tensor(array).item() if tensor["datatype"] == "BYTES" else array.tobytes()
        message.raw_input_contents.append(raw)
    # More than once, since the padding's length takes bytes too.
    while body_bytes and (missing := body_bytes - message.ByteSize()):
        padding = message.parameters["padding"]
        padding.string_param = " " * (len(padding.string_param) + missing)
    return message


def _http_status(error: grpc.aio.AioRpcError) -> int:
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return 413 if "larger than max" in (error.details() or "") else 429
    return 400 if error.code() == grpc.StatusCode.INVALID_ARGUMENT else FAILED
