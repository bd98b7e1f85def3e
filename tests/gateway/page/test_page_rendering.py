"""Markdown, reasoning, the selection, scrolling and narrow screens."""

import pytest
from playwright.sync_api import expect

from tests.support.chat_page import OTHER_HOST

pytestmark = pytest.mark.slow
CODE = 'def greet():\n\tprint("<b>&amp;</b>")\n\n    return `1`'
DOCUMENT = f"""\
# Title

Some **bold**, *slanted* and `<code>` &amp; a [link](https://example.invalid/a?b=1&c=2).
Steps:
- one
- two

  1. nested

3. third

4. fourth

```python
{CODE}
```

> quoted

| Name | Count |
|---|--:|
| a | 1 |

---
The end
"""
PARAGRAPHS = "".join(f"Line {number}\n\n" for number in range(40))


def test_markdown_is_rendered(chat, site):
    site.script(DOCUMENT + "\n[Defined][later]\n\na\n\nb\n\n[later]: https://example.invalid/later")
    chat.converse()
    for selector, texts in {
        "h1": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p > code": ["<code>"],
        "a[href='https://example.invalid/a?b=1&c=2'][rel~=noreferrer][target=_blank]": ["link"],
        "a[href$=later]": ["Defined"],
        "ul ol li": ["nested"],
        "ol[start='3'] li": ["third", "fourth"],
        "blockquote": ["quoted"],
        "td": ["a", "1"],
    }.items():
        expect(chat.answer.locator(selector)).to_have_text(texts)
    expect(chat.answer.locator("td").last).to_have_css("text-align", "right")
    assert chat.answer.locator("pre").text_content() == CODE


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_what_is_shown_does_not_depend_on_where_the_text_was_cut(keyless_chat, newline):
    differing_cuts = """async (text) => {
        const { MarkdownView } = await import("./page/markdown.js");
        return [1, 2, 3, 5, 8, 21].flatMap((step) => {
            const growing = new MarkdownView();
            const cuts = [];
            for (let end = step; end < text.length + step; end += step) {
                const fresh = new MarkdownView();
                for (const view of [growing, fresh]) view.showSoFar(text.slice(0, end));
                if (!growing.node.isEqualNode(fresh.node)) cuts.push(text.slice(0, end));
            }
            return cuts;
        });
    }"""
    assert keyless_chat.page.evaluate(differing_cuts, DOCUMENT.replace("\n", newline)) == []


def test_a_reply_can_run_nothing_and_fetch_nothing(chat, site):
    html = '<img src="x" onerror="document.title = 1"><script>document.title = 1</script><b>bold</b>'
    schemes = ["javascript:alert(1)", "JaVaScRiPt:alert(1)", "java&#115;cript:alert(1)", "data:text/html,x"]
    links = [
        f"[a]({url}) <{url}> ![a]({url})" for url in [*schemes, "vbscript:x", "/v1/status", "//x.invalid"]
    ]
    picture = f"{site.url}/picture.png"
    site.script("\n\n".join([html, *links, f"![A cat]({picture})", f"```{html}\n{html}\n```"]))
    chat.converse(html)
    for _ in range(2):
        expect(chat.turns.first).to_have_text(html)
        expect(chat.answer.locator("p").first).to_have_text(html)
        expect(chat.log.locator("img, b, script")).to_have_count(0)
        expect(chat.log.locator("a")).to_have_text(["Image: A cat"])
        expect(chat.log.locator("a")).to_have_attribute("href", picture)
        assert chat.page.title() == "Tokenline"
        chat.page.reload()
    with pytest.raises(Exception, match="TrustedHTML"):
        chat.log.evaluate("log => log.innerHTML = '<b></b>'")


@pytest.mark.parametrize("host", ["127.0.0.1", OTHER_HOST])
def test_code_is_copied_exactly_even_while_the_reply_goes_on(keyless_chat, site, host):
    chat = keyless_chat
    chat.page.goto(site.url.replace("127.0.0.1", host))
    assert chat.page.evaluate("'clipboard' in navigator") == (host != OTHER_HOST)
    chat.sign_in()
    code = f"{CODE}  # {host}"
    shown = f"```python\n{code}\n```\nAnd"
    site.script(f"{shown} more")
    with site.steps.held():
        chat.ask()
        site.steps.allow(len(shown))
        expect(chat.answer).to_contain_text("And")
        button = chat.answer.get_by_role("button")
        button.press("Enter")
        expect(button).to_have_text("Copied")
    chat.wait_until_ended()
    expect(button).to_be_focused()
    chat.message.press("ControlOrMeta+v")
    expect(chat.message).to_have_value(code)


def test_reasoning_is_apart_from_the_answer(chat, site):
    reasoning = chat.page.locator(".reasoning .markdown").last
    site.script("<think>Let me see</think>Four")
    with site.steps.held():
        chat.ask()
        site.steps.allow(7)
        expect(reasoning).to_have_text("Let me")
        expect(reasoning).to_be_visible()
        chat.page.get_by_text("Reasoning").click()
    chat.wait_until_ended()
    for _ in range(2):
        expect(chat.answer).to_have_text("Four")
        expect(reasoning).to_have_text("Let me see")
        expect(reasoning).to_be_hidden()
        chat.page.reload()
    chat.converse(tokens=4)
    expect(reasoning).to_have_text("Let")
    expect(chat.ending).to_contain_text("limit of 4 tokens")


def select(locator, word):
    locator.evaluate(
        """(node, word) => {
            const text = document.createTreeWalker(node, NodeFilter.SHOW_TEXT).nextNode();
            const start = text.data.indexOf(word);
            getSelection().setBaseAndExtent(text, start, text, start + word.length);
        }""",
        word,
    )


@pytest.mark.parametrize(
    ("selector", "begun", "rest"),
    [
        (".answer p", "Pick these words **and", " more** text\n- a list\n\nNext\n\nblocks"),
        (".answer li", "- Pick these words and", " more\n\n- now a loose list"),
        (".answer pre", "```\nPick these words and", " more\n```\nDone"),
        (".user", "words and", " more"),
    ],
    ids=["paragraph", "list", "code", "question"],
)
def test_a_selection_outlasts_the_stream(chat, site, selector, begun, rest):
    site.script(begun + rest)
    with site.steps.held():
        chat.ask("Pick these words")
        site.steps.allow(len(begun))
        expect(chat.answer).to_contain_text("and")
        select(chat.log.locator(selector), "these")
        for _ in rest:
            site.steps.allow(1)
            chat.page.evaluate("new Promise(requestAnimationFrame)")
    chat.wait_until_ended()
    assert chat.selection() == "these"


def test_a_selection_in_the_stages_outlasts_their_refresh(chat, site):
    select(chat.page.locator("#stages td").first, "gateway")
    with site.steps.held():
        site.client.submit(prompt="Hi", max_tokens=1)
        expect(chat.page.locator("#stages")).to_contain_text("1 open")
    assert chat.selection() == "gateway"


def test_the_chat_follows_a_reply_until_the_reader_scrolls_up_and_a_reload_keeps_the_place(chat, site):
    site.script(f"{PARAGRAPHS}Middle\n\n{PARAGRAPHS}")
    with site.steps.held():
        chat.ask()
        site.steps.allow(len(PARAGRAPHS + "Middle"))
        expect(chat.log.get_by_text("Middle")).to_be_in_viewport()
        chat.page.reload()
        expect(chat.log.get_by_text("Middle")).to_be_in_viewport()
        place = chat.scroll_top() - 30
        chat.log.evaluate("(log, place) => log.scrollTop = place", place)
        site.steps.allow(20)
        expect(chat.log.get_by_text("Line 1", exact=True)).to_have_count(2)
        assert chat.scroll_top() == place > 0
        chat.page.reload()
    chat.wait_until_ended()
    assert chat.scroll_top() == place
    chat.page.reload()
    assert chat.scroll_top() == place
    chat.converse("More")
    assert chat.is_at_end()
    chat.page.reload()
    assert chat.is_at_end() and chat.scroll_top() > place


def test_a_narrow_screen_shows_the_beams_and_the_buttons_in_one_row(chat, site):
    chat.page.set_viewport_size({"width": 320, "height": 568})
    word = "w" * 80
    site.script(f"{word}\n\n```\n{word}\n```\n\n|{word}|\n|-|", when={"Search": "A fairly long reply" * 9})
    chat.converse(word)
    with site.steps.held():
        chat.ask("Search", beams=3)
        site.steps.allow(80)
        beams = chat.page.locator("#beams li")
        expect(beams).to_have_count(3)
        buttons = chat.page.locator("#ask button").all()
        for part in [*beams.all(), *buttons, chat.message, chat.turns.last]:
            expect(part).to_be_in_viewport(ratio=0.95)
        assert len({(box["y"], box["height"]) for box in [button.bounding_box() for button in buttons]}) == 1
        for part in [chat.page.locator("html"), chat.log]:
            assert part.evaluate("node => node.scrollWidth <= node.clientWidth")
        chat.stop.click()
