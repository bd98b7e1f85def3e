"""Forms, strict tools and reasoning together, from the request to the parsed reply."""

import json

import pytest

from tests.support.grammar_replies import tool
from tests.support.scripted_server import ScriptedServer
from tokenline.schemas.limits import MAX_GRAMMAR_CHARACTERS

SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [4]}},
    "required": ["n"],
    "additionalProperties": False,
}
FORM = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
TOOLS = [tool("add", SCHEMA)]
CALL = '<tool_call>\n{"name": "add", "arguments": {"n": 4}}\n</tool_call>'
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def post(server, **body):
    messages = [{"role": "user", "content": "2 + 2?"}]
    return server.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 200} | body)


def reply(server, script, **body):
    """Its reasoning, content, calls and finish reason."""
    server.script(script)
    (choice,) = post(server, temperature=0, **body).json()["choices"]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return (
        (message.get("reasoning_content") or "").strip(),
        message["content"] or "",
        calls,
        choice["finish_reason"],
    )


CALLED = ("", "", [("add", {"n": 4})], "tool_calls")
ANSWERED = ("", '{"n": 4}', [], "stop")


@pytest.mark.parametrize(
    ("script", "tool_choice", "expected"),
    [
        (CALL, "auto", CALLED),
        ('{"n": 4}', "auto", ANSWERED),
        ('{"n": 5}', "auto", ANSWERED),
        ('{"n": 4}', "none", ANSWERED),
        ('{"n": 4}', {"type": "function", "function": {"name": "add"}}, CALLED),
    ],
)
def test_tools_with_a_form_give_a_call_or_an_answer(scripted_server, script, tool_choice, expected):
    assert (
        reply(scripted_server, script, tools=TOOLS, response_format=FORM, tool_choice=tool_choice) == expected
    )


# As pydantic writes an optional model, and zod an optional integer.
WITH_ARRAYS = {
    "type": "object",
    "properties": {
        "inner": {"anyOf": [{"$ref": "#/$defs/Inner"}, {"type": "null"}]},
        "count": {"type": ["integer", "null"], "maximum": 4},
    },
    "required": ["inner", "count"],
    "$defs": {"Inner": SCHEMA},
}


@pytest.mark.parametrize("count", [4, 5])
def test_a_schemas_arrays_reach_the_grammar(scripted_server, count):
    value = {"inner": {"n": 4}, "count": count}
    answer = reply(scripted_server, json.dumps(value), guided_json=WITH_ARRAYS)[1]
    call = CALL.replace('{"n": 4}', json.dumps(value))
    ((_, arguments),) = reply(scripted_server, call, tools=[tool("add", WITH_ARRAYS)])[2]
    for written in (json.loads(answer), arguments):
        assert written["inner"] == {"n": 4} and (written == value) == (count == 4)


def test_documents_are_taken(scripted_server):
    documents = {"documents": [{"text": "Four"}]}
    for body in (documents, {"chat_template_kwargs": documents}):
        assert reply(scripted_server, "4", **body) == ("", "4", [], "stop")


def test_a_marker_inside_an_answer_is_text(scripted_server):
    answer = "Write <tool_call> or </think>."
    scripted_server.script("Write ")
    choice = post(scripted_server, tools=TOOLS, guided_regex=answer.replace(".", r"\.")).json()["choices"][0]
    assert choice["message"]["content"] == answer


@pytest.mark.parametrize(("opening", "options"), [("", THINKING), ("<think>", {})])
def test_the_model_reasons_and_then_the_grammar_starts(scripted_server, opening, options):
    script = opening + ' Perhaps four</think>{"n": five}'
    assert reply(scripted_server, script, response_format=FORM, **options) == ("Perhaps four", *ANSWERED[1:])


def test_a_strict_tool_is_enforced_under_auto(scripted_server):
    wrong = CALL.replace("4", "5")
    assert reply(scripted_server, wrong, tools=TOOLS) == CALLED
    assert reply(scripted_server, "It is 4.", tools=TOOLS) == ("", "It is 4.", [], "stop")
    assert reply(scripted_server, wrong, tools=[tool("add", SCHEMA, strict=False)])[2] == [("add", {"n": 5})]


@pytest.mark.parametrize(
    "body",
    [{"guided_grammar": 'root ::= "no" | "yes"'}, {"structured_outputs": {"grammar": 'start: "no" | "yes"'}}],
)
def test_ebnf_and_lark_shape_a_reply(scripted_server, body):
    assert reply(scripted_server, "yeah", **body) == ("", "yes", [], "stop")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_grammar": 'root ::= "a"' + " " * MAX_GRAMMAR_CHARACTERS}, "guided_grammar"),
        ({"structured_outputs": {"grammar": "start: ("}}, "structured_outputs"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"tools": TOOLS, "guided_json": {"uniqueItems": True}}, "guided_json"),
        ({"tools": [tool("f", {"not": {"required": ["a"]}})], "response_format": FORM}, "tools"),
    ],
    ids=range(6),
)
def test_a_refusal_names_the_field_at_fault(scripted_server, body, param):
    response = post(scripted_server, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.slow
def test_either_eos_ends_an_open_regex(tmp_path):
    with ScriptedServer(tmp_path, eos_tokens=("<|im_end|>", "<|eom|>")) as server:
        for eos in ["<|im_end|>", "<|eom|>"]:
            server.script(f"12{eos}")
            body = {"prompt": "Count", "guided_regex": r"\d+", "max_tokens": 9}
            completion = server.http.post("/v1/completions", json=body).json()
            (choice,) = completion["choices"]
            assert (choice["text"], choice["finish_reason"]) == ("12", "stop")
