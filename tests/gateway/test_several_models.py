"""Several models behind one real gateway, with toy workers."""

import asyncio
import json
import re

import httpx2
import pytest

from tests.support import hashed_models, triton
from tests.support.metrics import growth, scrape
from tests.support.processes import TOY_WORKER, RedisServer, Stages, ToyServer, free_port, tokenline
from tests.support.waiting import wait_until
from tokenline import AsyncClient, Client, errors

VERSION = "x-tokenline-model-version"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
# For each route, its body given a model's name.
ROUTES = {
    "/v1/chat/completions": lambda name: CHAT | {"model": name},
    "/v1/completions": lambda name: {"model": name, "prompt": "Hi", "max_tokens": 4},
    "/v1/responses": lambda name: {"model": name, "input": "Hi", "max_output_tokens": 4},
    "/v1/messages": lambda name: CHAT | {"model": name},
    "/v1/requests": lambda name: CHAT | {"model": name},
    "/": lambda name: {"inputs": "Hi", "parameters": {"adapter_id": name, "max_new_tokens": 4}},
}


def write_model(folder, number):
    """Each number gives other weights, and a template that makes a chat that many tokens longer."""
    hashed_models.write_model(folder, "llama")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + bytes([number, 0]))
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"chat_template": "x" * number + config["chat_template"]}))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    settings = {"served_model_name": "first,alias", "admin_key": "admin", "grpc_port": free_port()}
    with ToyServer(folder, cors_allow_origin="*", speculate=0, pause_after=0.5, **settings) as running:
        running.admin = Client(running.url, api_key="admin")
        source = write_model(folder / "second", 3)
        running.admin.put_model("team/second", source, kv_cache_tokens=96, max_input_tokens=60, max_queue=2)
        running.versions = {card["id"]: card["version"] for card in running.client.models()}
        yield running


def test_the_list_and_the_status_show_every_model(server):
    first, alias, second = server.admin.models()
    assert [card["id"] for card in (first, alias, second)] == ["first", "alias", "team/second"]
    assert first["version"] == alias["version"] != second["version"]
    assert (second["root"], second["max_model_len"], second["ready"]) == (f"{server.folder}/second", 96, True)
    assert server.http.get("/v1/models/team/second").json() == second
    status = server.admin.status()
    assert [(each["name"], each["workers"]) for each in status["models"]] == [
        ("first", 1),
        ("team/second", 1),
    ]
    workers = server.stages("worker")
    assert {each["model"]: each["version"] for each in workers} == {
        name: server.versions[name] for name in ("first", "team/second")
    }
    assert status["deterministic"] and not workers[0].keys() & {
        "source",
        "launch_id",
        "is_stored",
        "adapters",
    }


@pytest.mark.parametrize("route", ROUTES)
def test_each_dialect_routes_by_name_and_names_the_version(server, route):
    for name, answering in [(None, "first"), ("tgi", "first"), ("alias", "first"), ("team/second",) * 2]:
        for stream in [{}] if route == "/v1/requests" else [{}, {"stream": True}]:
            reply = server.http.post(route, json=ROUTES[route](name) | stream, headers={"origin": "http://x"})
            assert reply.headers[VERSION] == server.versions[answering], reply.text
            assert VERSION in reply.headers["access-control-expose-headers"]
            if route == "/v1/requests":
                assert reply.json()["model_version"] == server.versions[answering]
                list(server.client.events(reply.json()["id"]))
            elif route != "/":
                assert set(re.findall(r'"model":"(.*?)"', reply.text)) == {answering}
    reply = server.http.post(route, json=ROUTES[route]("third"))
    assert reply.status_code == 404 and "first or alias or team/second, not third" in reply.text


def test_a_stored_response_keeps_its_model(server):
    first = server.http.post("/v1/responses", json=ROUTES["/v1/responses"]("team/second")).json()
    assert server.http.get(f"/v1/responses/{first['id']}").json()["model"] == "team/second"
    body = {"input": "A", "max_output_tokens": 2, "previous_response_id": first["id"]}
    for name, answering in [(None, "team/second"), ("alias", "first")]:
        reply = server.http.post("/v1/responses", json=body | {"model": name})
        assert (reply.json()["model"], reply.headers[VERSION]) == (answering, server.versions[answering])
    chat = server.http.post("/v1/chat/completions", json=CHAT | {"model": "team/second"})
    assert server.http.get(f"/v1/responses/{chat.headers['x-request-id']}").status_code == 404


def test_each_model_has_its_own_template_and_limits(server):
    def post(route, **body):
        return server.http.post(route, json=body)

    first, second = (
        post("/tokenize", model=name, messages=CHAT["messages"]).json() for name in (None, "team/second")
    )
    assert (second["count"] - first["count"], second["max_model_len"]) == (3, 96)
    counted = post("/v1/messages/count_tokens", model="team/second", messages=CHAT["messages"])
    assert counted.json() == {"input_tokens": second["count"]}
    assert (
        post("/detokenize", model="team/second", tokens=second["tokens"]).json()["prompt"].startswith("xxx")
    )
    assert post("/detokenize", model="third", tokens=[]).status_code == 404
    assert post("/tokenize", inputs="Hi", parameters={"adapter_id": "third"}).status_code == 404
    for body in ({"prompt": [97] * 61, "max_tokens": 1}, {"prompt": [97], "max_tokens": 96}):
        assert post("/v1/completions", **body).status_code == 200
        assert (
            post("/v1/completions", model="team/second", **body).json()["error"]["code"]
            == "context_length_exceeded"
        )


def test_each_model_has_its_own_queue_and_metrics(server):
    before = scrape(server)
    body = {"prompt": "Hi", "max_tokens": 3, "background": True}
    with server.steps.held():
        ids = [server.client.submit(model="team/second", **body) for _ in range(2)]
        refused = server.http.post("/v1/requests", json=body | {"model": "team/second"})
        assert refused.status_code == 429 and "queue of team/second" in refused.text
        ids.append(server.client.submit(**body))
        assert scrape(server)["model_unfinished_requests:team/second"] == 2
    for request_id in ids:
        list(server.client.events(request_id))
    grown = growth(server, before)
    assert [grown[f"model_generated_tokens_total:{name}"] for name in ("first", "team/second")] == [3, 6]
    assert grown["generated_tokens_total"] == 9
    assert grown["model_requests_total:team/second:completed"] == 2
    assert grown["model_first_token_seconds_count:team/second"] == 2
    assert before["model_ready:first"] == before[f"model_info::first:{server.versions['first']}"] == 1


def test_triton_has_every_model(server):
    index = {each["name"]: each["state"] for each in server.http.post("/v2/repository/index").json()}
    assert index["team/second"] == index["second"] == index["ensemble"] == "READY"
    for name, answering in [("ensemble", "first"), ("team/second",) * 2, ("second", "team/second")]:
        reply = server.http.post(f"/v2/models/{name}/generate", json={"text_input": "Hi", "max_tokens": 2})
        assert reply.headers[VERSION] == server.versions[answering]
        assert server.http.get(f"/v2/models/{name}/ready").status_code == 200
        (result,) = triton.streamed(server, name, text_input="Hi", max_tokens=2)
        parameter = result.get_response().parameters["tokenline_model_version"]
        assert parameter.string_param == server.versions[answering]
    statistics = {each["name"]: each for each in server.http.get("/v2/models/stats").json()["model_stats"]}
    assert statistics["team/second"]["inference_count"] == 2
    assert server.http.get("/v2/models/third").status_code == 404


def test_the_commands_take_and_show_models(server, tmp_path):
    lines = tokenline("status", "--url", server.url).stdout.splitlines()
    rows = [line.split() for line in lines]
    assert {int(row[2]) for row in rows if row[0] == "worker"} == {
        each["pid"] for each in server.stages("worker")
    }
    assert [row[1:4] for row in rows if row[0] == "model"] == [
        [name, "version", f"{server.versions[name]},"] for name in ("first", "team/second")
    ]
    assert "not third" in tokenline("chat", "--url", server.url, "--model", "third", "Hi").stderr
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("\n".join(json.dumps(CHAT | {"model": name}) for name in ("team/second", None)))
    assert tokenline("batch", "--url", server.url, requests, "-o", results).returncode == 0
    bodies = [json.loads(line)["response"]["body"] for line in results.read_text().splitlines()]
    assert [body["model"] for body in bodies] == ["team/second", "first"]


def test_a_bad_source_changes_nothing(server):
    with pytest.raises(errors.ModelLoadFailed, match="does not exist"):
        server.admin.put_model("first", server.folder / "absent")
    with pytest.raises(errors.Unauthorized):
        server.client.delete_model("first")
    assert {card["id"]: card["version"] for card in server.client.models()} == server.versions


def test_replies_resume_after_their_model_is_replaced_and_deleted(server):
    old = server.admin.put_model("brief", write_model(server.folder / "old", 4))["version"]
    calls = [
        (route, ROUTES[route]("brief") | {"stream": True}) for route in ROUTES if route != "/v1/requests"
    ]
    calls += [("/v2/models/brief/generate_stream", {"text_input": "Hi", "max_tokens": 4, "stream": True})]
    calls += [("/v1/completions", {"model": "brief", "prompt": [97] * 50, "stream": True})]

    def post(index, **headers):
        route, body = calls[index]
        reply = server.http.post(route, json=body, headers=headers)
        assert reply.headers.get(VERSION) == old, reply.text
        return reply.text.split("\n\n")

    streams = [post(index, **{"idempotency-key": f"k{index}"}) for index in range(len(calls))]

    def check_resuming():
        for index, stream in enumerate(streams):
            assert post(index, **{"idempotency-key": f"k{index}"}) == stream
            place = next(place for place, frame in enumerate(stream) if frame.startswith("id: "))
            event_id = stream[place].split()[1]
            assert post(index, **{"last-event-id": event_id}) == stream[place + 1 :]

    async def replace_weights():
        async with AsyncClient(server.url, api_key="admin") as admin:
            card = await admin.put_model("brief", write_model(server.folder / "new", 5), max_input_tokens=40)
            assert card in await admin.models()
            return card["version"]

    new = asyncio.run(replace_weights())
    assert server.client.generate(model="brief", **CHAT)["model_version"] == new != old
    check_resuming()
    server.admin.delete_model("brief")
    check_resuming()
    for route, body in calls:
        assert server.http.post(route, json=body, headers={"idempotency-key": "unused"}).status_code == 404


def test_the_status_names_an_old_version_as_its_replies_do(server):
    old = server.admin.put_model("moving", write_model(server.folder / "before", 6))["version"]
    with server.steps.held():
        request_id = server.client.submit(model="moving", prompt="Hi")
        wait_until(lambda: server.redis.hget(f"tokenline:request:{request_id}", "state") == "paused")
    server.admin.put_model("moving", write_model(server.folder / "after", 7))
    (status,) = [each for each in server.client.status()["models"] if each["name"] == "moving"]
    server.client.cancel(request_id)
    server.admin.delete_model("moving")
    assert [each["version"] for each in status["old_versions"]] == [old]


@pytest.mark.slow
def test_a_worker_started_by_hand_is_served_under_its_first_name(tmp_path):
    with RedisServer(tmp_path) as redis:
        settings = {"redis_url": redis.url, "broker_address": f"tcp://127.0.0.1:{free_port()}"}
        settings |= {"cluster_secret": "0123456789abcdef" * 4, "port": free_port(), "grpc_port": 0}
        with Stages(tmp_path, model=write_model(tmp_path / "a", 0), admin_key="admin", **settings) as stages:
            for module in ("broker", "gateway", "tokenizer_workers", "detokenizer", TOY_WORKER):
                stages.start(module)
            stages.wait_until_ready()
            stages.start(TOY_WORKER, "b", model=write_model(tmp_path / "b", 1), served_model_name="b,b2")
            client, http = Client(stages.url, api_key="admin"), httpx2.Client(base_url=stages.url, timeout=60)
            wait_until(lambda: [card["ready"] for card in client.models()] == [True] * 3)

            def complete(**headers):
                return http.post("/v1/completions", json={"model": "b2", "prompt": "Hi"}, headers=headers)

            first = complete(**{"idempotency-key": "k"}).json()
            assert first["model"] == "b"

            stages.processes["broker"].kill()
            wait_until(lambda: client.status()["missing"] == ["broker"])
            assert [card["ready"] for card in client.models()] == [False] * 3
            # The disconnect does not withdraw it.
            with pytest.raises(httpx2.ReadTimeout):
                http.delete("/v1/models/b", headers={"x-api-key": "admin"}, timeout=0.5)
            stages.start("broker")
            wait_until(lambda: len(client.models()) == 1)
            assert complete().status_code == 404
            assert complete(**{"idempotency-key": "k"}).json() == first
