"""Real workers die under streams, and their successors take over their weights and blocks."""

import shutil
import stat
import subprocess
from contextlib import contextmanager
from signal import SIGKILL, SIGTERM

import pytest

from tests.support.damage import DAMAGE
from tests.support.processes import GATED_WORKER, GatedServer, Stages, ToyServer, free_port, is_gone
from tests.support.streams import Streams
from tests.support.toy_worker import CRASHING_TOKEN
from tests.support.waiting import wait_until
from tokenline import Client, errors


@contextmanager
def serving(model, folder, memory_folder, **settings):
    storage = {"weight_store_dir": folder / "store", "kv_cache_dir": memory_folder, "kv_cache_tokens": 4096}
    with GatedServer(folder, model=model, **storage | settings) as server:
        yield server
    assert not any(memory_folder.iterdir()), "a clean stop left files"


def replace_worker(server, streams, rank=0, meanwhile=lambda: None):
    """Returns the status of the successor."""
    server.wait_until_whole()
    workers = [server.child(stage["pid"]) for stage in server.stages("worker")]
    with streams.midway(server):
        attempts = server.attempts(streams.request_ids)
        with server.without_restarts():
            workers[rank].kill()
            wait_until(lambda: all(map(is_gone, workers)))
            meanwhile()
        server.wait_until_recovered(attempts)
    streams.assert_unchanged()
    server.wait_until_whole()
    return wait_until(lambda: next((one for one in server.stages("worker") if one["admitted_tokens"]), None))


@pytest.fixture(scope="module")
def streams(hashed_model, tmp_path_factory):
    with GatedServer(tmp_path_factory.mktemp("plain"), model=hashed_model, keep_kv_cache=False) as server:
        assert not server.stages("worker")[0]["kv_cache_outlives_worker"]
        return Streams(server)


def test_the_spare_takes_over_the_weights_and_the_blocks(hashed_model, streams, tmp_path, memory_folder):
    with serving(hashed_model, tmp_path, memory_folder, spare_worker=True) as server:
        (first,), spare = server.stages("worker"), server.spare()
        successor = replace_worker(server, streams)
        assert successor["pid"] == spare.pid and successor["kv_cache_id"] == first["kv_cache_id"]
        assert successor["adopted_tokens"] >= 80 and successor["cached_tokens"] >= 80
        assert server.log.count("Loading") == 1
        assert any(mapping.path.endswith(".packed") for mapping in spare.memory_maps())
        assert server.client.generate(prompt="Hi", guided_regex="ab")["choices"][0]["text"] == "ab"
        kept = [*memory_folder.rglob("*"), *(tmp_path / "store").iterdir()]
        assert len(kept) == 5 and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in kept)


@pytest.mark.slow
def test_damage_between_the_death_and_the_successor_costs_only_time(
    hashed_model, streams, tmp_path, memory_folder
):
    with serving(hashed_model, tmp_path, memory_folder, spare_worker=True) as server:
        for name in ["middle bit", "NaNs", "cut early", "emptied"]:

            def damage(name=name):
                for path in [*memory_folder.glob("*/*.units"), *(tmp_path / "store").glob("*.packed")]:
                    DAMAGE[name](path)

            server.spare()
            replace_worker(server, streams, meanwhile=damage)
        assert server.log.count("is damaged") == 4


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_a_spare_group_adopts_the_blocks_that_every_rank_has(
    hashed_model, streams, tmp_path, memory_folder, rank
):
    # The model has two KV heads, so the third rank holds none.
    with serving(hashed_model, tmp_path, memory_folder, spare_worker=True, tensor_parallel=3) as server:
        spare = server.spare()
        successor = replace_worker(server, streams, rank)
        assert successor["pid"] == spare.pid and successor["cached_tokens"] >= 80

        def lose_one_ranks_blocks():
            (folder,) = memory_folder.glob("*-1")
            shutil.rmtree(folder)

        assert replace_worker(server, streams, rank, lose_one_ranks_blocks)["adopted_tokens"] == 0


@pytest.mark.slow
def test_two_workers_map_one_file(hashed_model, tmp_path, memory_folder):
    with serving(hashed_model, tmp_path, memory_folder, workers=2) as server:
        (entry,) = (tmp_path / "store").glob("*.packed")
        for worker in server.stages("worker"):
            (mapping,) = [one for one in server.child(worker["pid"]).memory_maps() if one.path == str(entry)]
            assert mapping.shared_clean + mapping.shared_dirty == mapping.rss > worker["weight_bytes"]
        assert server.log.count("Loading") == 1


@pytest.mark.slow
def test_with_the_store_off_nothing_is_written(hashed_model, streams, tmp_path, memory_folder):
    with serving(hashed_model, tmp_path, memory_folder, weight_store=False) as server:
        assert replace_worker(server, streams)["cached_tokens"] >= 80
        assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_a_server_that_stops_while_its_worker_is_dead_leaves_no_files(hashed_model, tmp_path, memory_folder):
    with serving(hashed_model, tmp_path, memory_folder) as server:
        server.signal(server.pid("worker"))


@contextmanager
def stages_by_hand(model, folder, redis_url, **settings):
    addresses = {"port": free_port(), "grpc_port": 0, "broker_address": f"ipc://{folder}/broker.sock"}
    with Stages(folder, model=model, redis_url=redis_url, threads=1, **addresses, **settings) as stages:
        for module in ("broker", "gateway", "tokenizer_workers", "detokenizer"):
            stages.start(module)
        yield stages


@pytest.mark.slow
def test_a_successor_needs_only_the_folder(hashed_model, streams, tmp_path, memory_folder, redis_url):
    with stages_by_hand(hashed_model, tmp_path, redis_url, kv_cache_dir=memory_folder) as stages:
        stages.start(GATED_WORKER, "first")
        stages.wait_until_ready()
        with streams.midway(stages):
            stages.processes["first"].kill()
            stages.processes["first"].wait()
            stages.start(GATED_WORKER, "second")
        streams.assert_unchanged()
        assert "Adopted" in stages.log("second")
        stages.processes["second"].send_signal(SIGTERM)
        assert stages.processes["second"].wait() == 0 and not any(memory_folder.iterdir())


@pytest.mark.slow
def test_a_default_containers_shm_is_too_small_and_the_worker_says_so(
    hashed_model, tmp_path, memory_folder, redis_url
):
    mount = f'mount -t tmpfs -o size=64m shm {memory_folder} && exec "$@"'
    in_container = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*in_container, "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    with stages_by_hand(hashed_model, tmp_path, redis_url, kv_cache_dir=memory_folder) as stages:
        stages.start("gpu_workers", prefix=in_container)
        stages.wait_until_ready()
        client = Client(stages.url)
        assert client.generate(prompt="Hi" * 40, max_tokens=3)["state"] == "completed"
        assert "The KV cache is in private memory" in stages.log("gpu_workers")
        assert not any(stage.get("kv_cache_outlives_worker") for stage in client.status()["stages"])


def test_spares_do_not_keep_a_crashing_request_alive(tmp_path):
    with ToyServer(tmp_path, spare_worker=True) as server:
        spare = server.spare()
        spare.send_signal(SIGKILL)
        wait_until(lambda: is_gone(spare) and "The spare worker was killed" in server.log)
        server.spare()
        with pytest.raises(errors.RequestCrashed):
            server.client.generate(prompt=[CRASHING_TOKEN], max_tokens=1)
        assert server.client.generate(prompt="Hi", max_tokens=1)["state"] == "completed"
        children = server.children()
    assert all(map(is_gone, children))
