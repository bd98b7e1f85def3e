"""Reasoning and tools as the OpenAI SDK sees them, streamed or not, through a server's real stages."""

import json

import openai
import pytest

from tests.support.grammar_replies import tool

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "string"}},
    "required": ["n"],
    "additionalProperties": False,
}
FORM = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
QUESTION = {"role": "user", "content": "2 + 2?"}
FOUR = '{"n": "four"}'
CALL = f'<tool_call>\n{{"name": "add", "arguments": {FOUR}}}\n</tool_call>'
TOOL_MODES = {
    "auto": {"tools": [tool("add", SCHEMA, strict=False)]},
    "strict": {"tools": [tool("add", SCHEMA)]},
    "required": {"tools": [tool("add", SCHEMA)], "tool_choice": "required"},
    "form": {"tools": [tool("add", SCHEMA)], "response_format": FORM},
}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(scripted_server, request):
    """The template opens a thought, and the model goes on with `script`."""

    def ask(script, messages=(QUESTION,), **fields):
        scripted_server.script(script)
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        fields |= {"model": model, "messages": list(messages), "temperature": 0, "extra_body": thinking}
        if not request.param:
            return client.chat.completions.create(**fields).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(stream=True, **fields):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    with openai.OpenAI(base_url=f"{scripted_server.url}/v1", api_key="unused", max_retries=0) as client:
        model = client.models.list().data[0].id
        yield ask


@pytest.mark.parametrize(
    ("answer", "fields", "content"),
    [
        (FOUR, {"response_format": FORM}, FOUR),
        ("Yes", {"stop": ["four"]}, "Yes"),
        ("Yes<|im_start|>user", {"stop": ["<|im_start|>"]}, "Yes"),
    ],
)
def test_forms_and_stop_strings_apply_after_the_thought(ask, answer, fields, content):
    choice = ask(f" Perhaps four</think>{answer}", **fields)
    assert (choice.message.reasoning_content, choice.message.content) == (" Perhaps four", content)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("closing", ["</think>\n\n", ""], ids=["closed", "open"])
@pytest.mark.parametrize("mode", TOOL_MODES)
def test_parallel_calls_are_whole_and_are_taken_back(ask, scripted_server, mode, closing):
    calling = ask(f"Hm{closing}{CALL}\n{CALL}\n", stop=["four"], **TOOL_MODES[mode])
    message = calling.message
    assert (calling.finish_reason, message.reasoning_content) == ("tool_calls", "Hm") and not message.content
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"n": "four"}] * 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": call.id} for call in message.tool_calls]
    fields = TOOL_MODES[mode] | {"tool_choice": "auto"}
    assert ask(f"So</think>{FOUR}", [QUESTION, message, *results], **fields).message.content == FOUR
    prompt = scripted_server.last_prompt
    assert f"<think>Hm</think>{CALL}{CALL}" in prompt
    assert all(result["content"] in prompt for result in results)


def test_text_after_a_call_keeps_its_bracket(ask):
    message = ask(f"</think>{CALL}\n[1] see", **TOOL_MODES["auto"]).message
    assert (len(message.tool_calls), message.content) == (1, "[1] see")


def test_the_log_says_once_how_replies_are_read(scripted_server):
    for _ in range(2):
        scripted_server.client.generate(prompt="Hi", max_tokens=1)
    assert scripted_server.log.count("Tool calls are read as hermes") == 1
