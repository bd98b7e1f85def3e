import asyncio

import pytest
import uvicorn

from gateway.http.head_limit import HeadLimitProtocol

START = b"POST / HTTP/1.1\r\nhost: x\r\n"


async def read_all_and_answer(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 200, "headers": [(b"connection", b"close")]})
    await send({"type": "http.response.body"})


async def exchange(request):
    config = uvicorn.Config(read_all_and_answer, log_config=None)
    state = uvicorn.server.ServerState()
    loop = asyncio.get_running_loop()
    async with await loop.create_server(lambda: HeadLimitProtocol(config, state, {}), "127.0.0.1") as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(request)
        response = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        return response


@pytest.mark.parametrize("start", [START + b"cookie: ", b"GET /"], ids=["header", "url"])
def test_a_head_that_does_not_end_is_refused(start):
    response = asyncio.run(exchange(start.ljust(65_537, b"a")))
    assert b" 400 " in response and b"65536 bytes" in response


def test_a_body_does_not_count():
    head = START + b"cookie: " + b"a" * 60_000 + b"\r\ncontent-length: 1000000\r\n\r\n"
    assert b" 200 " in asyncio.run(exchange(head + bytes(1_000_000)))
