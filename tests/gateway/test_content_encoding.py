"""A compressed body is decoded in pieces, within the limits and budgets of a plain one."""

import asyncio
import gzip
import json
import random
import zlib

import pytest
from fastapi import Request

from gateway.http.reading import read_raw_body
from gateway.middleware.content_encoding import ContentEncodingMiddleware
from gateway.middleware.throttle import ThrottleMiddleware
from gateway.turns import LARGE_BYTES, has_large_body
from tokenline.errors import InvalidRequest, RequestTooLarge
from tokenline.schemas.limits import MAX_BODY_BYTES, MAX_GZIP_MEMBERS

ENCODERS = {
    "gzip": ("gzip", gzip.compress),
    "two members": ("GZIP", lambda body: gzip.compress(body[:5]) + gzip.compress(body[5:])),
    "deflate": ("deflate", zlib.compress),
    "raw deflate": ("deflate", lambda body: zlib.compress(body, wbits=-15)),
    "identity": ("identity", bytes),
    "a charset": ("UTF-8", bytes),
    "a list": ("identity, gzip", gzip.compress),
}
TEXT_TENSOR = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi"]}


class Post:
    def __init__(self, encoding, encoded, chunk_size=1 << 18):
        self._scope = {
            "type": "http",
            "method": "POST",
            "headers": [(b"content-encoding", encoding.encode())],
        }
        self._chunks = [encoded[start : start + chunk_size] for start in range(0, len(encoded), chunk_size)]
        self.bytes_per_turn = [0]

    def run(self):
        async def count_turns():
            while True:
                self.bytes_per_turn.append(0)
                await asyncio.sleep(0)

        async def post():
            counting = asyncio.create_task(count_turns())
            await ContentEncodingMiddleware(ThrottleMiddleware(self._route))(self._scope, self._receive, None)
            counting.cancel()

        asyncio.run(post())
        return self

    async def _receive(self):
        chunk = self._chunks.pop(0) if self._chunks else b""
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def _route(self, scope, receive, send):
        async def counted():
            message = await receive()
            self.bytes_per_turn[-1] += len(message["body"])
            return message

        self.body = await read_raw_body(Request(scope, counted))
        self.was_budgeted_as_large = has_large_body.get()


@pytest.mark.parametrize("name", ENCODERS)
def test_the_body_does_not_depend_on_where_it_is_cut(name):
    encoding, encode = ENCODERS[name]
    rng = random.Random(0)
    for body in (
        b"",
        rng.randbytes(200),
        rng.randbytes(100_000),
        bytes(LARGE_BYTES),
        bytes(2 * LARGE_BYTES + 1),
    ):
        encoded = encode(body)
        for chunk_size in (1 + len(encoded) // 300, 1 + len(encoded) // 2, 1 << 18):
            assert Post(encoding, encoded, chunk_size).run().body == body


def test_a_small_body_that_grows_is_decoded_over_many_turns_and_budgeted_as_large():
    post = Post("gzip", gzip.compress(bytes(MAX_BODY_BYTES))).run()
    assert len(post.body) == MAX_BODY_BYTES and post.was_budgeted_as_large
    assert max(post.bytes_per_turn) <= LARGE_BYTES


def test_decoding_stops_at_the_limit():
    post = Post("gzip", gzip.compress(bytes(4 * MAX_BODY_BYTES), 1))
    with pytest.raises(RequestTooLarge):
        post.run()
    assert sum(post.bytes_per_turn) <= MAX_BODY_BYTES + LARGE_BYTES


def test_a_body_that_decodes_to_nothing_is_limited_too():
    empty_block = b"\x00\x00\x00\xff\xff"
    with pytest.raises(RequestTooLarge):
        Post("deflate", empty_block * (MAX_BODY_BYTES // 4)).run()


@pytest.mark.parametrize(
    ("encoding", "encoded", "said"),
    [
        ("gzip", b"{}", "not valid gzip"),
        ("gzip", b"\x1f", "cut short"),
        ("gzip", gzip.compress(b"{}")[:-1], "cut short"),
        ("gzip", gzip.compress(b"{}")[:-8] + bytes(8), "incorrect data check"),
        ("gzip", gzip.compress(b"") * (MAX_GZIP_MEMBERS + 1), f"{MAX_GZIP_MEMBERS} members"),
        ("deflate", zlib.compress(b"{}") + b"x", "after its end"),
        ("br", b"{}", "`br` is not supported"),
        ("gzip, gzip", b"{}", "not supported"),
    ],
    ids=range(8),
)
def test_a_body_that_cannot_be_decoded_is_refused(encoding, encoded, said):
    with pytest.raises(InvalidRequest, match=said):
        Post(encoding, encoded).run()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "Hi", "stream": True}),
        ("/v1/responses", {"input": "Hi"}),
        ("/generate", {"inputs": "Hi"}),
        ("/v2/models/ensemble/infer", {"inputs": [TEXT_TENSOR]}),
    ],
)
def test_every_dialect_takes_gzip(scripted_server, route, body):
    scripted_server.script("§")
    encoded = gzip.compress(json.dumps(body).encode())
    response = scripted_server.http.post(route, content=encoded, headers={"content-encoding": "gzip"})
    assert response.status_code == 200 and ("§" in response.text or "\\u00a7" in response.text)


def test_a_refusal_has_the_dialects_form(scripted_server):
    headers = {"content-encoding": "zstd"}
    response = scripted_server.http.post("/v2/models/ensemble/infer", content=b"{}", headers=headers)
    assert response.status_code == 400 and response.json()["error"].startswith("Content-Encoding `zstd`")


@pytest.mark.parametrize("encoding", ["gzip", "br"])
def test_the_header_does_not_break_a_call_with_no_body(scripted_server, encoding):
    http, headers = scripted_server.http, {"content-encoding": encoding}
    path = f"/v1/requests/{scripted_server.client.submit(prompt='Hi')}"
    assert '"state":"completed"' in http.get(f"{path}/events", headers=headers).text
    assert http.get(path, headers=headers).json()["state"] == "completed"
    assert http.post(f"{path}/cancel", headers=headers).json()["state"] == "completed"
