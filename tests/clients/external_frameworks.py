"""Agent frameworks, each with a tool and a typed answer. `make test-clients` runs this file."""

import json
import shutil

import pytest

from tests.support.external_clients import CLIENTS, PROGRAMS, IsolatedClient
from tests.support.scripted_replies import tool_call

REPORT = {"city": "Oslo", "celsius": 3}
THOUGHT = "<think>The tool knows.</think>"


def required_call(name, arguments):
    """One that `tool_choice` asks for is plain JSON on any model, in a list if there may be several."""
    return json.dumps({"name": name, "arguments": arguments})


def run_program(server, folder, name, *arguments):
    output = IsolatedClient(server, folder).run(CLIENTS / "agents/bin/python", PROGRAMS / name, *arguments)
    return json.loads(output)


@pytest.mark.parametrize(
    "command",
    [
        "anthropic messages whole",
        "anthropic messages stream",
        "openai_agents responses whole",
        "openai_agents responses stream",
        "openai_agents chat_completions whole",
        "openai_agents chat_completions stream",
        "pydantic_ai chat format",
        "pydantic_ai chat call",
        "pydantic_ai responses format",
        "pydantic_ai responses call",
        "pydantic_ai messages call",
        "langchain chat format",
        "langchain chat call",
        "langchain responses format",
        "langchain messages format",
        "langchain messages call",
    ],
)
def test_an_agent_calls_its_tool_and_gives_a_typed_answer(scripted_server, tmp_path, command):
    """It asks for the answer by a response `format`, or as a `call` to one more tool."""
    framework, *arguments = command.split()
    if "call" in arguments:
        call = f"[{required_call('get_weather', {'city': 'Oslo'})}]"
        answer = f"[{required_call('Report', REPORT)}]"
    else:
        call, answer = tool_call("get_weather", city="Oslo"), json.dumps(REPORT)
    # In the Messages API, a model thinks only if it is asked to.
    thought = "" if "messages" in arguments else THOUGHT
    scripted_server.script(thought + call, when={"Sleet over Oslo": answer})
    assert run_program(scripted_server, tmp_path, f"with_{framework}.py", *arguments) == REPORT
    assert "<|im_start|>tool\nSleet over Oslo" in scripted_server.last_prompt
    assert "You report the weather." in scripted_server.last_prompt


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor_gives_a_typed_answer(scripted_server, tmp_path, mode):
    scripted_server.script(required_call("Report", REPORT) if "TOOLS" in mode else json.dumps(REPORT))
    assert run_program(scripted_server, tmp_path, "with_instructor.py", mode) == REPORT
    assert "What is the weather in Oslo?" in scripted_server.last_prompt


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_vercels_sdk_takes_two_turns(scripted_server, tmp_path, api, mode):
    second_report = {"city": "Bergen", "celsius": 5}
    scripted_server.script(
        THOUGHT + tool_call("get_weather", city="Oslo"),
        when={
            "Sleet over Bergen": json.dumps(second_report),
            "weather in Bergen": tool_call("get_weather", city="Bergen"),
            "Sleet over Oslo": json.dumps(REPORT),
        },
    )
    client = IsolatedClient(scripted_server, tmp_path)
    # Node looks for packages beside the program.
    (client.workspace / "node_modules").symlink_to(CLIENTS / "node/node_modules")
    program = shutil.copy(PROGRAMS / "with_vercel.mjs", client.workspace)
    assert json.loads(client.run("node", program, api, mode)) == [REPORT, second_report]
    for text in ("Sleet over Oslo", json.dumps(REPORT), "Sleet over Bergen"):
        assert scripted_server.last_prompt.count(text) == 1
