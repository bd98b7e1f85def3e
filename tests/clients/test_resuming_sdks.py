"""The official SDKs with a resuming transport, over real connections to a real gateway."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import pytest

from tests.support.cutting_proxy import CuttingProxy
from tests.support.scripted_server import ScriptedServer
from tests.support.sdk_calls import ROUTES, SCRIPT, Sdk
from tokenline.client import retry


def unbroken(sdk, stream, key):
    """The key attaches it to the request that was broken, so that ids and times are equal too."""
    return sdk.read(stream, extra_headers={"idempotency-key": key})


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_is_whole_after_cuts_on_the_wire(scripted_server, monkeypatch, route, is_async):
    monkeypatch.setattr(retry, "_FIRST_DELAY_SECONDS", 0)
    scripted_server.script(SCRIPT)
    rng = random.Random(f"{route} {is_async}")
    with CuttingProxy(scripted_server.settings["port"]) as proxy, Sdk(route, proxy.url, is_async) as sdk:
        for stream in (True, False):
            sdk.read(stream)
            # Keep-alives and chunk headers vary, and an SDK need not read the very end.
            size = proxy.reply_size * 3 // 4
            for first_cut in (0, 40, *rng.sample(range(size), 3)):
                proxy.requests.clear()
                num_cuts = proxy.num_cuts
                proxy.cuts.extend((cut, rng.random() < 0.5) for cut in (first_cut, rng.randrange(400)))
                reply = sdk.read(stream)
                assert proxy.num_cuts == num_cuts + 2
                (key,) = set(re.findall(r"idempotency-key: (\w+)", proxy.requests.decode()))
                assert reply == unbroken(sdk, stream, key)


def test_a_retrieved_stream_is_whole_after_a_cut(scripted_server):
    scripted_server.script(SCRIPT)
    with CuttingProxy(scripted_server.settings["port"]) as proxy, Sdk("responses", proxy.url, False) as sdk:
        whole = sdk.read(stream=True)
        proxy.cuts.append((proxy.reply_size // 2, False))
        stream = sdk.client.responses.retrieve(whole[0]["response"]["id"], stream=True, starting_after=2)
        assert list(sdk.events(stream)) == whole[3:]
        assert proxy.num_cuts == 1


@pytest.mark.slow
def test_every_reply_is_whole_after_the_gateway_is_killed(tmp_path):
    cases = list(product(ROUTES, [False, True], [True, False]))
    with ScriptedServer(tmp_path, served_model_name="scripted") as server, ExitStack() as stack:
        server.script(SCRIPT)
        sdks = [stack.enter_context(Sdk(route, server.url, is_async)) for route, is_async, _ in cases]
        keys = [f"key {index}" for index in range(len(cases))]
        streams = [stream for _, _, stream in cases]
        with ThreadPoolExecutor(len(cases)) as pool, server.steps.held():
            replies = pool.map(unbroken, sdks, streams, keys)
            server.wait_for_sequences(len(cases))
            for _ in range(2):
                server.steps.allow(4)
                server.signal(server.pid("gateway"))
                server.wait_until_whole()
        for case, reply, expected in zip(cases, replies, map(unbroken, sdks, streams, keys), strict=True):
            assert reply == expected, case


def test_the_transports_import_no_model_library():
    code = "import sys; from tokenline import AsyncResumingTransport, ResumingTransport; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "tokenline.client.transports" in modules
    assert not {"torch", "transformers", "numpy", "redis", "openai", "anthropic"} & set(modules.split())
