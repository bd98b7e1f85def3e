"""An offer of another protocol is declined, and its request is answered over HTTP/1.1."""

import asyncio
import json
import re
import shutil
import subprocess
from unittest.mock import Mock

import pytest
import uvicorn

from gateway.http.head_limit import HeadLimitProtocol

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
SIZED = b"POST /a?q HTTP/1.1\r\n" + OFFER + b"Content-Length: 5\r\n\r\nfirst"
CHUNKED = (
    b"POST /b HTTP/1.1\r\n" + OFFER + b"Transfer-Encoding: chunked\r\n\r\n3\r\nsec\r\n3\r\nond\r\n0\r\n\r\n"
)
NO_BODY = b"GET /c HTTP/1.1\r\n" + OFFER + b"\r\n"
LAST = b"POST /d HTTP/1.1\r\nConnection: close, upgrade\r\nUpgrade: h2c\r\nContent-Length: 4\r\n\r\nlast"

JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Post {
  public static void main(String[] args) throws Exception {
    var client = HttpClient.newBuilder().proxy(HttpClient.Builder.NO_PROXY).build();
    var body = HttpRequest.BodyPublishers.ofString(args[1]);
    var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
    System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
  }
}
"""


async def echo(scope, receive, send):
    body = b""
    while True:
        message = await receive()
        body += message["body"]
        if not message["more_body"]:
            break
    await send({"type": "http.response.start", "status": 200})
    await send(
        {
            "type": "http.response.body",
            "body": b"<%s %s %s>" % (scope["raw_path"], scope["query_string"], body),
        }
    )


async def replies_to(reads):
    closed = asyncio.Event()
    transport = Mock(close=closed.set, is_closing=closed.is_set, get_extra_info=lambda *_: None)
    config = uvicorn.Config(echo, log_config=None, ws="none")
    protocol = HeadLimitProtocol(config, uvicorn.server.ServerState(), {})
    protocol.connection_made(transport)
    for data in reads:
        protocol.data_received(data)
    await asyncio.wait_for(closed.wait(), 30)
    return re.findall(rb"<(.*?)>", b"".join(call.args[0] for call in transport.write.call_args_list))


def test_bodies_are_whole_wherever_the_reads_end():
    requests = SIZED + CHUNKED + NO_BODY + LAST

    async def check_every_cut():
        for cut in range(len(requests)):
            replies = await replies_to([requests[:cut], requests[cut:]])
            assert replies == [b"/a q first", b"/b  second", b"/c  ", b"/d  last"], cut

    asyncio.run(check_every_cut())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_default_client(scripted_server, tmp_path):
    scripted_server.script("Yes")
    (tmp_path / "Post.java").write_text(JAVA_CLIENT)
    command = ["java", tmp_path / "Post.java", f"{scripted_server.url}/v1/completions", '{"prompt": "Hi"}']
    output = subprocess.run(command, capture_output=True, check=True, timeout=100).stdout
    assert json.loads(output)["choices"][0]["text"] == "Yes"
