"""Builds the manifests, and gives each container's command line and variables to the real parser."""

import argparse
import shutil
import subprocess
from importlib.util import find_spec

import pytest
import yaml

from tests.support.processes import ROOT
from tests.support.programs import program
from tokenline.runtime.setting_values import byte_size
from tokenline.runtime.settings import Settings, add_flags, read_settings
from tokenline.runtime.sockets import check_broker_address

pytestmark = pytest.mark.slow
ROLES = ("gateway", "broker", "tokenizer", "worker", "detokenizer")
SECRET = {"TOKENLINE_CLUSTER_SECRET": "s" * 32, "TOKENLINE_API_KEY": "key"}


def build_manifests(overlay, folder=ROOT / "deploy/kubernetes"):
    """By kind and name."""
    text = subprocess.check_output([program("kubectl"), "kustomize", folder / overlay])
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in yaml.safe_load_all(text)
    }


def pod_spec(manifests, kind, name):
    return manifests[kind, name]["spec"]["template"]["spec"]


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


@pytest.mark.parametrize("overlay", ["base", "gpu", "admin"])
def test_every_stage_gets_settings_that_it_accepts(overlay):
    manifests = build_manifests(overlay)
    settings = {}
    for role in ROLES:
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
        # The probes' files and large replies go to /tmp.
        assert not container["securityContext"].get("readOnlyRootFilesystem")
        num_gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu", 1)
        assert num_gpus == settings[role].tensor_parallel
        if service := manifests.get(("Service", role)):
            assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert manifests["Service", "broker"]["spec"]["publishNotReadyAddresses"]
    broker_port = manifests["Service", "broker"]["spec"]["ports"][0]["port"]
    assert settings["worker"].broker_address == f"tcp://broker:{broker_port}"
    has_autoscaler = ("HorizontalPodAutoscaler", "worker") in manifests
    assert has_autoscaler == (settings["worker"].device == "cuda")


@pytest.mark.parametrize("edited", ["base", "gpu"])
def test_every_stage_follows_a_new_image(edited, tmp_path):
    folder = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    path = folder / edited / "kustomization.yaml"
    image = {"name": "tokenline", "newName": "registry.example:5000/team/server", "newTag": "2.0"}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"images": [image]}))
    manifests = build_manifests("gpu", folder)
    images = {role: pod_spec(manifests, "Deployment", role)["containers"][0]["image"] for role in ROLES}
    expected = "registry.example:5000/team/server:2.0"
    assert images == dict.fromkeys(ROLES, expected) | {"worker": f"{expected}-cuda"}


@pytest.mark.parametrize("overlay", ["base", "gpu"])
def test_a_restarted_worker_finds_its_weights_and_its_blocks(overlay):
    pod = pod_spec(build_manifests(overlay), "Deployment", "worker")
    volumes = {volume["name"]: volume["emptyDir"] for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounts == {str(Settings().kv_cache_dir): {"medium": "Memory"}, "/models": {}}


def test_a_gateway_has_time_to_drain():
    pod = pod_spec(build_manifests("base"), "Deployment", "gateway")
    _, seconds_before_sigterm = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] >= int(seconds_before_sigterm) + Settings().drain_timeout + 5


def test_redis_fits_its_container_while_it_rewrites_its_file():
    (container,) = pod_spec(build_manifests("base"), "StatefulSet", "redis")["containers"]
    options = dict(zip(container["args"][::2], container["args"][1::2], strict=True))
    # To Redis, "gb" is 2**30 bytes.
    max_memory = byte_size(options["--maxmemory"].replace("gb", "GiB"))
    assert 2 * max_memory <= byte_size(container["resources"]["limits"]["memory"])
    assert options["--maxmemory-policy"] == "noeviction" and options["--lazyfree-lazy-expire"] == "yes"
