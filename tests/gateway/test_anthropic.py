"""The Messages API, through Anthropic's SDK and a scripted model."""

import json
from itertools import groupby

import anthropic
import pytest
from pydantic import BaseModel

from tests.support.anthropic_api import anthropic_sdk

HI = [{"role": "user", "content": "Hi"}]
BODY = {"model": "scripted", "max_tokens": 300, "messages": HI}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"name": "weather", "description": "Today's", "input_schema": CITY},
    {"name": "time", "input_schema": CITY},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


OSLO, ROME = call("weather", '{"city": "Oslo"}'), call("time", '{"city": "Rome"}')


@pytest.fixture(scope="module")
def messages(scripted_server):
    with anthropic_sdk(scripted_server) as client:
        yield client.messages


@pytest.fixture(params=["whole", "streamed"])
def reply(request, scripted_server, messages):
    def ask(script, **fields):
        scripted_server.script(script)
        if request.param == "whole":
            return messages.create(**BODY | fields)
        with messages.stream(**BODY | fields) as stream:
            return stream.get_final_message()

    return ask


def blocks(message):
    fields = {"text": ["text"], "thinking": ["thinking"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, name) for name in fields[block.type])) for block in message.content]


def test_a_reply_has_its_text_and_usage(reply, scripted_server, messages):
    message = reply('Hé "😀"\n!', system="Be brief.", model="alias")
    assert blocks(message) == [("text", 'Hé "😀"\n!')]
    assert (message.model, message.stop_reason, message.stop_sequence) == ("scripted", "end_turn", None)
    assert scripted_server.last_prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert message.usage.output_tokens == len('Hé "😀"\n!'.encode()) + 1
    counted = messages.count_tokens(model="scripted", messages=HI, system="Be brief.")
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted.input_tokens


def test_a_repeated_prompt_is_read_from_the_cache(reply):
    first, second = (reply("Yes", system="Be brief. " * 20).usage for _ in range(2))
    assert second.cache_read_input_tokens > 200 > second.input_tokens
    assert (
        second.cache_read_input_tokens + second.input_tokens
        == first.cache_read_input_tokens + first.input_tokens
    )


def test_tools_and_thinking_are_counted(scripted_server, messages):
    fields = {"model": "scripted", "messages": HI, "tools": TOOLS, "thinking": THINKING}
    usage = messages.create(max_tokens=1, **fields).usage
    assert messages.count_tokens(**fields).input_tokens == usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason", "stop_sequence"),
    [
        ({"stop_sequences": ["x", "two"]}, "one ", "stop_sequence", "two"),
        ({"max_tokens": 5}, "one t", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
        ({"stop_sequences": ["one"]}, "", "stop_sequence", "one"),
    ],
)
def test_a_reply_says_why_it_stopped(reply, fields, text, stop_reason, stop_sequence):
    message = reply("one two three", **fields)
    assert blocks(message) == ([("text", text)] if text else [])
    assert (message.stop_reason, message.stop_sequence) == (stop_reason, stop_sequence)


def test_a_tool_loop_with_thinking_sends_back_what_it_got(reply, scripted_server):
    first = reply(f"Two places</think>Looking.{OSLO}{ROME}", tools=TOOLS, thinking=THINKING)
    assert blocks(first) == [
        ("thinking", "Two places"),
        ("text", "Looking."),
        ("tool_use", "weather", {"city": "Oslo"}),
        ("tool_use", "time", {"city": "Rome"}),
    ]
    assert first.stop_reason == "tool_use" and first.content[0].signature
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens
    results = [
        {
            "type": "tool_result",
            "tool_use_id": first.content[2].id,
            "content": [{"type": "text", "text": "Wet"}],
        },
        {"type": "tool_result", "tool_use_id": first.content[3].id, "content": "No clock", "is_error": True},
    ]
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert blocks(reply("Rain.", tools=TOOLS, messages=history)) == [("text", "Rain.")]
    prompt = scripted_server.last_prompt
    assert "<think>Two places</think>Looking.<tool_call>" in prompt and '{"city": "Rome"}' in prompt
    assert prompt.endswith(
        "Wet<|im_end|>\n<|im_start|>tool\nError: No clock<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_stream_has_anthropics_sequence_of_events(scripted_server):
    scripted_server.script(f"Hm</think>So{OSLO}")
    body = BODY | {"tools": TOOLS, "thinking": THINKING, "stream": True}
    response = scripted_server.http.post("/v1/messages?beta=true", json=body)
    steps = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = [line for line in frame.split("\n") if not line.startswith(("id:", ":"))]
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        steps.append((event.get("delta", {}).get("type", event["type"]), event.get("index")))
    start, stop = "content_block_start", "content_block_stop"
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *[(start, 0), ("thinking_delta", 0), ("signature_delta", 0), (stop, 0)],
        *[(start, 1), ("text_delta", 1), (stop, 1)],
        *[(start, 2), ("input_json_delta", 2), (stop, 2)],
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert response.headers["request-id"] == response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("tool_choice", "script", "names"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, OSLO + ROME, ["weather"]),
        ({"type": "tool", "name": "time"}, OSLO, ["time"]),
        ({"type": "none"}, OSLO, []),
    ],
)
def test_tool_choice_decides_the_calls(reply, tool_choice, script, names):
    message = reply(script, tools=TOOLS, tool_choice=tool_choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_any_tool_forces_a_call(reply):
    message = reply("I would rather not.", tools=TOOLS, tool_choice={"type": "any"})
    assert message.stop_reason == "tool_use"
    assert message.content[0].input["city"] in ("Oslo", "Rome")


def test_a_strict_tool_gets_input_that_fits(reply):
    message = reply(call("weather", '{"city": "Paris"}'), tools=[TOOLS[0] | {"strict": True}])
    assert message.content[0].input["city"] in ("Oslo", "Rome")


def test_a_long_call_that_is_cut_keeps_only_its_whole_arguments(reply):
    script = call("weather", json.dumps({"city": "Oslo", "note": "x" * 400}))
    message = reply(script, tools=TOOLS, max_tokens=400)
    assert (blocks(message), message.stop_reason) == (
        [("tool_use", "weather", {"city": "Oslo"})],
        "max_tokens",
    )


def test_a_final_assistant_message_is_continued(reply, scripted_server):
    message = reply(" Oslo", messages=[*HI, {"role": "assistant", "content": "The city is"}])
    assert scripted_server.last_prompt.endswith("<|im_start|>assistant\nThe city is")
    assert blocks(message) == [("text", " Oslo")]


def test_a_typed_answer_fits_its_schema(scripted_server, messages):
    class Answer(BaseModel):
        sure: bool

    scripted_server.script("Not JSON")
    assert isinstance(messages.parse(**BODY, output_format=Answer).parsed_output, Answer)


def test_what_claude_code_sends_is_served_and_its_hints_are_named(scripted_server):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    body = BODY | {
        "max_tokens": 10**6,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"},
            {"type": "text", "text": "Write code."} | cached,
        ],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"} | cached]}],
        "tools": [TOOLS[0] | cached, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "temperature": 1,
    }
    scripted_server.script("</think>Done")
    response = scripted_server.http.post(
        "/v1/messages?beta=true", json=body, headers={"anthropic-beta": "a,b"}
    )
    assert response.json()["content"] == [{"type": "text", "text": "Done"}]
    assert set(response.headers["x-tokenline-ignored"].split(", ")) >= {
        "cache_control",
        "context_management",
        "system[].x-anthropic-billing-header",
        "tools[].web_search_20250305",
    }
    assert "billing" not in scripted_server.last_prompt and "web_search" not in scripted_server.last_prompt


def test_a_stream_resumes_after_each_of_its_events(scripted_server):
    scripted_server.script(f"Hm</think>So{OSLO}")
    body = BODY | {"tools": TOOLS, "thinking": THINKING, "stream": True}

    def frames(**headers):
        text = scripted_server.http.post("/v1/messages", json=body, headers=headers).text
        return text.replace(": keep-alive\n", "").split("\n\n")

    whole = frames(**{"idempotency-key": "each event"})
    assert frames(**{"idempotency-key": "each event"}) == whole
    for index, frame in enumerate(whole[:-2]):
        if frame.startswith("id: "):
            assert frames(**{"last-event-id": frame.split()[1]}) == whole[index + 1 :]


def test_a_cancel_raises_in_the_sdk(scripted_server, messages):
    with scripted_server.steps.held(), messages.stream(**BODY) as stream:
        scripted_server.client.cancel(stream.request_id)
        with pytest.raises(anthropic.APIStatusError, match="cancelled"):
            stream.get_final_message()


def test_another_model_is_not_found(messages):
    with pytest.raises(anthropic.NotFoundError, match="runs scripted") as raised:
        messages.create(**BODY | {"model": "claude-opus"})
    assert raised.value.body["error"]["type"] == "not_found_error" and raised.value.request_id
