"""Whatever a template's habits, a conversation reaches the prompt whole."""

import copy
import os
import random
import re
from pathlib import Path

import pytest

from tests.tokenizer_workers.small_templates import (
    ALTERNATES,
    ALTERNATES_AROUND_CALLS,
    CALLS,
    LIST_TOOLS,
    ONE_CALL,
    QUESTION,
    RESULTS,
    TOOLS,
    TWO_CALLS,
    call,
    make_renderer,
    make_tokenizer,
    refuse,
    result,
    say,
    template,
)
from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Chat

CITY = "<tool_call>{{ c.function.arguments.values() | join }}"
PARTS = "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %}"
SHORT_IDS = template(
    before=LIST_TOOLS + ALTERNATES_AROUND_CALLS,
    check=refuse("m.role == 'tool' and m.tool_call_id | length != 9")
    + refuse("m.role == 'assistant' and not m.content and not m.tool_calls"),
    content="{{ m.content }}{{ '#' + m.tool_call_id if m.role == 'tool' }}",
    call=refuse("c.id | length != 9") + "[TOOL_CALLS]{{ c.function | tojson }}#{{ c.id }}",
)
SINGLE_CALLS = template(
    check=refuse("m.tool_calls and m.tool_calls | length > 1"),
    content="{{ m.content if not m.tool_calls }}",
    call=CITY,
)
ALTERNATING = template(before="", check=ALTERNATES, call="")
FIRST_SYSTEM_ONLY = template(check=refuse("m.role == 'system' and not loop.first"))


def render(source, *messages, **fields):
    return make_renderer(source).render(Chat(messages, **fields))


def test_a_template_that_takes_everything_is_given_what_transformers_would_give_it():
    source = template(before="{{ tools | tojson }}{# developer #}")
    question = (say("system", "a"), say("developer", "b"), QUESTION, QUESTION, say("system", "c"))
    parsed = [call("call_of_the_weather", arguments={"city": "Paris"})]
    parsed.append(call("call_of_the_time", "time", {"city": "Rome"}))
    expected = make_tokenizer(source).apply_chat_template(
        [*question, say("assistant", "d", tool_calls=parsed), *RESULTS], tools=list(TOOLS), tokenize=False
    )
    assert (
        render(source, *question, say("assistant", "d", tool_calls=CALLS), *RESULTS, tools=TOOLS) == expected
    )


@pytest.mark.parametrize("variable", ["xml_tools", "available_tools"])
def test_tools_go_in_the_variable_that_is_read(variable):
    source = template(before=LIST_TOOLS.replace("tools", variable))
    assert render(source, QUESTION, tools=TOOLS) == "(tool weather)(tool time)[user:Where?]"


@pytest.mark.parametrize(
    ("key", "marker", "start"),
    [
        ("tools", "<|/tool|>", '[{"name": "weather"'),
        ("functions", "<function_calls>", '[{"type": "function"'),
    ],
)
def test_tools_go_on_the_system_message_where_that_is_read(key, marker, start):
    content = "{{ m.content }}{{ m." + key + " + '" + marker + "' if m." + key + " }}"
    source = template(before="", content=content, call="")
    assert render(source, say("system", "Hi"), QUESTION, tools=TOOLS).startswith("[system:Hi" + start)
    assert re.match(r"\[system:[\w .]+" + re.escape(start), render(source, QUESTION, tools=TOOLS))
    assert render(source, QUESTION) == "[user:Where?]"


def test_tools_that_are_written_only_with_a_system_message_get_one():
    source = template(before="{% if messages[0].role == 'system' %}" + LIST_TOOLS + "{% endif %}")
    assert render(source, QUESTION, tools=TOOLS).startswith("(tool weather)(tool time)[system:")


def test_a_template_that_mentions_tools_and_drops_them_is_given_them_as_text():
    prompt = render(template(before="{% set unused = tools %}", call=""), *ONE_CALL, tools=TOOLS[:1])
    assert prompt == (
        '[user:You can call these functions:\n{"name": "weather", "description": "Finds the weather", '
        '"parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}\n'
        "To call one, reply with its name and arguments in this form:\n"
        '<tool_call>\n{"name": "...", "arguments": {...}}\n</tool_call>\n\nWhere?]'
        '[assistant:<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>]'
        "[user:<tool_response>\nSunny\n</tool_response>]"
    )


def test_dropped_calls_are_written_in_the_models_own_format():
    source = template(call="", after="{# <|tool_call|> #}")
    assert render(source, *ONE_CALL, tools=TOOLS).endswith(
        '[assistant:<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}]][tool:Sunny]'
    )


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("m.role in ['user', 'assistant']", "[user:<tool_response>\nSunny\n</tool_response>]"),
        ("m.role in ['user', 'assistant', 'environment']", "[environment:Sunny]"),
    ],
)
def test_dropped_results_take_a_role_that_is_written(only, expected):
    assert render(template(only=only, call=CITY), *ONE_CALL).endswith("<tool_call>Paris]" + expected)


@pytest.mark.parametrize("name", ["{{ m.name }}", "{{ m.name + '' }}"], ids=["optional", "needed"])
def test_a_result_is_named_after_its_call(name):
    source = template(content="{% if m.role == 'tool' %}" + name + "={% endif %}{{ m.content }}")
    assert render(source, *TWO_CALLS[:2], *RESULTS[::-1]).endswith("[tool:time=Noon][tool:weather=Sunny]")


@pytest.mark.parametrize("arguments", ['{"city": "Paris"}', {"city": "Paris"}])
@pytest.mark.parametrize(
    "written", ["c.function.arguments", "'' + c.function.arguments", "c.function.arguments | tojson"]
)
def test_arguments_come_out_as_json_whichever_form_the_template_reads(written, arguments):
    source = template(call="{{ " + written + " }}")
    calling = say("assistant", tool_calls=[call("a", arguments=arguments)])
    assert render(source, QUESTION, calling).endswith('[assistant:{"city": "Paris"}]')


@pytest.mark.parametrize(("arguments", "expected"), [("", ""), ('{"city": "Pa', 'arguments={"city": "Pa')])
def test_arguments_that_were_empty_or_cut_short_are_taken_back(arguments, expected):
    source = template(call="{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}")
    calling = say("assistant", tool_calls=[call("a", arguments=arguments)])
    assert render(source, QUESTION, calling).endswith(f"[assistant:{expected}]")


def test_a_tool_needs_no_description_and_no_schema_that_the_template_understands():
    before = (
        "{% for t in tools or [] %}({{ t.function.name + ':' + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %} {{ p.type + '' }}{% endfor %}){% endfor %}"
    )
    source = template(before=before)
    assert render(source, QUESTION, tools=({"function": {"name": "f"}},)) == "(f:)[user:Where?]"
    nullable = {"name": "f", "parameters": {"properties": {"a": {"type": ["string", "null"]}}}}
    assert '"type": ["string", "null"]' in render(source, QUESTION, tools=({"function": nullable},))


def test_a_template_that_always_loops_over_tools_takes_a_plain_chat():
    assert render(template(before=LIST_TOOLS.replace(" or []", "")), QUESTION) == "[user:Where?]"


@pytest.mark.parametrize(
    "source",
    [SINGLE_CALLS, template(call="{% if loop.first %}" + CITY + "{% endif %}")],
    ids=["refused", "dropped"],
)
@pytest.mark.parametrize("results", [RESULTS, RESULTS[::-1], (result(None, "Sunny"), result(None, "Noon"))])
def test_parallel_calls_become_single_ones_each_with_its_result(source, results):
    assert render(source, *TWO_CALLS[:2], *results) == (
        "[user:Where?][assistant:<tool_call>Paris][tool:Sunny][assistant:<tool_call>Rome][tool:Noon]"
    )


def test_text_beside_a_call_becomes_a_turn_where_it_would_be_dropped():
    prompt = render(SINGLE_CALLS, QUESTION, say("assistant", "Let me see", tool_calls=CALLS[:1]))
    assert prompt == "[user:Where?][assistant:Let me see][assistant:<tool_call>Paris]"


def test_text_beside_calls_joins_the_answer_where_only_one_is_allowed():
    source = SINGLE_CALLS + ALTERNATES_AROUND_CALLS
    loop = (QUESTION, say("assistant", "a", tool_calls=CALLS[:1]), RESULTS[0])
    loop += (say("assistant", "b", tool_calls=CALLS[1:]), RESULTS[1])
    tool_use = "[assistant:<tool_call>Paris][tool:Sunny][assistant:<tool_call>Rome][tool:Noon]"
    assert render(source, *loop) == "[user:Where?][assistant:a\n\nb]" + tool_use
    assert render(source, *loop, say("assistant", "c")) == f"[user:Where?]{tool_use}[assistant:a\n\nb\n\nc]"


def test_two_results_are_one_turn_where_roles_must_alternate():
    assert render(ALTERNATING, *TWO_CALLS, say("user", "And?")).endswith(
        "[user:<tool_response>\nSunny\n</tool_response>\n\n<tool_response>\nNoon\n</tool_response>\n\nAnd?]"
    )


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_goes_under_the_key_that_is_read(key):
    source = template(content="{{ m." + key + " }}/{{ m.content }}")
    assert render(source, QUESTION, say("assistant", "Yes", reasoning_content="Hm")).endswith(":Hm/Yes]")


def test_reasoning_may_be_a_part_of_the_content():
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    )
    prompt = render(template(content=content), QUESTION, say("assistant", "Yes", reasoning_content="Hm"))
    assert prompt.endswith(":[THINK]Hm[/THINK]Yes]")


def test_reasoning_and_text_are_joined_where_a_call_may_have_only_one():
    source = template(
        check=refuse("m.tool_calls and m.content and m.thinking"),
        content="{{ m.content or m.thinking }}",
        call=CITY,
    )
    calling = say("assistant", "Let me see", reasoning_content="Hm", tool_calls=CALLS[:1])
    assert render(source, QUESTION, calling).endswith(":Hm\n\nLet me see<tool_call>Paris]")


@pytest.mark.parametrize(
    "content",
    [PARTS, "{% if m.role == 'system' %}{{ m.content + '' }}{% else %}" + PARTS + "{% endif %}"],
    ids=["all roles", "not the system's"],
)
def test_content_is_given_as_parts_where_only_those_are_read(content):
    prompt = render(template(content=content), say("system", "a"), QUESTION, say("assistant", "b"))
    assert prompt == "[system:a][user:Where?][assistant:b]"


def test_a_guard_that_reads_parts_and_alternates_sees_every_message():
    source = template(before="", check=ALTERNATES, content=PARTS, call="")
    assert render(source, say("system", "a"), QUESTION) == "[user:a\n\nWhere?]"


INSTRUCTED = (say("system", "a"), say("developer", "b"), say("user", "c"), say("assistant", "d"))
INSTRUCTED += (say("system", "e"), say("user", "f"))
MERGED = "[system:a\n\nb\n\ne][user:c][assistant:d][user:f]"
FOLDED = "[user:a\n\nb\n\ne\n\nc][assistant:d][user:f]"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(), "[system:a][system:b][user:c][assistant:d][system:e][user:f]"),
        (template(after="{# developer #}"), "[system:a][developer:b][user:c][assistant:d][system:e][user:f]"),
        (
            template(only="m.role != 'developer'"),
            "[system:a][system:b][user:c][assistant:d][system:e][user:f]",
        ),
        (FIRST_SYSTEM_ONLY, MERGED),
        (template(only="m.role != 'system' or m == messages[0]"), MERGED),
        (template(check=refuse("m.role == 'system'")), FOLDED),
        (template(only="m.role != 'system'"), FOLDED),
    ],
    ids=["any", "developer", "no developer", "later refused", "later dropped", "refused", "dropped"],
)
def test_system_messages_are_merged_only_as_far_as_needed(source, expected):
    assert render(source, *INSTRUCTED) == expected


def test_a_later_system_message_stays_wherever_the_template_takes_it():
    source = template(
        check=refuse("m.role == 'system' and not loop.first and loop.previtem.role == 'assistant'")
    )
    assert render(source, QUESTION, say("system", "a")) == "[user:Where?][system:a]"
    assert render(source, *INSTRUCTED) == MERGED
    with_developer = source.replace("m.role == 'system'", "m.role in ['system', 'developer']")
    assert render(with_developer, *INSTRUCTED[:4], say("developer", "e"), INSTRUCTED[5]) == MERGED


def test_a_system_message_that_is_written_only_in_a_final_user_turn_survives_a_tool_loop():
    content = (
        "{{ messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    )
    source = template(only="m.role != 'system'", content=content + "{{ m.content }}")
    assert render(source, say("system", "a"), QUESTION) == "[user:a|Where?]"
    assert render(source, say("system", "a"), *ONE_CALL).startswith("[user:a\n\nWhere?]")


def test_a_system_message_alone_is_a_users_where_it_needs_one():
    source = template(before=refuse("messages[-1].role == 'system'"))
    assert render(source, say("system", "a")) == "[user:a]"


def test_turns_are_merged_or_filled_in_where_they_must_alternate():
    messages = (say("assistant", "a"), say("assistant", "b"), say("user", "c"), say("user", "d"))
    assert render(ALTERNATING, *messages) == "[user: ][assistant:a\n\nb][user:c\n\nd]"
    assert render(template(), *messages) == "[assistant:a][assistant:b][user:c][user:d]"
    assert render(SHORT_IDS, *ONE_CALL, QUESTION).endswith("][assistant: ][user:Where?]")
    assert (
        render(SHORT_IDS, QUESTION, say("assistant"), QUESTION) == "[user:Where?][assistant: ][user:Where?]"
    )


def ids_in(*messages):
    return re.findall(r"#([^\[\]]*)", render(SHORT_IDS, *messages))


def test_foreign_ids_become_nine_characters_and_stay_so_as_the_conversation_grows():
    first, second, *answered = ids_in(*TWO_CALLS)
    assert answered == [first, second] and first != second
    assert all(re.fullmatch("[0-9a-zA-Z]{9}", short) for short in answered)
    assert ids_in(*ONE_CALL) == [first, first]


def test_a_mapped_id_never_collides_with_one_that_was_already_short():
    short, _ = ids_in(*ONE_CALL)
    calling = say("assistant", tool_calls=[CALLS[0], call(short)])
    mapped, kept, *answered = ids_in(QUESTION, calling, RESULTS[0], result(short, "Noon"))
    assert kept == short != mapped and answered == [mapped, kept]


def test_calls_without_ids_are_paired_with_their_results_in_order():
    calling = say("assistant", tool_calls=[call(None), call(None)])
    first, second, *answered = ids_in(QUESTION, calling, result(None, "a"), result(None, "b"))
    assert answered == [first, second] and first != second


def test_a_refusal_that_no_form_gets_past_is_reported():
    with pytest.raises(InvalidRequest, match="refused `messages`: not like this"):
        render(template(check=refuse("'Where' in m.content")), QUESTION, tools=TOOLS)


def random_conversation(generator):
    """Every text is a word of its own that starts with Z."""
    messages = []
    for index in range(generator.randint(1, 8)):
        role = generator.choice(["system", "developer", "user", "user", "assistant", "calls"])
        if role != "calls":
            messages.append(say(role, f"Z{index}z"))
            continue
        ids = [f"{index}n{number}" for number in range(generator.randint(1, 3))]
        messages.append(
            say("assistant", tool_calls=[call(id_, arguments=f'{{"city": "Z{id_}c"}}') for id_ in ids])
        )
        messages += [result(id_, f"Z{id_}r") for id_ in generator.sample(ids, len(ids))]
    return (*messages, say("user", "Zlast"))


def assert_nothing_vanishes(renderer, messages):
    untouched = copy.deepcopy(messages)
    prompt = renderer.render(Chat(messages, tools=TOOLS))
    words = ["weather", "time", *re.findall(r"Z\w+", str(messages))]
    assert [word for word in words if word not in prompt] == []
    assert messages == untouched


@pytest.mark.parametrize(
    "source",
    [SHORT_IDS, SINGLE_CALLS, ALTERNATING, FIRST_SYSTEM_ONLY, template(content=PARTS)],
    ids=["short ids", "single calls", "alternating", "first system only", "parts"],
)
def test_nothing_vanishes_from_any_conversation(source):
    renderer, generator = make_renderer(source), random.Random(0)
    for _ in range(100):
        assert_nothing_vanishes(renderer, random_conversation(generator))


@pytest.mark.skipif("TEMPLATES" not in os.environ, reason="TEMPLATES names a folder of real .jinja templates")
def test_nothing_vanishes_on_real_templates(subtests):
    paths = sorted(Path(os.environ["TEMPLATES"]).glob("*.jinja"))
    assert paths
    for path in paths:
        with subtests.test(path.name):
            renderer, generator = make_renderer(path.read_text()), random.Random(0)
            for _ in range(30):
                assert_nothing_vanishes(renderer, (say("user", "Zfirst"), *random_conversation(generator)))
