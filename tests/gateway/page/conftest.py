"""The page, in headless Chromium."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.support.chat_page import KEY, OTHER_HOST, ChatPage
from tests.support.programs import program
from tests.support.scripted_server import ScriptedServer


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """With no speculation, a step is one character. A test that kills a stage waits for its return."""
    with ScriptedServer(tmp_path_factory.mktemp("site"), api_key=KEY, speculate=0) as server:
        yield server


# Not for the session: while Playwright runs, no other test can start an event loop.
@pytest.fixture(scope="module")
def browser():
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        f"--host-resolver-rules=MAP {OTHER_HOST} 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@pytest.fixture
def keyless_chat(browser, site):
    """Every test also checks that no script failed, and that the page asked only its own server."""
    page = browser.new_page()
    script_errors, fetched, console = [], [], []
    page.on("pageerror", lambda error: script_errors.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: console.append(message.text))
    page.goto(site.url)
    yield ChatPage(page)
    page.close()
    assert not script_errors
    assert not [line for line in console if "Content Security Policy" in line]
    assert {urlsplit(url).port for url in fetched} == {site.settings["port"]}


@pytest.fixture
def chat(keyless_chat):
    keyless_chat.sign_in()
    return keyless_chat
