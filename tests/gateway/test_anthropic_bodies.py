"""What a body of the Messages API becomes, and how a bad one is refused."""

import pytest

from gateway.api.anthropic.bodies import MessagesBody
from gateway.api.anthropic.errors import anthropic_error_body
from tokenline.errors import ContextLengthExceeded, UnsupportedParameter
from tokenline.schemas.field_policy import FieldPolicy, field_policy
from tokenline.schemas.limits import (
    MAX_BODY_BYTES,
    MAX_FREE_FORM_VALUES,
    MAX_INPUT_ITEMS,
    MAX_MESSAGES,
    MAX_STOPS,
    MAX_TOOLS,
)
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body

HI = {"role": "user", "content": "Hi"}
BODY = {"max_tokens": 5, "messages": [HI]}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"é": 1}}
IMAGE = {"type": "image", "source": {}}


def text(content):
    return {"type": "text", "text": content}


def result(*content):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(content)}


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def request_of(policy=None, **fields):
    with field_policy(policy or FieldPolicy(accepts_unknown=False)):
        return parse_body(MessagesBody, BODY | fields).to_request("model", random_seed=1)


def test_turns_are_merged_and_results_follow_their_calls():
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("C")]}
    messages = [
        {"role": "system", "content": "Two"},
        HI,
        {"role": "system", "content": "Gone", "clear_at": "next_user_message"},
        HI,
        said("assistant", {"type": "redacted_thinking", "data": "x"}, USE),
        said("user", text("Also"), result(found, {"type": "tool_reference", "tool_name": "f"})),
        {"role": "system", "content": "Now", "clear_at": "next_user_message"},
        {"role": "assistant", "content": ""},
    ]
    (chat,) = request_of(system=[text("One")], messages=messages).prompts
    assert [(message["role"], message["content"]) for message in chat.messages] == [
        ("system", "One\nTwo"),
        ("user", "Hi\nHi"),
        ("assistant", ""),
        ("tool", "T\nS\nC\nf"),
        ("user", "Also"),
        ("system", "Now"),
    ]
    assert chat.messages[2]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"é": 1}'}
    assert chat.add_generation_prompt


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True}),
        ({"output_config": {"effort": "low"}}, {"enable_thinking": False, "reasoning_effort": "low"}),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            {"enable_thinking": True, "reasoning_effort": "max"},
        ),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
    ],
)
def test_thinking_and_effort_go_to_the_template(fields, options):
    assert request_of(**fields).prompts[0].template_options == options


def test_strictness_and_sampling_fields_reach_the_request():
    request = request_of(tools=[TOOL | {"strict": True}], temperature=0.5, top_k=3, seed=7)
    assert request.prompts[0].tools[0]["function"]["strict"] is True
    assert (request.sampling.temperature, request.sampling.top_k, request.sampling.seed) == (0.5, 3, 7)


def test_a_chats_field_that_asks_for_nothing_passes():
    assert request_of(n=1, echo=False, logprobs=False, top_logprobs=0, background=False) == request_of()


def test_no_field_of_a_chat_is_taken_for_a_misspelling():
    for name in NativeBody.model_fields.keys() - MessagesBody.model_fields.keys():
        with field_policy(FieldPolicy(accepts_unknown=False)):
            assert parse_body(MessagesBody, BODY | {name: 1}).model_extra == {name: 1}


def test_an_unknown_field_is_named_or_with_strict_fields_refused():
    policy = FieldPolicy(accepts_unknown=True)
    request_of(policy, novelty=1, thinking={"type": "enabled", "budget_tokens": 1024})
    assert set(policy.ignored) == {"novelty", "thinking.budget_tokens"}
    with pytest.raises(UnsupportedParameter, match="novelty"):
        request_of(novelty=1)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"max_tokens": -1}, "max_tokens", "greater"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [said("user")]}, "messages", "no content"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role", "'user'"),
        ({"messages": [said("user", {"type": "text"})]}, "messages[0].content[0].text", "required"),
        ({"messages": [said("user", {"type": []})]}, "messages[0].content[0]", "content block"),
        ({"messages": [said("user", IMAGE)]}, "messages[0].content[0]", "Images are not supported"),
        ({"messages": [said("user", result(IMAGE))]}, "messages[0].content[0].content[0]", "Images are not"),
        ({"messages": [said("user", {"type": "document"})]}, "messages[0].content[0]", "Documents are not"),
        ({"messages": [said("user", {"type": "server_tool_use"})]}, "messages[0].content[0]", "server_tool"),
        ({"messages": [said("user", USE)]}, "messages[0].content[0]", "cannot have a `tool_use`"),
        ({"messages": [HI, said("assistant", USE)]}, "messages", "ends with a `tool_use`"),
        (
            {"messages": [said("assistant", USE | {"input": "{}"})]},
            "messages[0].content[0].input",
            "an object",
        ),
        (
            {
                "messages": [
                    said("assistant", *[USE | {"input": {"a": [0.1] * (MAX_FREE_FORM_VALUES // 2)}}] * 2),
                    HI,
                ]
            },
            "messages[0].content[1].input",
            f"limit of {MAX_FREE_FORM_VALUES}",
        ),
        ({"system": [IMAGE]}, "system[0]", "Images are not"),
        ({"tools": [{"name": "f"}]}, "tools[0]", "input_schema"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0]", "input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "tool_choice", "not in `tools`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice", "`name`"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice", "web_search_20250305"),
        ({"stop_sequences": [1]}, "stop_sequences[0]", "string"),
        ({"stop_sequence": ["a"]}, "stop_sequence", "`stop_sequences`"),
        ({"stop": ["a"]}, "stop", "`stop_sequences`"),
        ({"temprature": 1}, "temprature", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"mcp_servers": [{}]}, "mcp_servers", "not supported"),
        ({"messages": [HI] * (MAX_MESSAGES + 1)}, "messages", "limit"),
        ({"messages": [said("user", result(*[text("")] * (MAX_INPUT_ITEMS // 2)))] * 2}, "messages", "limit"),
        ({"tools": [TOOL] * (MAX_TOOLS + 1)}, "tools", str(MAX_TOOLS)),
        ({"stop_sequences": ["a"] * (MAX_STOPS + 1)}, "stop_sequences", str(MAX_STOPS)),
    ],
)
def test_a_bad_field_is_named(app, fields, param, cause):
    response = app.post("/v1/messages", json=BODY | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("method", "path", "size", "status", "error_type"),
    [
        ("POST", "/v1/messages/batches", 0, 404, "not_found_error"),
        ("GET", "/v1/messages", 0, 405, "invalid_request_error"),
        ("POST", "/v1/messages/count_tokens", 1, 400, "invalid_request_error"),
        ("POST", "/v1/messages", MAX_BODY_BYTES + 1, 413, "request_too_large"),
    ],
)
def test_an_error_before_the_body_has_anthropics_shape(app, method, path, size, status, error_type):
    response = app.request(method, path, content=b" " * size)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", error_type)
    assert response.headers["request-id"]


def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for():
    body = anthropic_error_body(ContextLengthExceeded("The prompt has 9 tokens."))
    assert body["error"]["message"] == "prompt is too long: The prompt has 9 tokens."
