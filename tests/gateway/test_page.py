"""The page, in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import ToyServer
from tests.support.programs import program

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
HTML = '<img src="x" onerror="document.title = 1"><b>bold</b>'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ToyServer(tmp_path_factory.mktemp("site"), api_key="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@pytest.fixture
def page(browser, site):
    page = browser.new_page()
    script_errors, fetched = [], []
    page.on("pageerror", lambda error: script_errors.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(site.url)
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Use key").click()
    expect(page.get_by_role("status")).to_have_text("Ready")
    yield page
    page.close()
    assert not script_errors
    assert fetched and all(url.startswith(site.url) for url in fetched)


def ask(page, message, tokens, beams=1, **more):
    """`more` is added to the request on its way."""

    def amend(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | more))

    page.route("**/v1/requests", amend)
    page.get_by_label("Most tokens").fill(str(tokens))
    page.get_by_label("Beams").fill(str(beams))
    page.get_by_label("Message").fill(message)
    with page.expect_response("**/v1/requests") as answered:
        page.get_by_label("Message").press("Enter")
    return answered.value.json().get("id")


def finished_text(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".assistant").text_content()


def test_a_reply_carries_on_after_a_reload_and_a_dead_worker_and_gateway(page, site):
    with site.steps.held():
        request_id = ask(page, "Hello", 60)
        site.steps.allow(10)
        expect(page.locator(".assistant")).not_to_be_empty()
        # Or a stage could be back before the page had looked.
        with site.without_restarts():
            site.signal(site.pid("worker"))
            expect(page.locator("#stages .down")).to_have_text("worker")
        page.reload()
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        expect(page.locator(".assistant")).not_to_be_empty()
        site.signal(site.pid("gateway"))
        site.wait_until_whole()
    text = finished_text(page)
    result = site.client.get(request_id)
    assert text == result["choices"][0]["text"] and result["usage"]["completion_tokens"] == 60
    expect(page.locator("#stages .up")).to_have_count(5)


def test_beams_are_live_and_can_be_stopped(page, site):
    with site.steps.held():
        request_id = ask(page, "Hello", 60, beams=3)
        site.steps.allow(1)
        expect(page.locator("#beams li")).to_have_count(3)
        after_one_step = page.locator("#beams").text_content()
        site.steps.allow(1)
        expect(page.locator("#beams")).not_to_have_text(after_one_step)
        expect(page.locator("#stages")).to_contain_text("3 running")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert site.client.get(request_id)["state"] == "cancelled"


def test_model_text_is_never_read_as_html(page):
    ask(page, HTML, 99, guided_choice=[HTML])
    assert finished_text(page) == HTML
    page.reload()
    expect(page.locator(".turn")).to_have_text([HTML, HTML])
    assert page.locator("img, b").count() == 0 and page.title() == "Tokenline"


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    ask(page, "Hello", 10**6)
    expect(page.get_by_role("alert")).to_contain_text("at most 32768")
    expect(page.get_by_label("Message")).to_have_value("Hello")
