"""How the parser of a reply is chosen and set up."""

import logging

import pytest

from tests.tokenizer_workers.small_templates import ONE_CALL, QUESTION, TOOLS, make_renderer, say, template
from tokenline.protocol.reply_formats import TOOL_FORMATS
from tokenline.protocol.request import Chat

# A call of `weather` for Paris.
CALLS = {
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>',
    "llama3": '{"name": "weather", "parameters": {"city": "Paris"}}',
    "pythonic": '[weather(city="Paris")]',
    "mistral": '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Paris"}}]',
    "granite": '<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}]',
    "qwen3_xml": "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n"
    "</tool_call>",
    "harmony": '<|channel|>commentary to=functions.weather<|message|>{"city": "Paris"}<|call|>',
    "gemma4": '<|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>',
    "glm": "<tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>",
    "olmo3": '<function_calls>weather(city="Paris")</function_calls>',
    "lfm2": '<|tool_call_start|>[weather(city="Paris")]<|tool_call_end|>',
    "phi4_mini": '<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}]<|/tool_call|>',
}
MARKERS = {
    "think": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "granite": ("Here is my thought process:", "Here is my response:"),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|>"),
}
NO_TOOLS = template(before="", call="")


def writing(example):
    """A template that writes calls as in the example."""
    call = example.replace("weather", "{{- c.function.name }}").replace("Paris", "{{ value }}")
    call = call.replace("city", "{{- name }}").replace("{{{", "{ {{")
    return template(call="{% for name, value in c.function.arguments.items() %}" + call + "{% endfor %}")


def config(renderer, *messages, **fields):
    chat = Chat(messages, **fields)
    return renderer.output_parser_config(chat, renderer.render(chat))


def continuing(renderer, content, question=QUESTION, **fields):
    messages = (question, say("assistant", content))
    return config(renderer, *messages, add_generation_prompt=False, continue_final_message=True, **fields)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_the_tool_format_is_the_one_in_which_the_template_writes_calls(name):
    # What it merely mentions does not count.
    renderer = make_renderer(writing(CALLS[name]) + "{# <arg_key> ipython #}")
    assert CALLS[name] in renderer.render(Chat(ONE_CALL, tools=TOOLS))
    assert config(renderer, QUESTION, tools=TOOLS).tool_format == name
    assert config(renderer, QUESTION).tool_format is None


@pytest.mark.parametrize(
    ("mention", "name"),
    [
        ("<tool_call>", "hermes"),
        ("<|tool_call|>", "granite"),
        ("<|tool_list_start|>", "lfm2"),
        ("<|/tool|>", "phi4_mini"),
        ("<function_calls>", "olmo3"),
        ("<tool_call><function=a><parameter=b>", "qwen3_xml"),
    ],
)
def test_a_template_that_writes_no_calls_is_known_by_what_it_mentions(mention, name):
    renderer = make_renderer(template(call="", after="{# " + mention + " #}"))
    assert config(renderer, QUESTION, tools=TOOLS).tool_format == name
    assert CALLS[name] in renderer.render(Chat(ONE_CALL, tools=TOOLS))


def test_a_model_whose_format_is_unknown_is_asked_for_hermess_unless_a_grammar_decides():
    renderer = make_renderer(writing("ipython <function=weather>city: Paris</function>"))
    assert config(renderer, QUESTION, tools=TOOLS).tool_format == "hermes"
    prompt = renderer.render(Chat(ONE_CALL, tools=TOOLS))
    assert CALLS["hermes"] in prompt and "You can call" in prompt and "(tool weather)" not in prompt
    assert renderer.render(Chat(ONE_CALL, tools=TOOLS, required_tools=("time",))).startswith("(tool weather)")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_the_setting_overrides_the_tool_format_in_the_prompts_text_too(name):
    renderer = make_renderer(NO_TOOLS, tool_call_parser=name)
    assert config(renderer, QUESTION, tools=TOOLS).tool_format == name
    assert CALLS[name] in renderer.render(Chat(ONE_CALL, tools=TOOLS))
    assert config(make_renderer(template(), tool_call_parser=name), QUESTION, tools=TOOLS).tool_format == name


def test_only_allowed_tools_are_parsed_and_untyped_formats_get_their_schemas():
    renderer = make_renderer(writing(CALLS["glm"]))
    fields = {"tools": TOOLS, "allowed_tools": ("time",), "single_call": True}
    chosen = config(renderer, QUESTION, **fields)
    assert (chosen.tool_names, chosen.single_call) == (("time",), True)
    assert chosen.tool_parameters == {"time": TOOLS[1]["function"]["parameters"]}
    assert "(tool weather)" in renderer.render(Chat((QUESTION,), **fields))
    assert config(make_renderer(template()), QUESTION, **fields).tool_parameters == {}


@pytest.mark.parametrize("name", MARKERS)
def test_the_reasoning_format_comes_from_the_template_which_may_open_it(name):
    opening, _ = MARKERS[name]
    renderer = make_renderer(template(after="{% if enable_thinking %}" + opening + "\n{% endif %}"))
    for is_on in (True, False):
        chosen = config(renderer, QUESTION, template_options={"enable_thinking": is_on})
        assert (chosen.reasoning_format, chosen.starts_in_reasoning) == (name, is_on)


def test_the_reasoning_format_may_come_from_the_vocabulary_or_the_setting():
    assert config(make_renderer(NO_TOOLS), QUESTION).reasoning_format == "think"
    assert config(make_renderer(NO_TOOLS, ["[THINK]"]), QUESTION).reasoning_format == "mistral"
    overridden = make_renderer(template(after="<think>"), reasoning_parser="granite")
    assert config(overridden, QUESTION).reasoning_format == "granite"


@pytest.mark.parametrize("name", MARKERS)
def test_a_continued_reply_is_in_its_reasoning_until_that_is_closed(name):
    opening, closing = MARKERS[name]
    renderer = make_renderer(NO_TOOLS, reasoning_parser=name)
    assert continuing(renderer, opening + " So ").starts_in_reasoning
    for past in (
        continuing(renderer, opening + "So" + closing + "Yes"),
        continuing(renderer, "Yes", question=say("user", f"What is {opening}")),
    ):
        assert (past.starts_in_reasoning, past.reasoning_format) == (False, None)


def test_a_continued_reply_may_be_in_reasoning_that_the_template_opened():
    renderer = make_renderer(template(content="{{ '<think>\n' if m.role == 'assistant' }}{{ m.content }}"))
    assert continuing(renderer, "So").starts_in_reasoning
    assert not continuing(renderer, "So</think>").starts_in_reasoning


def test_tags_around_the_response_too_are_granites():
    renderer = make_renderer(template(before="Use <think> and <response>"))
    assert config(renderer, QUESTION).reasoning_format == "granite"
    assert continuing(renderer, "<think>So").starts_in_reasoning


def test_a_prompt_that_closes_the_thought_leaves_no_reasoning():
    assert config(make_renderer(template(after="<think></think>\n")), QUESTION).reasoning_format is None


def test_a_continued_harmony_answer_is_plain_text():
    chosen = continuing(make_renderer(writing(CALLS["harmony"])), "Yes", tools=TOOLS)
    assert (chosen.tool_format, chosen.reasoning_format) == (None, None)


def test_the_choice_is_logged_and_a_request_renders_once(caplog, monkeypatch):
    with caplog.at_level(logging.INFO):
        renderer = make_renderer(writing(CALLS["glm"]) + "{{ strftime_now('%Y') }}")
        renderer.log_choices()
        rendered = []
        monkeypatch.setattr(
            "transformers.PreTrainedTokenizerFast.apply_chat_template",
            lambda *_, **__: rendered.append(1) or "",
        )
        config(renderer, *ONE_CALL, tools=TOOLS)
    (message,) = caplog.messages
    assert "read as glm, and reasoning as think" in message and "--template-date" in message
    assert len(rendered) == 1
