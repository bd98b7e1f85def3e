"""Real stages whose model or arithmetic changes under running requests."""

import json
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from gpu_workers.backends.cpu.paths import SHARED_NUMERICS, numerics_of
from tests.support import hashed_models
from tests.support.engines import EVERY_CPU_PATH
from tests.support.ports import free_port
from tests.support.processes import GATED_WORKER, TOY_WORKER, GatedServer, RedisServer, Stages
from tests.support.waiting import wait_until
from tokenline import Client, errors
from tokenline.runtime.fingerprints import format_1_fingerprint
from tokenline.runtime.model_files import ModelFiles

HTTP = httpx2.Client(timeout=90)
BODY = {"prompt": "Hi", "max_tokens": 40, "ignore_eos": True, "seed": 1}
# As large as this, a file is mostly not among its sampled pages.
PADDING_BYTES = 8 << 20


def write_model(folder):
    path = hashed_models.write_model(folder, "llama") / "model.safetensors"
    header, body = read_safetensors(path)
    text = json.dumps(header | {"__metadata__": {"padding": " " * PADDING_BYTES}}).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)
    return folder


def read_safetensors(path):
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def change_one_small_tensor(folder):
    path, files = folder / "model.safetensors", ModelFiles(str(folder))
    sampled = format_1_fingerprint(files, "")
    header, body = read_safetensors(path)
    with path.open("r+b") as file:
        file.seek(header["model.layers.0.input_layernorm.weight"]["data_offsets"][0] - len(body), 2)
        file.write(b"\0\0")
    assert format_1_fingerprint(files, "") == sampled


def submit_and_hold(client, steps):
    steps.hold()
    request_id = client.submit(**BODY)
    steps.allow(8)
    wait_until(lambda: client.get(request_id)["usage"]["completion_tokens"] >= 8)
    return request_id


@pytest.mark.slow
def test_a_restart_with_one_small_tensor_changed_ends_the_request(tmp_path):
    model = write_model(tmp_path / "model")
    with GatedServer(tmp_path, model=model, backend="cpu-portable") as server:
        (before,) = server.stages("worker")
        request_id = submit_and_hold(server.client, server.steps)
        change_one_small_tensor(model)
        server.signal(before["pid"])
        with pytest.raises(errors.ModelChanged):
            list(server.client.events(request_id))
        server.wait_until_whole()
        (after,) = server.stages("worker")
    assert before["numerics"] == after["numerics"] == SHARED_NUMERICS
    assert before["fingerprint"] != after["fingerprint"]


@pytest.fixture(scope="module")
def shared_stages(tmp_path_factory):
    """All but a worker."""
    folder = tmp_path_factory.mktemp("changes")
    with RedisServer(folder) as redis:
        settings = {"redis_url": redis.url, "broker_address": f"tcp://127.0.0.1:{free_port()}"}
        settings |= {"cluster_secret": "0123456789abcdef" * 4, "port": free_port(), "grpc_port": 0}
        with Stages(folder, model=write_model(folder / "model"), **settings) as stages:
            for module in ("broker", "gateway", "tokenizer_workers", "detokenizer"):
                stages.start(module)
            stages.redis = redis.client
            yield stages


def missing(url):
    try:
        return HTTP.get(f"{url}/health").json().get("missing", [])
    except httpx2.TransportError:
        return None


def stop(stages, name):
    stages.processes[name].terminate()
    stages.processes[name].wait()


@pytest.fixture
def stages(shared_stages):
    wait_until(lambda: missing(shared_stages.url) == ["worker"])
    before = set(shared_stages.processes)
    yield shared_stages
    shared_stages.steps.release()
    for name in set(shared_stages.processes) - before:
        stop(shared_stages, name)
        del shared_stages.processes[name]


def test_a_stream_that_has_to_move_says_so_and_every_reader_goes_on(stages):
    stages.start(TOY_WORKER, "worker", backend="cpu-avx2")
    stages.wait_until_ready()
    client = Client(stages.url)
    unbroken = list(client.events(client.submit(**BODY)))
    request_id = submit_and_hold(client, stages.steps)
    stop(stages, "worker")
    stages.start(TOY_WORKER, "worker", backend="cpu-portable")
    stages.steps.release()
    log = list(client.events(request_id))
    assert log[9].pop("numerics_changed") == {"from": "toy-cpu-avx2", "to": "toy-cpu-portable"}
    assert log[1:] == unbroken[1:]
    assert "goes on with the numerics toy-cpu-portable" in stages.log("broker")


def test_a_stream_moves_between_cpu_paths_with_its_bits_and_its_fingerprint(stages):
    fastest = next(path for path in EVERY_CPU_PATH if numerics_of(path) == SHARED_NUMERICS)
    stages.start(GATED_WORKER, "first", backend=f"cpu-{fastest}", threads=1)
    stages.wait_until_ready()
    client = Client(stages.url)
    unbroken = list(client.events(client.submit(**BODY)))
    request_id = submit_and_hold(client, stages.steps)
    stop(stages, "first")
    stages.start(GATED_WORKER, "second", backend="cpu-portable", threads=1)
    stages.steps.release()
    assert list(client.events(request_id))[1:] == unbroken[1:]
    reply = HTTP.post(f"{stages.url}/v1/completions", json=BODY).json()
    assert reply["system_fingerprint"] == unbroken[0]["fingerprint"]


def start_gateway(stages, model):
    port = free_port()
    stages.start("gateway", "second", model=model, port=port)
    url = f"http://127.0.0.1:{port}"
    wait_until(lambda: missing(url) == ["worker"])
    return url


def generate_before_a_worker_starts(stages, url):
    """So the gateway takes the request without knowing what the workers will run."""
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(HTTP.post, f"{url}/v1/completions", json=BODY)
        wait_until(lambda: stages.redis.zcard("tokenline:active:interactive"))
        stages.start(TOY_WORKER, "worker")
    return reply.result().json()


@pytest.mark.parametrize("kind", ["fine-tuned", pytest.param("absent", marks=pytest.mark.slow)])
def test_a_gateway_for_another_model_never_answers(stages, tmp_path, kind):
    model = tmp_path / "other"
    if kind == "fine-tuned":
        change_one_small_tensor(shutil.copytree(stages.settings["model"], model))
    url = start_gateway(stages, model)
    error = generate_before_a_worker_starts(stages, url)["error"]
    assert error["code"] == "model_changed" and f"is for {model}" in error["message"]
    wait_until(lambda: missing(url) == ["model"])
    for route, body in [("/v1/completions", BODY), ("/tokenize", {"prompt": "Hi"})]:
        reply = HTTP.post(url + route, json=body)
        assert reply.status_code == 503 and "Give every stage the same model" in reply.text
    assert Client(stages.url).generate(**BODY)["state"] == "completed"


def test_a_gateway_with_the_same_model_under_another_path_answers(stages, tmp_path):
    model = shutil.copytree(stages.settings["model"], tmp_path / "copy")
    url = start_gateway(stages, model)
    assert generate_before_a_worker_starts(stages, url)["usage"]["completion_tokens"] == BODY["max_tokens"]
    wait_until(lambda: missing(url) == [])
    assert HTTP.post(f"{url}/v1/completions", json=BODY).json()["model"] == str(model)
