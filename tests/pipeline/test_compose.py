"""Runs each service's own command and environment, with only addresses and the model changed."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.support.processes import clean_environment, free_port
from tokenline import Client
from tokenline.supervisor.child import die_with_parent


def test_the_services_of_the_compose_file_make_a_server(tiny_model, redis_url, tmp_path):
    services = yaml.safe_load((Path(__file__).parents[2] / "compose.yaml").read_text())["services"]
    assert all(
        port.startswith("127.0.0.1:") for service in services.values() for port in service.get("ports", [])
    )
    del services["redis"]
    port = free_port()
    local = {
        "${TOKENLINE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}": str(tiny_model),
        "${HF_TOKEN:-}": "",
        "redis://redis:6379": redis_url,
        "ipc:///run/tokenline/broker.sock": f"ipc://{tmp_path}/broker.sock",
        "0.0.0.0": "127.0.0.1",
        "python": sys.executable,
    }
    with ExitStack() as stack:
        for service in services.values():
            environment = {name: local[value] for name, value in service["environment"].items()}
            process = subprocess.Popen(
                [local.get(word, word) for word in service["command"]],
                env=clean_environment(TOKENLINE_PORT=str(port), TOKENLINE_GRPC_PORT="0", **environment),
                cwd=tmp_path,
                preexec_fn=die_with_parent(),
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
        log = list(Client(f"http://127.0.0.1:{port}").stream(prompt="Hi", max_tokens=3, ignore_eos=True))
    assert [event["type"] for event in log] == ["accepted", "token", "token", "token", "done"]
