"""Builds the manifests, and gives each container's command line and variables to the real parser."""

import argparse
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from tests.support.programs import program
from tokenline.runtime.settings import add_flags, read_settings
from tokenline.runtime.sockets import check_broker_address

ROOT = Path(__file__).parents[2]
SECRET = {"TOKENLINE_CLUSTER_SECRET": "s" * 32, "TOKENLINE_API_KEY": "key"}


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_every_stage_gets_settings_that_it_accepts(overlay):
    text = subprocess.check_output([program("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / overlay])
    objects = {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text)}
    parser, settings = argparse.ArgumentParser(), {}
    add_flags(parser)
    parser.add_argument("--alive-file")
    parser.add_argument("--ready-file")
    for name in ("gateway", "broker", "tokenizer", "worker", "detokenizer"):
        template = objects["Deployment", name]["spec"]["template"]
        (container,) = template["spec"]["containers"]
        _, _, module, *arguments = container["command"] + container.get("args", [])
        variables = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"] | SECRET
        flags = parser.parse_args(arguments)
        settings[name] = read_settings(
            flags, variables | {one["name"]: one["value"] for one in container["env"]}
        )
        check_broker_address(settings[name])
        assert find_spec(f"{module}.__main__") and container["image"].startswith("tokenline:0.")
        assert flags.alive_file in container["livenessProbe"]["exec"]["command"][-1]
        assert flags.ready_file in container["readinessProbe"]["exec"]["command"][-1]
        assert template["spec"]["enableServiceLinks"] is False
        assert (
            container["resources"].get("limits", {}).get("nvidia.com/gpu", 1)
            == settings[name].tensor_parallel
        )
        if service := objects.get(("Service", name)):
            assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert (
        settings["worker"].broker_address
        == f"tcp://broker:{objects['Service', 'broker']['spec']['ports'][0]['port']}"
    )
    assert (("HorizontalPodAutoscaler", "worker") in objects) == (settings["worker"].device == "cuda")
