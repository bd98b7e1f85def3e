"""The examples in docs/ run as written."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from tests.support.model_servers import ADMIN_KEY, write_version
from tests.support.processes import ROOT, Server, ToyServer, clean_environment, free_port
from tokenline.runtime.settings import Settings
from tokenline.supervisor.private_redis import find_server

DOCS = ROOT / "docs"


def examples(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_redis_and_client_examples_run(tmp_path):
    port = free_port()
    redis = Path(find_server())
    with ToyServer(tmp_path, redis_port=port) as server:
        environment = clean_environment(REDIS_URL=f"redis://127.0.0.1:{port}", TOKENLINE_URL=server.url)
        environment["PATH"] += f":{redis.parent}"

        def run(language, code):
            code = code.replace("redis-cli", redis.name.replace("server", "cli"))
            command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

        shell, one_request, consumer_group = (run(*example) for example in examples("redis.md"))
        client, _ = (run(*example) for example in examples("client.md") if example[0] == "python")
    assert '"type":"accepted"' in shell
    assert "'state': 'completed'" in one_request
    assert "greeting completed" in consumer_group and len(consumer_group.splitlines()) == 2
    assert "completed" in client


@pytest.mark.slow
def test_the_rollout_loop_samples_from_each_version_that_it_pushes(tmp_path):
    model = write_version(tmp_path / "policy", 0)
    (code,) = [code for language, code in examples("several-models.md") if language == "python"]
    with Server(tmp_path, model=model, served_model_name="policy", admin_key=ADMIN_KEY) as server:
        environment = clean_environment(TOKENLINE_URL=server.url, CHECKPOINT=str(model), ADMIN_KEY=ADMIN_KEY)
        output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    sampled, pushed = zip(*(line.split(" -> ") for line in output.splitlines()), strict=True)
    assert sampled[1:] == pushed[:-1] and len({*sampled, *pushed}) == 4


def test_every_setting_is_documented():
    documented = set(re.findall(r"`--([a-z-]+)", (DOCS / "running.md").read_text()))
    assert {setting.name.replace("_", "-") for setting in fields(Settings)} <= documented
