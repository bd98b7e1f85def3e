"""The admin routes in this process, on a real Redis. The test plays the broker."""

import asyncio
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import pytest

from gateway.api.admin import sources
from gateway.app import create_app, create_routers
from gateway.auth import Authenticator, Caller, current_caller
from gateway.model_directory import ModelDirectory
from gateway.request_service import RequestService, Submission
from tests.support.processes import RedisServer
from tokenline.errors import Conflict, ModelLoadFailed, StartupError
from tokenline.protocol import codec
from tokenline.protocol.models import ChangeResult, ModelCard, ModelChange
from tokenline.protocol.request import Request, SamplingParams
from tokenline.runtime.settings import Settings
from tokenline.runtime.tracing import Tracer
from tokenline.store.connection import AsyncStore
from tokenline.store.model_operations import ReadCatalog, SaveCatalog

DEFAULT = ModelCard("", ("a", "a2"), "/models/a", version="1", ready=True)
OTHER = ModelCard("b", ("b",), "org/b", version="2", ready=True)
ADAPTER = ModelCard("tuned", ("tuned",), "/tuned", base="b", version="3", ready=True)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class Gateway:
    def __init__(self, redis_url, runner):
        self.run = runner.run
        settings = Settings(
            model="/models/a",
            served_model_name="a,a2",
            admin_key="admin",
            grpc_port=0,
            unavailable_timeout=60,
        )
        self.broker = SimpleNamespace(
            models=ModelDirectory(settings),
            served_model=SimpleNamespace(problem=""),
            heard_at=time.monotonic(),
            cluster_status=SimpleNamespace(changes=()),
            is_ready=lambda entry: entry.card.ready,
            notify_models_changed=lambda: None,
            notify_queued=lambda request_id: None,
            num_subscriptions=0,
        )
        self.broker.models.observe((DEFAULT, OTHER, ADAPTER))
        self.service = RequestService(AsyncStore(redis_url), self.broker, settings)
        authenticator = Authenticator(["user"], Tracer("gateway", None), ["admin", "second"])
        app = create_app(create_routers(self.service), authenticator, settings)
        self.http = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://gateway", headers={"x-api-key": "admin"}
        )

    async def pending(self):
        stored = await self.service.store.run(ReadCatalog(0))
        return [codec.from_json(ModelChange, change) for change in stored.changes]

    async def begin(self, method, path, body=None, **options):
        """Gives the call, and its change unless it was refused."""
        call = asyncio.create_task(self.http.request(method, path, json=body, **options))
        async with asyncio.timeout(30):
            while not (changes := await self.pending()) and not call.done():
                await asyncio.sleep(0.005)
        return call, changes[-1] if changes else None

    async def finish(self, call, change, error=None):
        is_put = change.action.startswith("put")
        result = ChangeResult(error=error.to_record()) if error else ChangeResult("new" if is_put else "")
        await self.service.store.run(SaveCatalog("broker", 1, b"{}", {change.id: codec.to_json(result)}))
        cards = {card.key: card for card in self.broker.models.cards}
        if not error:
            old = cards.pop(change.key, None)
            if is_put:
                base = change.base if change.action == "put_adapter" else None
                names = old.names if old else (change.key or "a",)
                cards[change.key] = ModelCard(
                    change.key, names, change.source, base, "new", ready=True, is_replaced=True
                )
        async with asyncio.timeout(30):
            while not call.done():
                await asyncio.sleep(0.06)
                self.broker.models.observe(tuple(cards.values()))
                self.broker.heard_at = time.monotonic()
        return call.result()

    def call(self, method, path, body=None, error=None, **options):
        """Gives the response and the change."""
        call, change = self.run(self.begin(method, path, body, **options))
        return (self.run(self.finish(call, change, error)) if change else call.result()), change

    def put(self, name, **body):
        return self.call("PUT", f"/v1/models/{name}", body)


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("admin")) as server:
        yield server


@pytest.fixture(scope="module")
def shared_gateway(redis_server):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield Gateway(redis_server.url, runner)


@pytest.fixture
def gateway(shared_gateway, redis_server):
    service = shared_gateway.service
    settings = service.settings
    yield shared_gateway
    redis_server.client.flushall()
    service.settings, service.is_draining = settings, False
    service.broker.served_model.problem = ""
    service.models.observe((DEFAULT, OTHER, ADAPTER))


def write_adapter(folder, base_model=None):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base_model}))
    return str(folder)


def test_without_an_admin_key_the_routes_do_not_exist(app):
    assert app.request("PUT", "/v1/models/x", json={"source": "/x"}).status_code == 405
    assert app.request("DELETE", "/v1/models/x").status_code == 405
    assert {app.post(path, json={}).status_code for path in (LOAD, UNLOAD)} == {404}
    document = app.request("GET", "/openapi.json")
    assert "lora_adapter" not in document.text and "admin_key" not in document.text
    assert list(document.json()["paths"]["/v1/models/{name}"]) == ["get"]


@pytest.mark.parametrize("key", ["user", "wrong", ""])
@pytest.mark.parametrize(
    "route", ["PUT /v1/models/x/y", "DELETE /v1/models/b", f"POST {LOAD}", f"POST {UNLOAD}"]
)
def test_they_take_only_the_admin_key(gateway, route, key):
    response, change = gateway.call(*route.split(), {"source": "/x"}, headers={"x-api-key": key})
    assert (response.status_code, change) == (401, None)


def test_the_admin_key_reads_models_and_is_no_api_key(gateway):
    for key in ("user", "admin", "second"):
        for path in ("/v1/models", "/v1/models/tuned"):
            assert gateway.call("GET", path, headers={"x-api-key": key})[0].status_code == 200
    for route in ("POST /v1/completions", "POST /tokenize", "GET /v1/requests/x", "POST /v1/models/x"):
        assert gateway.call(*route.split())[0].status_code == 401
    paths = gateway.call("GET", "/openapi.json", headers={"x-api-key": "user"})[0].json()["paths"]
    assert paths["/v1/models/{name}"]["put"]["security"] == [{"admin_key": []}]


def test_an_admin_key_cannot_be_an_api_key():
    with pytest.raises(StartupError, match="--admin-key"):
        Authenticator(["one", "two"], Tracer("gateway", None), ["three", "two"])


def test_a_model_is_put_with_its_options_as_text_and_its_paths_absolute(gateway, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    options = {"workers": 2.0, "gpu_memory_fraction": 0.5, "quantize": None, "tokenizer": "weights"}
    response, change = gateway.put(
        "org/new", source="weights", default_chat_template_kwargs={"a": 1}, **options
    )
    assert (change.key, change.action, change.source) == ("org/new", "put_model", f"{tmp_path}/weights")
    assert change.options == {
        "workers": "2",
        "gpu_memory_fraction": "0.5",
        "quantize": "",
        "tokenizer": f"{tmp_path}/weights",
        "default_chat_template_kwargs": '{"a": 1}',
    }
    card = response.json()
    assert (card["id"], card["version"], card["ready"], card["parent"]) == ("org/new", "new", True, None)
    assert sources.absolute_if_local("weights:Q4_K_M") == f"{tmp_path}/weights:Q4_K_M"


@pytest.mark.parametrize(
    ("name", "body", "param"),
    [
        *[
            (name, {}, "name")
            for name in ("tgi", "dummy", "ensemble", "stats", "", "a b", "x//y", "-x", "x" * 257)
        ],
        ("x", {"source": None}, "source"),
        ("x", {"source": "/x\0"}, "source"),
        ("x", {"trust_remote_code": True}, "trust_remote_code"),
        ("x", {"redis_url": "x"}, "redis_url"),
        ("x", {"workers": 0}, "workers"),
        ("x", {"workers": True}, "workers"),
        ("x", {"revision": {}}, "revision"),
        ("x", {"revision": "a\nb"}, "revision"),
        ("x", {"base": "a", "workers": 2}, "workers"),
        ("x", {"base": "tuned"}, "base"),
    ],
)
def test_a_bad_name_or_body_is_refused_by_name(gateway, name, body, param):
    response, change = gateway.call("PUT", f"/v1/models/{name}", {"source": "/x"} | body)
    assert (response.status_code, response.json()["error"]["param"], change) == (400, param, None)


@pytest.mark.parametrize("name", ["", "tgi", "dummy", "unknown"])
def test_only_a_real_name_deletes(gateway, name):
    response, change = gateway.call("DELETE", f"/v1/models/{name}")
    assert (response.status_code, change) == (404, None)


def test_any_name_of_the_default_changes_it_and_brings_it_back(gateway):
    assert gateway.put("a2", source="/x")[1].key == ""
    response, change = gateway.call("DELETE", "/v1/models/a")
    assert (change.key, change.action, response.json()["deleted"]) == ("", "delete", True)
    assert gateway.call("GET", "/v1/models/a")[0].status_code == 404
    assert gateway.put("a", source="/x")[1].key == ""


def test_a_gateway_for_another_model_does_not_replace_the_default_by_its_own_name(gateway):
    gateway.broker.models.observe((replace(DEFAULT, names=("theirs",)),))
    gateway.broker.served_model.problem = "The files differ."
    call, change = gateway.run(gateway.begin("PUT", "/v1/models/a", {"source": "/x"}))
    gateway.run(gateway.finish(call, change, Conflict("No.")))
    assert change.key == "a"


@pytest.mark.parametrize(
    ("name", "trained_on", "body", "base"),
    [
        ("new", "org/b", {}, "b"),
        ("new", "a2", {}, ""),
        ("new", "/models/a/", {}, ""),
        ("new", "org/b", {"base": "a", "revision": "r"}, ""),
        ("tuned", "a", {}, "b"),
    ],
)
def test_an_adapter_finds_its_base(gateway, tmp_path, name, trained_on, body, base):
    response, change = gateway.put(name, source=write_adapter(tmp_path, trained_on), **body)
    assert (change.action, change.base, change.options.get("revision")) == (
        "put_adapter",
        base,
        body.get("revision"),
    )
    assert (response.json()["parent"], response.json()["root"]) == (base or "a", str(tmp_path))


def test_an_adapter_for_an_unknown_model_needs_a_base_only_among_several(gateway, tmp_path):
    source = write_adapter(tmp_path, "org/else")
    error = gateway.put("new", source=source)[0].json()["error"]
    assert error["param"] == "base" and "a or b" in error["message"]
    assert gateway.put("new", source=source, base="else")[0].status_code == 404
    gateway.broker.models.observe((DEFAULT,))
    assert gateway.put("new", source=source)[1].base == ""


def test_an_adapter_on_the_hub_is_found_in_the_cache(gateway, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("The hub was asked."))
    for repository in ("lora", "model"):
        (tmp_path / f"models--org--{repository}" / "snapshots" / "abc").mkdir(parents=True)
    write_adapter(tmp_path / "models--org--lora/snapshots/abc", "org/b")
    (tmp_path / "models--org--model/snapshots/abc/config.json").write_text("{}")
    assert gateway.put("one", source="org/lora", revision="abc")[1].action == "put_adapter"
    assert gateway.put("two", source="org/model", revision="abc")[1].action == "put_model"


def test_a_request_for_an_adapter_joins_the_queue_of_its_base(gateway, redis_server):
    async def submit():
        current_caller.set(Caller())
        request = Request(prompts=("Hi",), sampling=SamplingParams())
        subscription = await gateway.service.submit(Submission(request, "tuned"))
        subscription.close()
        return subscription

    subscription = gateway.run(submit())
    record = redis_server.client.hgetall(f"tokenline:request:{subscription.request_id}")
    assert (subscription.model_name, record["model"], record["queue"]) == ("tuned", "tuned", "b")
    assert not json.loads(record["request"])["model"]


def test_vllms_routes(gateway, tmp_path):
    body = {"lora_name": "new", "lora_path": write_adapter(tmp_path, "b")}
    response, change = gateway.call("POST", LOAD, body)
    assert (response.text, change.only_if_new) == ("Success: LoRA adapter 'new' added successfully.", True)
    response, change = gateway.call("POST", LOAD, body)
    assert (response.status_code, change) == (400, None) and "has already been loaded" in response.text
    assert not gateway.call("POST", LOAD, body | {"load_inplace": True})[1].only_if_new
    assert gateway.call("POST", LOAD, body | {"lora_name": "b"}, Conflict("Taken."))[0].status_code == 400
    response, change = gateway.call("POST", UNLOAD, {"lora_name": "new", "lora_int_id": 1})
    assert (response.text, change.action) == (
        "Success: LoRA adapter 'new' removed successfully.",
        "delete_adapter",
    )
    assert gateway.call("POST", UNLOAD, {"lora_name": "new"})[0].status_code == 404


def test_the_brokers_error_is_the_answer(gateway):
    response, _ = gateway.call("PUT", "/v1/models/x", {"source": "/x"}, ModelLoadFailed("No.", "source"))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "model_load_failed")


def test_a_repeated_call_with_an_idempotency_key_is_one_change(gateway):
    for is_first in (True, False):
        response, change = gateway.call("DELETE", "/v1/models/tuned", headers={"idempotency-key": "k"})
        assert response.status_code == 200 and (change is not None) == is_first


def test_a_change_that_redis_loses_is_added_again(gateway, redis_server):
    call, change = gateway.run(gateway.begin("PUT", "/v1/models/x", {"source": "/x"}))
    redis_server.kill()
    gateway.run(asyncio.sleep(0.1))
    redis_server.start()

    async def wait_until_back():
        async with asyncio.timeout(30):
            while not redis_server.client.hexists("tokenline:model_changes", change.id):
                await asyncio.sleep(0.01)

    gateway.run(wait_until_back())
    assert gateway.run(gateway.finish(call, change)).status_code == 200


@pytest.mark.parametrize("cause", ["is stopping", "No broker"])
def test_a_gateway_that_cannot_wait_says_that_the_change_stays(gateway, cause):
    call, change = gateway.run(gateway.begin("PUT", "/v1/models/x", {"source": "/x"}))
    if cause == "is stopping":
        gateway.service.is_draining = True
    else:
        gateway.service.settings = replace(gateway.service.settings, unavailable_timeout=0.05)
    response = gateway.run(asyncio.wait_for(call, 30))
    assert response.status_code == 503 and cause in response.text and "stays pending" in response.text
    assert gateway.run(gateway.pending()) == [change]


def test_too_many_pending_changes_are_refused(gateway, monkeypatch):
    monkeypatch.setattr("gateway.api.admin.pending.MAX_PENDING_CHANGES", 0)
    assert gateway.put("x", source="/x")[0].status_code == 429
