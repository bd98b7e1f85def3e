import socket

import httpx2
import pytest
from tritonclient import grpc

from tests.support.processes import Stages, accepts, free_port
from tests.support.waiting import wait_until


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
def test_every_address_means_both_families(redis_url, tmp_path):
    port = free_port()
    settings = {"redis_url": redis_url, "broker_address": f"ipc://{tmp_path}/broker", "api_key": "unused"}
    with Stages(tmp_path, host="::", port=port, **settings) as stages:
        stages.start("gateway")
        wait_until(lambda: accepts(port, "::1") and accepts(port + 1, "::1"))
        for host in ("127.0.0.1", "[::1]"):
            assert httpx2.get(f"http://{host}:{port}/health/live", trust_env=False).status_code == 200
            with grpc.InferenceServerClient(f"{host}:{port + 1}") as client:
                assert client.is_server_live()
