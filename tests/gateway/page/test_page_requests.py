"""How a reply ends, and what the page does while the server is away."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
REPLY = "The quick brown fox jumps over the lazy dog"


@pytest.fixture(autouse=True)
def scripted_reply(site):
    site.script(REPLY)


def begin_reply(chat, site):
    """Hold the steps first."""
    request_id = chat.ask()
    site.steps.allow(9)
    expect(chat.answer).to_have_text("The quick")
    return request_id


def wait_until_cancelled(chat, site, request_id):
    def is_cancelled():
        # The page's calls pass through Playwright, which runs only when called.
        chat.page.title()
        return site.client.get(request_id)["state"] == "cancelled"

    wait_until(is_cancelled, what="the request to be cancelled")


def test_a_reply_carries_on_after_a_reload_and_a_dead_worker_and_gateway(chat, site):
    with site.steps.held():
        begin_reply(chat, site)
        # Or a stage could be back before the page had looked.
        with site.without_restarts():
            site.signal(site.pid("worker"))
            expect(chat.page.locator("#stages .down")).to_have_text("worker")
            chat.page.reload()
            expect(chat.stop).to_be_enabled()
            expect(chat.answer).to_have_text("The quick")
            site.signal(site.pid("gateway"))
            expect(chat.alert).to_contain_text("Trying again")
        site.wait_until_whole()
        expect(chat.alert).to_have_count(0)
    chat.wait_until_ended()
    expect(chat.answer).to_have_text(REPLY)
    expect(chat.page.locator("#stages .up")).to_have_count(5)


def test_a_reply_cut_by_the_token_limit_says_so_and_a_whole_one_does_not(chat, site):
    chat.converse(tokens=9)
    expect(chat.ending).to_have_text("Cut off at the limit of 9 tokens.")
    chat.converse("Go on")
    expect(chat.ending).to_be_hidden()
    assert "The quick<|im_end|>" in site.last_prompt and "Cut off" not in site.last_prompt
    chat.page.reload()
    expect(chat.page.locator(".ending")).to_have_text(["Cut off at the limit of 9 tokens.", ""])


def test_a_stopped_reply_says_so(chat, site):
    with site.steps.held():
        request_id = begin_reply(chat, site)
        chat.stop.click()
        wait_until_cancelled(chat, site, request_id)
    chat.page.reload()
    expect(chat.answer).to_have_text("The quick")
    expect(chat.ending).to_have_text("You stopped this reply.")


def test_a_reply_cancelled_from_elsewhere_says_so(chat, site):
    with site.steps.held():
        site.client.cancel(begin_reply(chat, site))
        expect(chat.ending).to_have_text("Cancelled on the server.")


def test_a_reply_that_the_server_has_forgotten_says_so(chat, site):
    with site.steps.held():
        request_id = begin_reply(chat, site)
        with chat.server_unreachable():
            chat.page.reload()
            site.client.delete(request_id)
    expect(chat.ending).to_contain_text("unknown, or has expired")
    expect(chat.answer).to_have_text("The quick")
    expect(chat.alert).to_have_count(0)


def test_a_reply_that_fails_says_why(chat):
    events = [{"type": "token", "text": "Half"}, {"type": "error", "error": {"message": "Out of time."}}]
    body = "".join(f"id: x:{number}\ndata: {json.dumps(event)}\n\n" for number, event in enumerate(events, 1))
    chat.page.route("**/events?*", lambda route: route.fulfill(body=body))
    chat.converse(tokens=1)
    expect(chat.answer).to_have_text("Half")
    expect(chat.ending).to_have_text("Failed: Out of time.")


def test_an_empty_reply_says_so(chat, site):
    site.script("")
    chat.converse()
    expect(chat.ending).to_contain_text("without an answer")


def test_a_question_can_be_withdrawn_while_the_server_is_down(chat, site):
    with chat.server_unreachable():
        chat.submit("Withdrawn")
        expect(chat.alert).to_contain_text("cannot be reached")
        chat.stop.click()
        expect(chat.message).to_have_value("Withdrawn")
        expect(chat.alert).to_have_count(0)
        expect(chat.turns).to_have_count(0)
        chat.submit("Kept")
        expect(chat.alert).to_contain_text("cannot be reached")
        sent = []
        chat.page.on("request", lambda request: sent.append(request.post_data or ""))
    expect(chat.answer).to_have_text(REPLY)
    expect(chat.alert).to_have_count(0)
    assert "Kept" in "".join(sent) and "Withdrawn" not in "".join(sent)


def test_a_question_withdrawn_on_its_way_is_cancelled_when_it_arrives(chat, site):
    with site.steps.held():
        with (
            chat.page.expect_response("**/v1/requests") as answered,
            chat.submissions_held() as wait_until_sent,
        ):
            chat.submit("Hello")
            wait_until_sent()
            chat.stop.click()
            expect(chat.message).to_have_value("Hello")
        wait_until_cancelled(chat, site, answered.value.json()["id"])
    expect(chat.turns).to_have_count(0)


@pytest.mark.parametrize("reload", [False, True])
def test_stop_works_while_the_server_is_down_and_reaches_it_later(chat, site, reload):
    with site.steps.held():
        request_id = begin_reply(chat, site)
        with chat.server_unreachable():
            chat.stop.click()
            if reload:
                chat.page.reload()
            expect(chat.ending).to_have_text("You stopped this reply.")
            expect(chat.send).to_be_enabled()
            assert site.client.get(request_id)["state"] != "cancelled"
        wait_until_cancelled(chat, site, request_id)
    expect(chat.alert).to_have_count(0)


def test_the_errors_of_a_proxy_are_named_and_only_passing_ones_are_retried(chat):
    def answer_with(status):
        chat.page.route("**/v1/requests", lambda route: route.fulfill(status=status, body="<h1>No</h1>"))

    answer_with(502)
    chat.submit("Hello")
    expect(chat.alert).to_contain_text("answered 502. Trying again")
    answer_with(413)
    expect(chat.alert).to_have_text("The server answered 413.")
    expect(chat.message).to_have_value("Hello")


def test_beams_are_live_and_can_be_stopped(chat, site):
    beams = chat.page.locator("#beams")
    with site.steps.held():
        request_id = chat.ask(tokens=60, beams=3)
        site.steps.allow(1)
        expect(beams.locator("li")).to_have_count(3)
        after_one_step = beams.text_content()
        site.steps.allow(1)
        expect(beams).not_to_have_text(after_one_step)
        expect(chat.page.locator("#stages")).to_contain_text("3 running")
        chat.stop.click()
        wait_until_cancelled(chat, site, request_id)
    expect(beams).to_be_hidden()
