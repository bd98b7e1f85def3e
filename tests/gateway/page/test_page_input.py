"""Keys, drafts, buttons and the keyboard."""

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import KEY

pytestmark = pytest.mark.slow
TOO_MANY_TOKENS = 10**6


def test_a_bad_key_is_explained_and_asked_for_again(keyless_chat):
    chat = keyless_chat
    expect(chat.health).to_have_text("Needs a key")
    expect(chat.alert).to_have_count(0)
    for key, problem in [
        ("wrong", "refused that key"),
        (f"“{KEY}”", "cannot contain “"),
        (f"{KEY}\u200b", "U+200B"),
        ("wrong", "refused that key"),
        ("sésame", "cannot contain é"),
        ("  ", "blank"),
    ]:
        chat.enter_key(key)
        expect(chat.alert).to_contain_text(problem)
        expect(chat.key).to_be_focused()
    chat.page.reload()
    expect(chat.alert).to_contain_text("refused that key")
    chat.enter_key(f" {KEY} ")
    expect(chat.health).to_have_text("Ready")
    expect(chat.alert).to_have_count(0)
    chat.page.reload()
    expect(chat.health).to_have_text("Ready")


def expect_draft(chat, message, tokens, beams):
    expect(chat.message).to_have_value(message)
    expect(chat.page.get_by_label("Most tokens")).to_have_value(str(tokens))
    expect(chat.page.get_by_label("Beams", exact=True)).to_have_value(str(beams))


def test_a_question_and_its_settings_outlast_asking_for_the_key(keyless_chat):
    chat = keyless_chat
    expect(chat.key).to_be_focused()
    chat.converse("Hello", tokens=77, beams=2)
    expect(chat.key).to_be_focused()
    chat.sign_in()
    expect_draft(chat, "Hello", 77, 2)
    expect(chat.alert).to_have_count(0)
    expect(chat.turns).to_have_count(0)


def test_a_draft_outlasts_a_reload_and_a_sent_message_does_not_return(chat, site):
    site.script("Hi")
    chat.write("Two\nlines", tokens=77, beams=2)
    chat.page.reload()
    expect_draft(chat, "Two\nlines", 77, 2)
    chat.converse(tokens=55)
    chat.page.reload()
    expect_draft(chat, "", 55, 1)


def test_a_refusal_is_shown_and_the_message_is_kept(chat):
    chat.ask("Hello", tokens=TOO_MANY_TOKENS)
    expect(chat.alert).to_contain_text("at most")
    expect(chat.message).to_have_value("Hello")
    expect(chat.turns).to_have_count(0)


def test_typing_while_a_refusal_is_on_its_way_loses_neither_text(chat):
    with chat.submissions_held():
        chat.submit("First", tokens=TOO_MANY_TOKENS)
        chat.page.keyboard.type("Sec")
    expect(chat.alert).to_contain_text("at most")
    chat.page.keyboard.type("ond")
    expect(chat.message).to_have_value("First\n\nSecond")
    chat.page.reload()
    expect(chat.message).to_have_value("First\n\nSecond")


def test_clicking_send_twice_gives_one_whole_reply(chat, site):
    site.script("One whole reply")
    chat.write("Hello")
    box = chat.send.bounding_box()
    centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    with site.steps.held():
        chat.page.mouse.dblclick(*centre)
        site.steps.allow(3)
        expect(chat.answer).to_have_text("One")
        # However slow the second click is.
        chat.page.mouse.click(*centre)
    chat.wait_until_ended()
    expect(chat.turns).to_have_count(2)
    expect(chat.answer).to_have_text("One whole reply")
    expect(chat.ending).to_be_hidden()


def test_clicking_stop_twice_does_not_send_the_question_again(chat, site):
    with site.steps.held():
        chat.ask("Hello")
        chat.stop.dblclick()
        expect(chat.message).to_have_value("Hello")
        expect(chat.turns).to_have_count(0)


def test_a_chat_by_keyboard_alone(keyless_chat, site):
    chat, keyboard = keyless_chat, keyless_chat.page.keyboard

    def tab_to(target):
        for _ in range(6):
            keyboard.press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {target}")

    site.script("A long reply")
    expect(chat.key).to_be_focused()
    keyboard.type(f"{KEY}\n")
    with site.steps.held():
        keyboard.type("Hello")
        tab_to(chat.send)
        keyboard.press("Enter")
        expect(chat.message).to_be_focused()
        site.steps.allow(6)
        expect(chat.answer).to_have_text("A long")
        keyboard.type("Next\n")
        tab_to(chat.stop)
        keyboard.press("Space")
        expect(chat.ending).to_contain_text("stopped")
    expect(chat.message).to_be_focused()
    expect(chat.message).to_have_value("Next")
    tab_to(chat.page.get_by_role("button", name="New chat"))
    keyboard.press("Enter")
    expect(chat.turns).to_have_count(0)
    expect(chat.message).to_be_focused()


def test_the_page_works_where_nothing_can_be_stored(keyless_chat, site):
    chat = keyless_chat
    site.script("Hi")
    chat.page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    chat.page.reload()
    chat.sign_in()
    chat.converse()
    expect(chat.answer).to_have_text("Hi")
