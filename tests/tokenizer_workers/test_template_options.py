"""A template's variables: the server's defaults, documents, thinking and the date."""

from datetime import date

import pytest

from tests.tokenizer_workers.small_templates import QUESTION, make_renderer, make_tokenizer, refuse, template
from tokenline.errors import InvalidRequest, StartupError
from tokenline.protocol.request import Chat


def render(source, options=None, **settings):
    return make_renderer(source, **settings).render(Chat((QUESTION,), template_options=options or {}))


def test_a_requests_variables_win_over_the_servers():
    defaults = '{"a": 1, "b": 2}'
    assert render("{{ a }}{{ b }}", {"b": 3}, default_chat_template_kwargs=defaults) == "13"


def test_the_server_may_name_the_default_template():
    sources, defaults = {"default": "Plain", "rag": "Rag"}, '{"chat_template": "rag"}'
    assert render(sources, default_chat_template_kwargs=defaults) == "Rag"
    assert render(sources, {"chat_template": "default"}, default_chat_template_kwargs=defaults) == "Plain"


@pytest.mark.parametrize("defaults", ['{"tokenize": true}', '{"chat_template": "x"}', '{"mood": "bad"}'])
def test_unusable_defaults_stop_the_start(defaults):
    with pytest.raises(StartupError, match="--default-chat-template-kwargs"):
        make_renderer(refuse("mood"), default_chat_template_kwargs=defaults)


def test_documents_are_rendered_as_in_transformers():
    source = template(before="{% for d in documents or [] %}({{ d.title }}: {{ d.text }}){% endfor %}")
    documents = [{"title": "Map", "text": "North"}]
    expected = make_tokenizer(source).apply_chat_template([QUESTION], documents=documents, tokenize=False)
    assert render(source, {"documents": documents}) == expected == "(Map: North)[user:Where?]"
    with pytest.raises(InvalidRequest, match="must be a list of objects"):
        render(source, {"documents": ["North"]})


@pytest.mark.parametrize(
    ("known", "given", "expected"),
    [
        (["none", "high"], "minimal", "high"),
        (["none", "high"], "none", "none"),
        (["low", "medium", "xhigh"], "none", "low"),
        (["low", "medium", "xhigh"], "high", "xhigh"),
        (["low", "medium", "high"], "max", "high"),
    ],
)
def test_an_effort_that_is_refused_becomes_the_nearest(known, given, expected):
    source = refuse(f"reasoning_effort and reasoning_effort not in {known}") + "{{ reasoning_effort }}"
    assert render(source, {"reasoning_effort": given}) == expected
    assert render(source, default_chat_template_kwargs=f'{{"reasoning_effort": "{given}"}}') == expected


def test_an_effort_is_left_out_where_the_template_takes_none_of_the_usual_ones():
    source = "{{ (reasoning_effort or 50) + 1 }}"
    assert [render(source, {"reasoning_effort": effort}) for effort in ("high", 7)] == ["51", "8"]


def test_harmony_gets_one_of_its_three_efforts():
    assert render("<|channel|>{{ reasoning_effort }}", {"reasoning_effort": "minimal"}) == "<|channel|>low"


def test_options_that_a_template_lacks_change_nothing():
    assert render(template(), {"reasoning_effort": "high", "enable_thinking": True}) == "[user:Where?]"


def test_enable_thinking_sets_the_switch_that_the_template_has():
    source = "{{ 'on' if thinking else 'off' }}"
    assert render(source, {"enable_thinking": True}) == "on"
    assert render(source, {"enable_thinking": True, "thinking": False}) == render(source) == "off"
    assert render("{{ reasoning_effort or 'none' }}", {"enable_thinking": True}) == "high"


@pytest.mark.parametrize("form", ["%d %b %Y", "%B %-d, %Y (%A)", "%Y-%m-%d %H:%M", "100%% %%d %j", ""])
def test_the_date_can_be_pinned(form):
    day = date(2024, 2, 3)
    source = (
        "{% macro today() %}{{ strftime_now(form) }}{% endmacro %}{{ today() + '|' + strftime_now(form) }}"
    )
    assert render(source, {"form": form}, template_date=day) == day.strftime(f"{form}|{form}")


@pytest.mark.parametrize("start", ["\n", "  {% if true %}{% endif %}", " a"])
def test_pinning_the_date_changes_nothing_else(start):
    source = start + "{{ strftime_now('%C') if strftime_now is defined }}\n"
    assert render(source, template_date=date(2024, 2, 3)) == render(source)
