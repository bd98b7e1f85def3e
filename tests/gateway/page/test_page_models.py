"""The page's lists of models and stages, and its picker."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow


def test_one_model_needs_no_picker(chat, site):
    (model,) = site.client.status()["models"]
    expect(chat.page.locator("#models")).to_contain_text(model["version"])
    expect(chat.page.get_by_role("combobox")).to_be_hidden()


def test_a_question_goes_to_the_picked_model_even_after_a_reload(chat, site):
    page, status = chat.page, site.client.status()
    (model,) = status["models"]
    status["models"].append(model | {"name": "tuned", "base": model["name"], "version": "v2"})
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    page.get_by_role("combobox").select_option("tuned")
    expect(page.locator("#models tr").last).to_contain_text(f"tunedv2adapter on {model['name']}")
    page.unroute("**/v1/status")
    page.reload()
    expect(page.get_by_role("combobox")).to_have_value("tuned")
    chat.ask()
    expect(chat.alert).to_contain_text("not tuned")


def test_a_worker_that_failed_its_self_check_is_marked(chat, site):
    status = site.client.status()
    (worker,) = [stage for stage in status["stages"] if stage["role"] == "worker"]
    assert worker["self_check_failure"] == ""
    worker["self_check_failure"] = "The CUDA kernels gave wrong results (attention)."
    chat.page.route("**/v1/status", lambda route: route.fulfill(json=status))
    expect(chat.health).to_have_text("Ready, but a GPU failed its self-check")
    expect(chat.page.locator("#stages tr:has(.down)")).to_contain_text("gave wrong results (attention)")
