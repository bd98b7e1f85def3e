"""What agents send to the Responses API. Every reply is checked against the SDK's types."""

import json

import pytest

from tests.support.responses_api import checked_events, checked_response
from tests.support.scripted_replies import tool_call
from tests.support.scripted_server import HERMES_TEMPLATE, ScriptedServer

ASKED = {"role": "user", "content": "Go"}
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [LOOK, PATCH]}
# It shows the effort, and takes one system message, at the start.
PICKY_TEMPLATE = (
    "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('Too late') }}"
    "{% endfor %}Effort: {{ reasoning_effort }}\n" + HERMES_TEMPLATE
)


@pytest.fixture(scope="module")
def picky(tmp_path_factory):
    folder = tmp_path_factory.mktemp("picky")
    with ScriptedServer(folder, template=PICKY_TEMPLATE, api_key="one,two", strict_fields=True) as running:
        running.http.headers["authorization"] = "Bearer one"
        yield running


def post(server, **body):
    return server.http.post("/v1/responses", json={"input": [ASKED], **body})


def create(server, stream=False, **body):
    reply = post(server, stream=stream, **body)
    assert reply.status_code == 200, reply.text
    return checked_events(reply.text)[-1]["response"] if stream else checked_response(reply.json())


def prompt_of(server, **body):
    create(server, **body)
    return server.last_prompt


def result_of(call):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Seen"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_comes_back_the_same_by_value_by_reference_and_by_id(scripted_server, stream):
    server, text = scripted_server, 'a "b"\n\\ é 😀'
    calls = tool_call("look") + tool_call("files__look", at=1) + tool_call("files__patch", input=text)
    server.script(f"<think>Hm é</think>Wait.{calls}Soon.", when={"Seen": "Done"})
    tools = [LOOK, FILES]
    first = create(server, stream, tools=tools)
    thought, _, plain, namespaced, custom, _ = output = first["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Hm é"}]
    # The opening marker, and five bytes.
    assert first["usage"]["output_tokens_details"] == {"reasoning_tokens": 6}
    assert (plain["name"], plain.get("namespace")) == ("look", None)
    assert (namespaced["name"], namespaced["namespace"], namespaced["arguments"]) == (
        "look",
        "files",
        '{"at": 1}',
    )
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", text)
    assert server.http.get(f"/v1/responses/{first['id']}").json() == first

    results = [result_of(call) for call in (plain, namespaced, custom)]
    by_value = prompt_of(server, tools=tools, input=[ASKED, *output, *results])
    assert "assistant\n<think>Hm é</think>Wait.Soon.<tool_call>" in by_value
    assert all(
        piece in by_value for piece in ('"name": "files__patch", "arguments": {"input"', "On disk.", "/.+/")
    )
    assert prompt_of(server, tools=tools, input=results, previous_response_id=first["id"]) == by_value
    for form in ({"type": "item_reference"}, {}):
        references = [form | {"id": item["id"]} for item in output]
        assert prompt_of(server, tools=tools, input=[ASKED, *references, *results]) == by_value


def test_a_reference_needs_a_stored_item_of_the_callers_own(picky):
    picky.script("Hello")
    kept, deleted, unstored = create(picky), create(picky), create(picky, store=False)
    picky.http.delete(f"/v1/responses/{deleted['id']}")

    def refer(item_id, key="one"):
        body = {"input": [ASKED, {"type": "item_reference", "id": item_id}, ASKED]}
        return picky.http.post("/v1/responses", json=body, headers={"authorization": f"Bearer {key}"})

    kept_id, *gone_ids = (response["output"][0]["id"] for response in (kept, deleted, unstored))
    assert refer(kept_id).status_code == 200
    for refusal in (refer(kept_id, key="two"), *map(refer, [*gone_ids, kept_id + "1", "msg_foreign"])):
        error = refusal.json()["error"]
        assert (refusal.status_code, error["param"]) == (404, "input[1].id") and "expired" in error["message"]


def test_hints_are_named_and_change_nothing_even_with_strict_fields(picky):
    picky.script("Hello")
    said = {"role": "assistant", "content": "Yes"}
    plain = prompt_of(picky, input=[ASKED, said, ASKED], tools=[LOOK])
    reply = post(
        picky,
        input=[ASKED, {"type": "reasoning", "encrypted_content": "x"}, said | {"phase": "commentary"}, ASKED],
        tools=[{"type": "web_search_preview"}, LOOK | {"defer_loading": True}],
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        max_tool_calls=1,
        stream_options={"include_obfuscation": True},
        text={"verbosity": "low"},
        prompt_cache_retention="24h",
        truncation="auto",
        client_metadata={"a": "b"},
    )
    checked_response(reply.json())
    assert picky.last_prompt == plain
    assert sorted(reply.headers["x-tokenline-ignored"].split(", ")) == [
        "client_metadata",
        "include.reasoning.encrypted_content",
        "input[].encrypted_content",
        "input[].phase",
        "max_tool_calls",
        "prompt_cache_retention",
        "reasoning.summary",
        "stream_options.include_obfuscation",
        "text.verbosity",
        "tools.web_search",
        "tools[].defer_loading",
        "truncation",
    ]


@pytest.mark.parametrize(
    ("body", "param", "named"),
    [
        ({"colour": 1}, "colour", "colour"),
        ({"input": [ASKED | {"colour": 1}]}, "input[0].colour", "input[].colour"),
        ({"tools": [LOOK | {"colour": 1}]}, "tools[0].colour", "tools[].colour"),
    ],
)
def test_an_unknown_field_is_named_or_with_strict_fields_refused(scripted_server, picky, body, param, named):
    scripted_server.script("Hello")
    assert post(scripted_server, **body).headers["x-tokenline-ignored"] == named
    assert post(picky, **body).json()["error"]["param"] == param


def test_the_effort_reaches_the_template(picky):
    picky.script("Hello")
    assert create(picky, reasoning={"effort": "high"})["reasoning"] == {"effort": "high"}
    assert picky.last_prompt.startswith("Effort: high")
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    assert prompt_of(picky, reasoning={"effort": "high"}, input=[ASKED, update]).startswith("Effort: low")


def test_instructions_and_developer_messages_all_reach_a_template_that_takes_one(picky):
    picky.script("Hello")
    first, second = ({"role": "developer", "content": text} for text in ("Be kind.", "Be quick."))
    prompt = prompt_of(picky, instructions="Be brief.", input=[first, ASKED, second, ASKED])
    assert prompt.index("Be brief.") < prompt.index("Be kind.") < prompt.index("Be quick.")


def test_reasoning_that_was_cut_off_or_only_summarized_goes_back_to_the_template(scripted_server):
    scripted_server.script("<think>Perhaps four</think>Yes")
    cut = create(scripted_server, max_output_tokens=8)
    assert "assistant\n<think>Perhaps</think><|im_end|>" in prompt_of(
        scripted_server, previous_response_id=cut["id"]
    )
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "In short"}]}
    items = [ASKED, summary, {"role": "assistant", "content": "Yes"}, ASKED]
    assert "assistant\n<think>In short</think>Yes" in prompt_of(scripted_server, input=items)


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "custom", "name": "patch"}, ("patch", None)),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]},
            ("patch", None),
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "files"}]},
            ("look", "files"),
        ),
    ],
)
def test_tool_choice_rules_out_the_call_that_the_model_prefers(scripted_server, choice, called):
    scripted_server.script(tool_call("look"))
    tools = [LOOK, PATCH, FILES | {"tools": [LOOK]}]
    call = create(scripted_server, tools=tools, tool_choice=choice, max_output_tokens=80)["output"][0]
    assert (call["name"], call.get("namespace")) == called


def test_tools_may_be_declared_in_the_input_and_declared_again(scripted_server):
    scripted_server.script(tool_call("patch", input="x"))
    declarations = [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [FILES | {"name": "functions", "description": text}],
        }
        for text in ("Outdated.", "Current.")
    ]
    (call,) = create(scripted_server, input=[*declarations, ASKED])["output"]
    assert (call["name"], call["namespace"], call["input"]) == ("patch", "functions", "x")
    assert "Current." in scripted_server.last_prompt and "Outdated." not in scripted_server.last_prompt


def test_a_tool_and_a_typed_answer_go_together(scripted_server):
    scripted_server.script(tool_call("look"), when={"Seen": '{"a": 1}'})
    text = {"format": {"type": "json_schema", "name": "answer", "schema": {"type": "object"}}}
    (call,) = create(scripted_server, tools=[LOOK], text=text)["output"]
    (answer,) = create(scripted_server, tools=[LOOK], text=text, input=[ASKED, call, result_of(call)])[
        "output"
    ]
    assert json.loads(answer["content"][0]["text"]) == {"a": 1}
