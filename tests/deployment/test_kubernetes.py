"""Builds the manifests, and gives each container's command line and variables to the real parser."""

import argparse
import subprocess
from importlib.util import find_spec

import pytest
import yaml

from tests.support.processes import ROOT
from tests.support.programs import program
from tokenline.runtime.settings import add_flags, read_settings
from tokenline.runtime.sockets import check_broker_address

pytestmark = pytest.mark.slow
SECRET = {"TOKENLINE_CLUSTER_SECRET": "s" * 32, "TOKENLINE_API_KEY": "key"}


def build_manifests(overlay):
    """By kind and name."""
    text = subprocess.check_output([program("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / overlay])
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in yaml.safe_load_all(text)
    }


def parse_stage_flags(arguments):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    parser.add_argument("--alive-file")
    parser.add_argument("--ready-file")
    return parser.parse_args(arguments)


def environment_of(container, manifests):
    config_map = manifests["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]
    overrides = {variable["name"]: variable["value"] for variable in container["env"]}
    return config_map["data"] | SECRET | overrides


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_every_stage_gets_settings_that_it_accepts(overlay):
    manifests = build_manifests(overlay)
    settings = {}
    for role in ("gateway", "broker", "tokenizer", "worker", "detokenizer"):
        pod = manifests["Deployment", role]["spec"]["template"]
        (container,) = pod["spec"]["containers"]
        _, _, module, *arguments = container["command"] + container.get("args", [])
        flags = parse_stage_flags(arguments)
        settings[role] = read_settings(flags, environment_of(container, manifests))
        check_broker_address(settings[role])
        assert find_spec(f"{module}.__main__") and container["image"].startswith("tokenline:0.")
        assert flags.alive_file in container["livenessProbe"]["exec"]["command"][-1]
        assert flags.ready_file in container["readinessProbe"]["exec"]["command"][-1]
        assert pod["spec"]["enableServiceLinks"] is False
        num_gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu", 1)
        assert num_gpus == settings[role].tensor_parallel
        if service := manifests.get(("Service", role)):
            assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    broker_port = manifests["Service", "broker"]["spec"]["ports"][0]["port"]
    assert settings["worker"].broker_address == f"tcp://broker:{broker_port}"
    has_autoscaler = ("HorizontalPodAutoscaler", "worker") in manifests
    assert has_autoscaler == (settings["worker"].device == "cuda")
