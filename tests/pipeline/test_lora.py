"""Adapters on real workers, from the command line and the admin routes, and through a kill."""

import shutil

import pytest

from tests.support.adapters import write_hashed
from tests.support.model_servers import ADMIN_KEY, admin, put, write_version
from tests.support.processes import GatedServer, is_gone
from tests.support.streams import ResumingReader, Streams
from tests.support.waiting import wait_until

SHAPES = {"layers.0.self_attn.v_proj": (48, 90), "layers.1.mlp.up_proj": (137, 90), "lm_head": (311, 90)}


def load_adapter(server, name, folder):
    body = {"lora_name": name, "lora_path": str(folder)}
    return server.http.post(
        "/v1/load_lora_adapter", json=body, headers={"authorization": f"Bearer {ADMIN_KEY}"}
    )


@pytest.mark.parametrize("tensor_parallel", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_streams_keep_their_adapters_through_a_kill(hashed_model, tmp_path, memory_folder, tensor_parallel):
    static, added = (write_hashed(tmp_path / name, SHAPES, seed=name) for name in ("static", "added"))
    with GatedServer(
        tmp_path,
        model=hashed_model,
        served_model_name="base",
        lora_modules=f"static={static}",
        admin_key=ADMIN_KEY,
        tensor_parallel=tensor_parallel,
        weight_store_dir=tmp_path / "store",
        kv_cache_dir=memory_folder,
        kv_cache_tokens=4096,
    ) as server:
        refused = load_adapter(server, "dora", write_hashed(tmp_path / "dora", SHAPES, use_dora=True))
        assert refused.status_code == 400 and "`use_dora`" in refused.text
        assert load_adapter(server, "added", added).is_success
        streams = Streams(server, models=("base", "static", "added"))
        for body, unbroken in zip(streams.bodies[1:], streams.unbroken[1:], strict=True):
            assert ResumingReader(server.url, body | {"model": "base"}).result() != unbroken

        workers = [server.child(stage["pid"]) for stage in server.stages("worker")]
        with streams.midway(server):
            attempts = server.attempts(streams.request_ids)
            # The successor finds other weights under one name, and neither files nor a name for the other.
            write_hashed(static, SHAPES, seed="retrained")
            shutil.rmtree(added)
            assert admin(server, "DELETE", "added").is_success
            with server.without_restarts():
                workers[-1].kill()
                wait_until(lambda: all(map(is_gone, workers)))
            server.wait_until_recovered(attempts)
        streams.assert_unchanged()
        successor = wait_until(lambda: next((one for one in server.stages("worker") if one["steps"]), None))
        assert successor["adopted_tokens"] >= 80 and successor["cached_tokens"] >= 80


@pytest.mark.slow
def test_adapters_stay_with_their_name_when_its_weights_change(tmp_path):
    def reply(request_id=None):
        accepted, *tokens, _ = server.client.events(request_id or submit())
        return accepted["model_version"], tokens

    def submit():
        return server.client.submit(
            model="sql", prompt="Hi", max_tokens=9, seed=1, logprobs=True, background=True
        )

    adapter, model = write_hashed(tmp_path / "adapter", SHAPES), write_version(tmp_path / "model", 0)
    settings = {"served_model_name": "base", "lora_modules": f"sql={adapter}", "admin_key": ADMIN_KEY}
    with GatedServer(tmp_path, model=model, kv_cache_tokens=4096, **settings) as server:
        first = reply()
        with server.steps.held():
            running = submit()
            version = put(server, "sql", write_hashed(adapter, SHAPES, seed=1))["version"]
            shutil.rmtree(adapter)
            server.signal(server.pid("worker"))
        second = reply()
        assert reply(running) == first and second[0] == version and second[1] != first[1]

        narrower = admin(
            server, "PUT", "base", source=write_version(tmp_path / "narrow", 0, intermediate_size=64)
        )
        assert narrower.status_code == 409 and "cannot run the adapter sql" in narrower.text
        assert admin(server, "DELETE", "base").status_code == 409 and reply() == second
        put(server, "base", write_version(model, 1))
        third = reply()
        assert third[0] not in (first[0], second[0]) and third[1] not in (first[1], second[1])


@pytest.mark.slow
def test_a_restarted_worker_has_the_adapters_that_it_had(hashed_model, tmp_path):
    adapter = write_hashed(tmp_path / "adapter", SHAPES)
    with GatedServer(
        tmp_path, model=hashed_model, lora_modules=f"sql={adapter}", spare_worker=True
    ) as server:
        body = {"model": "sql", "prompt": "Hi", "max_tokens": 9, "seed": 1}
        before = server.client.generate(**body)
        server.spare()
        write_hashed(adapter, SHAPES, seed=1)
        server.signal(server.pid("worker"))
        server.wait_until_whole()
        after = server.client.generate(**body)
    assert (after["model_version"], after["choices"]) == (before["model_version"], before["choices"])
