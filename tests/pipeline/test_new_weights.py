"""Real workers get new weights under running and paused requests."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.damage import DAMAGE
from tests.support.model_servers import (
    ADMIN_KEY,
    admin,
    put,
    wait_for_workers,
    worker_versions,
    write_version,
)
from tests.support.processes import GatedServer, Stages, free_port, is_gone
from tests.support.waiting import wait_until
from tokenline import Client, errors

BODY = {"prompt": "Hi there", "max_tokens": 30, "ignore_eos": True, "seed": 1, "logprobs": True}


def serving(folder, model, **settings):
    defaults = {
        "admin_key": ADMIN_KEY,
        "served_model_name": "policy",
        "kv_cache_tokens": 4096,
        "speculate": 0,
    }
    return GatedServer(folder, model=model, weight_store_dir=folder / "store", **defaults | settings)


def reply(client, request_id=None, **body):
    """The version that it names, and its tokens."""
    accepted, *tokens, _ = client.events(request_id or client.submit(**BODY | body))
    return accepted["model_version"], accepted["fingerprint"], tokens


def begin(server, **body):
    """Leaves it in mid-stream, with the steps held."""
    server.steps.hold()
    request_id = server.client.submit(**BODY | body)
    server.steps.allow(5)
    wait_until(lambda: server.log_length(request_id) > 5)
    return request_id


def state_of(server, request_id):
    return server.redis.hget(f"tokenline:request:{request_id}", "state")


def kill_workers(server):
    workers = [server.child(each["pid"]) for each in server.stages("worker")]
    for worker in workers:
        worker.kill()
    wait_until(lambda: all(map(is_gone, workers)))


def test_a_running_request_ends_on_its_version_though_the_files_are_overwritten(tmp_path):
    model = write_version(tmp_path / "model", 0)
    with serving(tmp_path, model) as server:
        old = reply(server.client)
        running = begin(server, background=True)
        card = put(server, "policy", write_version(model, 1))
        later = server.client.submit(**BODY)
        shutil.rmtree(model)
        kill_workers(server)
        server.steps.release()
        assert reply(server.client, running) == old
        version, fingerprint, tokens = reply(server.client, later)
        assert (version, fingerprint) == (card["version"], card["fingerprint"]) and tokens != old[2]
        wait_for_workers(server, 1)
        assert reply(server.client) == (version, fingerprint, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_paused_request_brings_its_version_back_even_after_a_restart(tmp_path, ranks):
    model = write_version(tmp_path / "model", 0)
    server = serving(tmp_path, model, pause_after=0.3, tensor_parallel=ranks, spare_worker=True)
    with server:
        old = reply(server.client)
        paused = begin(server)
        wait_until(lambda: state_of(server, paused) == "paused")
        server.steps.release()
        old_workers = worker_versions(server)
        # Another family, whose small files differ too.
        put(server, "policy", write_version(model, 1, "qwen3"))
        wait_until(lambda: not old_workers & worker_versions(server), what="the old workers to stop")
        new = reply(server.client)
    shutil.rmtree(model)
    with server:
        assert reply(server.client) == new
        assert reply(server.client, paused) == old
        wait_until(lambda: not old_workers & worker_versions(server), what="the old workers to stop again")
        wait_until(lambda: len(json.loads(server.redis.hget("tokenline:models", "catalog"))["versions"]) == 1)


@pytest.mark.slow
def test_a_version_that_is_lost_ends_its_requests(tmp_path):
    model = write_version(tmp_path / "model", 0)
    with serving(tmp_path, model) as server:
        (entry,) = (tmp_path / "store").glob("*.packed")
        running = begin(server, background=True)
        put(server, "policy", write_version(model, 1))
        with server.without_restarts():
            kill_workers(server)
            DAMAGE["middle bit"](entry)
        server.steps.release()
        with pytest.raises(errors.ModelChanged, match="cannot be loaded again"):
            reply(server.client, running)
        assert reply(server.client)[2]


@pytest.mark.slow
def test_with_no_store_paused_requests_are_run_to_their_end(tmp_path):
    model = write_version(tmp_path / "model", 0)
    with serving(tmp_path, model, pause_after=0.3, weight_store=False) as server:
        old = reply(server.client)
        paused = begin(server)
        wait_until(lambda: state_of(server, paused) == "paused")
        server.steps.release()
        put(server, "policy", write_version(model, 1))
        wait_until(lambda: state_of(server, paused) == "completed")
        wait_for_workers(server, 1)
        assert reply(server.client, paused) == old


@pytest.mark.slow
def test_a_bad_source_changes_nothing(tmp_path):
    def damaged(name, file, damage):
        folder = write_version(tmp_path / name, 1)
        damage(folder / file)
        return folder

    def fill_with_nans(path):
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        path.write_bytes(content[:start] + b"\xff" * (len(content) - start))

    remote = write_version(tmp_path / "remote", 1, model_type="own", auto_map={"AutoConfig": "code.Config"})
    (remote / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    sources = {
        tmp_path / "absent": "does not exist",
        damaged("cut", "model.safetensors", DAMAGE["one byte short"]): "model.safetensors",
        damaged("nan", "model.safetensors", fill_with_nans): "not finite",
        damaged("tokenizer", "tokenizer.json", DAMAGE["cut early"]): "tokenizer.json",
        remote: "remote",
    }
    with serving(
        tmp_path, write_version(tmp_path / "model", 0), trust_remote_code=True, spare_worker=True
    ) as server:
        before, pid = reply(server.client), server.pid("worker")
        for source, cause in sources.items():
            response = admin(server, "PUT", "policy", source=source)
            assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text
        wait_for_workers(server, 1)
        assert (reply(server.client), server.pid("worker")) == (before, pid)
        assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_same_weights_again_keep_their_workers(tmp_path):
    model = write_version(tmp_path / "model", 0)
    with serving(tmp_path, model) as server:
        pid = server.pid("worker")
        assert put(server, "policy", model)["version"] == reply(server.client)[0]
        wait_for_workers(server, 1)
        assert server.pid("worker") == pid


@pytest.mark.slow
def test_when_both_do_not_fit_the_old_one_is_drained_and_comes_back_after_a_failure(tmp_path):
    model = write_version(tmp_path / "model", 0)
    server = serving(tmp_path, model, pause_after=0.3, spare_worker=True)
    server.environment["TEST_ROOM_FOR_ONE_MODEL"] = "1"
    with server, ThreadPoolExecutor(2) as pool:
        old = reply(server.client)
        DAMAGE["one byte short"](write_version(model, 1) / "model.safetensors")
        response = admin(server, "PUT", "policy", source=model)
        assert response.status_code == 400 and "old version is starting again" in response.text
        assert reply(server.client) == old

        paused = begin(server)
        wait_until(lambda: state_of(server, paused) == "paused")
        putting = pool.submit(put, server, "policy", write_version(model, 1))
        wait_until(lambda: state_of(server, paused) != "paused", what="the drain")
        held_back = pool.submit(reply, server.client)
        wait_until(lambda: server.redis.zcard("tokenline:active:interactive") == 2)
        server.steps.release()
        assert held_back.result()[0] == putting.result()["version"] != old[0]
        assert reply(server.client, paused) == old


@pytest.mark.slow
@pytest.mark.parametrize("role", ["broker", "redis", "tokenizer", "detokenizer"])
def test_a_change_outlives_any_process(tmp_path, role):
    with serving(tmp_path, write_version(tmp_path / "model", 0)) as server, ThreadPoolExecutor(1) as pool:
        pid = server.pid(role)
        putting = pool.submit(put, server, "policy", write_version(tmp_path / "new", 1, "qwen3"))
        wait_until(lambda: server.redis.exists("tokenline:model_changes"))
        shutil.rmtree(tmp_path / "model")
        server.signal(pid)
        version = putting.result()["version"]
        assert reply(server.client)[0] == version


@pytest.mark.slow
def test_another_model_flag_wins_over_what_was_put(tmp_path):
    with serving(tmp_path, write_version(tmp_path / "first", 0)) as server:
        version = put(server, "policy", write_version(tmp_path / "second", 1))["version"]
    with serving(tmp_path, write_version(tmp_path / "third", 2)) as server:
        assert reply(server.client)[0] != version
        wait_for_workers(server, 1)


@pytest.mark.slow
def test_a_launcher_stage_takes_new_weights_and_a_bare_worker_says_that_it_cannot(tmp_path, redis_url):
    settings = {"port": free_port(), "grpc_port": 0, "broker_address": f"ipc://{tmp_path}/broker.sock"}
    settings |= {"redis_url": redis_url, "admin_key": ADMIN_KEY, "threads": 1, "stall_timeout": 8}
    new = write_version(tmp_path / "new", 1)
    with Stages(
        tmp_path, model=write_version(tmp_path / "model", 0), served_model_name="policy", **settings
    ) as stages:
        for module in ("broker", "gateway", "tokenizer_workers", "detokenizer", "gpu_workers"):
            stages.start(module)
        stages.wait_until_ready()
        response = admin(stages, "PUT", "policy", source=new)
        assert response.status_code == 409 and "stage launcher" in response.text
        stages.start("tokenline.supervisor", ready_file=tmp_path / "ready")
        wait_until((tmp_path / "ready").exists)
        assert put(stages, "policy", new)["version"] == reply(Client(stages.url))[0]
        launcher = stages.processes["tokenline.supervisor"]
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait() == 0
