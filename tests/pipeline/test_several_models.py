"""Models with tokenizers, templates and limits of their own, behind one gateway, broker and Redis."""

import json
from signal import SIGSTOP

import pytest

from tests.support.model_servers import ADMIN_KEY, admin, put, wait_for_workers, write_version
from tests.support.processes import TOY_WORKER, Stages, ToyServer, free_port
from tests.support.waiting import wait_until
from tokenline import Client, errors

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True, "seed": 1}


def write_other_model(folder):
    """Its tokenizer has each letter's id from another letter, and its template is shorter."""
    write_version(folder, 1)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["H"], vocabulary["Z"] = vocabulary["Z"], vocabulary["H"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    with ToyServer(folder, admin_key=ADMIN_KEY, served_model_name="first", max_batch_size=2) as running:
        put(running, "team/second", write_other_model(folder / "other"), max_total_tokens=50, max_queue=3)
        yield running


def test_each_model_has_its_own_tokenizer_template_and_limits(server):
    def prompt_of(model):
        return next(server.client.stream(model=model, return_token_ids=True, **CHAT))["prompt_token_ids"][0]

    assert prompt_of("team/second") == list(b"Zi") and len(prompt_of("first")) > 10
    echoed = server.client.generate(model="team/second", prompt=list(b"ZH"), echo=True, max_tokens=0)
    assert (echoed["model"], echoed["choices"][0]["text"]) == ("team/second", "HZ")
    with pytest.raises(errors.ContextLengthExceeded):
        server.client.generate(model="team/second", prompt="Hi", max_tokens=60)
    assert server.client.generate(model="first", prompt="Hi", max_tokens=60)["state"] == "completed"


def test_a_model_that_is_down_with_a_full_queue_and_inbox_delays_no_other(server):
    (worker,) = [
        server.child(each["pid"]) for each in server.stages("worker") if each["model"] == "team/second"
    ]
    entry = {"prompt": "Hi", "max_tokens": 2}
    with server.without_restarts():
        with server.steps.held():
            waiting = [server.client.submit(model="team/second", background=True, **entry) for _ in range(3)]
            worker.send_signal(SIGSTOP)
        one_more = {"model": "team/second", "background": True, **entry}
        assert server.http.post("/v1/requests", json=one_more).status_code == 429
        for index in range(100):
            server.redis.xadd(
                "tokenline:requests",
                {"id": f"second-{index}", "request": json.dumps(entry | {"model": "team/second"})},
            )
        server.redis.xadd("tokenline:requests", {"id": "first", "request": json.dumps(entry)})
        wait_until(lambda: server.redis.hget("tokenline:request:first", "state") == "completed")
        assert server.client.generate(background=True, **entry)["state"] == "completed"
        assert server.redis.xlen("tokenline:requests") > 90
        worker.kill()
    for request_id in [*waiting, *(f"second-{index}" for index in range(100))]:
        wait_until(
            lambda key=f"tokenline:request:{request_id}": server.redis.hget(key, "state") == "completed"
        )


def test_a_deleted_model_ends_its_requests_and_then_stops(server, tmp_path):
    put(server, "third", write_version(tmp_path, 2))
    with server.steps.held():
        running = server.client.submit(model="third", background=True, **CHAT)
        assert admin(server, "DELETE", "third").is_success
        with pytest.raises(errors.ModelNotFound, match="first or team/second"):
            server.client.generate(model="third", **CHAT)
    assert list(server.client.events(running))[-1]["state"] == "completed"
    wait_for_workers(server, 2)


def test_a_worker_started_by_hand_joins_and_is_waited_for_when_it_restarts(hashed_model, tmp_path, redis_url):
    settings = {"port": free_port(), "grpc_port": 0, "broker_address": f"ipc://{tmp_path}/broker.sock"}
    other = {"model": write_other_model(tmp_path / "other"), "served_model_name": "other"}
    with Stages(tmp_path, model=hashed_model, redis_url=redis_url, **settings) as stages:
        for module in ("broker", "gateway", "tokenizer_workers", "detokenizer", TOY_WORKER):
            stages.start(module)
        stages.wait_until_ready()
        client = Client(stages.url)
        stages.start(TOY_WORKER, "other", **other)
        wait_until(lambda: "other" in [model["id"] for model in client.models()])
        expected = client.generate(model="other", **CHAT)["choices"]
        with stages.steps.held():
            running = client.submit(model="other", background=True, **CHAT)
            for name in ("other", "broker"):
                stages.processes[name].kill()
            stages.start("broker")
        assert client.generate(**CHAT)["choices"] != expected
        stages.start(TOY_WORKER, "other", **other)
        list(client.events(running))
        assert client.get(running)["choices"] == expected

        stages.start(
            TOY_WORKER, "clash", model=write_version(tmp_path / "clash", 2), served_model_name="other"
        )
        assert stages.processes["clash"].wait() and "another --served-model-name" in stages.log("clash")
