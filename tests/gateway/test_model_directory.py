"""What a name stands for, given the broker's cards and the gateway's own flags."""

import asyncio
from dataclasses import replace

import pytest

from gateway.api.kserve.inference import InferContext
from gateway.api.kserve.models import ModelRepository
from gateway.http.accepted import Origin
from gateway.model_directory import ModelDirectory
from tokenline.errors import ModelChanged, ModelNotFound, Unavailable
from tokenline.protocol.models import ModelCard
from tokenline.runtime.settings import Settings

DEFAULT = ModelCard("", ("a", "a2"), "/a", max_model_len=100)
OTHER = ModelCard("team/b", ("team/b", "b2"), "/b", max_model_len=200)
ADAPTER = ModelCard("tuned", ("tuned",), "/tuned", base="", max_model_len=100)


def directory(*cards, names="a,a2", **settings):
    models = ModelDirectory(Settings(model="/a", served_model_name=names, **settings))
    models.observe(cards or None)
    return models


@pytest.mark.parametrize("name", [None, "", "tgi", "dummy", "a", "a2"])
def test_the_default_is_checked_against_the_gateways_files_until_it_is_replaced(name):
    entry = directory(DEFAULT, OTHER).find(name)
    assert (entry.card, entry.name, entry.is_checked) == (DEFAULT, "a", True)
    assert not directory(replace(DEFAULT, is_replaced=True)).find(name).is_checked


def test_other_names_are_not_checked():
    models = directory(DEFAULT, OTHER, ADAPTER, names="mine")
    found = {name: (each.card.key, each.name, each.is_checked) for name, each in models.by_name.items()}
    assert found == {
        "mine": ("", "mine", True),
        "a": ("", "a", False),
        "a2": ("", "a", False),
        "team/b": ("team/b", "team/b", False),
        "b2": ("team/b", "team/b", False),
        "tuned": ("tuned", "tuned", False),
    }


def test_a_gateway_that_is_named_after_another_model_has_that_as_its_default():
    models = directory(DEFAULT, OTHER, names="b2")
    assert (models.find(None).card, models.find(None).is_checked) == (OTHER, False)
    assert models.find("a").card == DEFAULT


def test_the_gateways_limits_are_for_the_default_and_its_adapters():
    own_limit = replace(OTHER, key="c", names=("c",), max_input_tokens=7)
    models = directory(DEFAULT, OTHER, ADAPTER, own_limit, max_input_tokens=5, max_total_tokens=50)
    limits = {key: (each.max_model_len, each.max_input_tokens) for key, each in models.by_key.items()}
    assert limits == {"": (50, 5), "tuned": (50, 5), "team/b": (200, None), "c": (200, 7)}


@pytest.mark.parametrize("name", [None, "a", "tgi"])
def test_a_deleted_default_is_not_found(name):
    with pytest.raises(ModelNotFound, match="runs team/b or b2, not"):
        directory(OTHER).find(name)


def test_the_list_of_known_names_is_bounded():
    cards = [replace(ADAPTER, key=f"n{index}", names=(f"n{index}",)) for index in range(1000)]
    with pytest.raises(ModelNotFound, match="or 982 more") as raised:
        directory(DEFAULT, *cards).find("x" * 10_000)
    assert len(raised.value.message) < 500


def test_cards_outlast_a_broker_that_has_none():
    models = directory(DEFAULT, OTHER)
    models.observe(None)
    assert models.find("b2").card == OTHER


def test_before_the_first_cards_other_names_wait_and_are_then_unavailable(monkeypatch):
    async def scenario():
        models = directory()
        assert (await models.resolve("a2")).is_checked
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr("gateway.model_directory._FIRST_CARDS_SECONDS", 0.01)
            await models.resolve("b2")
        waiting = asyncio.create_task(models.resolve("b2"))
        await asyncio.sleep(0)
        models.observe((DEFAULT, OTHER))
        assert (await waiting).card == OTHER

    asyncio.run(scenario())


def test_tritons_names_follow_the_cards():
    models = directory(DEFAULT, OTHER)
    repository = ModelRepository(models)
    served_names = [repository.find(name).served_name for name in ("b", "team/b", "ensemble")]
    assert served_names == ["team/b", "team/b", None]
    models.observe((OTHER, replace(OTHER, key="others/b", names=("others/b",))))
    assert list(repository.by_name) == ["team/b", "b2", "others/b"]


def test_the_rows_of_a_batch_have_one_version():
    context = InferContext(None, request_ids=["1", "2"])
    context.observe({"type": "accepted", "model_version": "old"})
    assert context.origin == Origin("old", None)
    with pytest.raises(ModelChanged):
        context.observe({"type": "accepted", "model_version": "new"})


def test_the_version_stays_when_the_fingerprint_goes():
    origin = Origin().after({"type": "accepted", "model_version": "v", "fingerprint": "f"})
    assert origin.headers == {"x-tokenline-model-version": "v", "x-tokenline-fingerprint": "f"}
    assert origin.after({"type": "token", "numerics_changed": {}}).headers == {
        "x-tokenline-model-version": "v"
    }
