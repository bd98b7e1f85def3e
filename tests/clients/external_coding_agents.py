"""Codex and Claude Code, each through a real tool loop. `make test-clients` runs this file."""

import json

import pytest

from tests.support.external_clients import CLIENTS, IsolatedClient
from tests.support.scripted_replies import tool_call
from tests.support.scripted_server import ScriptedServer

NODE_MODULES = CLIENTS / "node/node_modules"
NOTE = "The heron left at noon."
THOUGHT = "<think>I should look.</think>"
# Codex asks the models that it knows for a reasoning effort, so the prompt opens the thought.
END_OF_THOUGHT = "Well.</think>"
AFTER_A_TOOL = r"<\|im_start\|>tool"
CODEX_CONFIG = """\
model = "{model}"
model_provider = "tokenline"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false

[model_providers.tokenline]
name = "Tokenline"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


@pytest.fixture(scope="module")
def impersonator(tmp_path_factory):
    """Codex picks its tools by the model's name."""
    with ScriptedServer(
        tmp_path_factory.mktemp("impersonator"), served_model_name="gpt-5.5,gpt-6.3-astra"
    ) as running:
        yield running


def client_with_note(server, folder):
    client = IsolatedClient(server, folder)
    (client.workspace / "note.txt").write_text(NOTE)
    return client


def run_codex(server, client, *arguments, model="scripted"):
    (client.home / ".codex").mkdir()
    (client.home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, url=server.url))
    return client.run(NODE_MODULES / ".bin/codex", "exec", "--skip-git-repo-check", *arguments).strip()


def test_codex_runs_a_command(scripted_server, tmp_path):
    client = client_with_note(scripted_server, tmp_path)
    call = tool_call("exec_command", cmd="cat note.txt", login=False)
    scripted_server.script(THOUGHT + call, when={NOTE: "At noon.", AFTER_A_TOOL: "It failed."})
    answer = run_codex(scripted_server, client, "When did it leave?")
    assert NOTE in scripted_server.last_prompt and THOUGHT in scripted_server.last_prompt
    assert answer == "At noon."


def test_codex_calls_a_tool_in_a_namespace_and_gives_a_typed_answer(scripted_server, tmp_path):
    client = IsolatedClient(scripted_server, tmp_path)
    schema = {"type": "object", "properties": {"busy": {"type": "boolean"}}, "required": ["busy"]}
    (client.workspace / "schema.json").write_text(json.dumps(schema))
    scripted_server.script(tool_call("goals__get_goal"), when={AFTER_A_TOOL: '{"busy": false}'})
    answer = run_codex(scripted_server, client, "--output-schema", "schema.json", "Are you busy?")
    assert json.loads(answer) == {"busy": False}
    assert '<|im_start|>tool\n{"goal":null' in scripted_server.last_prompt


def test_codex_applies_a_patch_with_its_custom_tool(impersonator, tmp_path):
    client = IsolatedClient(impersonator, tmp_path)
    patch = '*** Begin Patch\n*** Add File: new.txt\n+Say "héron"\n*** End Patch\n'
    call = tool_call("apply_patch", input=patch)
    impersonator.script(END_OF_THOUGHT + call, when={AFTER_A_TOOL: END_OF_THOUGHT + "Written."})
    answer = run_codex(impersonator, client, "--sandbox", "workspace-write", "Write it.", model="gpt-5.5")
    assert (answer, (client.workspace / "new.txt").read_text()) == ("Written.", 'Say "héron"\n')
    assert "Success. Updated the following files" in impersonator.last_prompt


def test_codex_runs_code_with_tools_that_it_declares_in_the_input(impersonator, tmp_path):
    client = IsolatedClient(impersonator, tmp_path)
    call = tool_call("exec", input="text('Product: ' + 6 * 7)")
    replies = {"Product: 42": END_OF_THOUGHT + "It is 42.", AFTER_A_TOOL: END_OF_THOUGHT + "It failed."}
    impersonator.script(END_OF_THOUGHT + call, when=replies)
    assert run_codex(impersonator, client, "Multiply.", model="gpt-6.3-astra") == "It is 42."
    assert "Product: 42" in impersonator.last_prompt


def test_claude_code_reads_a_file(scripted_server, tmp_path):
    client = client_with_note(scripted_server, tmp_path)
    call = tool_call("Read", file_path=str(client.workspace / "note.txt"))
    # It asks for thinking, so the prompt opens the thought.
    scripted_server.script(
        THOUGHT.removeprefix("<think>") + call,
        when={NOTE: "I see.</think>At noon.", AFTER_A_TOOL: "Oh.</think>It failed."},
    )
    output = client.run(
        # The package's launcher for an install that ran no scripts.
        *("node", NODE_MODULES / "@anthropic-ai/claude-code/cli-wrapper.cjs"),
        *("--print", "When did it leave?", "--output-format", "json", "--allowedTools", "Read"),
        ANTHROPIC_MODEL="scripted",
        ANTHROPIC_DEFAULT_HAIKU_MODEL="scripted",
        CLAUDE_CODE_MAX_RETRIES="0",
    )
    result = json.loads(output)
    assert (result["result"], result["is_error"], result["num_turns"]) == ("At noon.", False, 2)
    assert NOTE in scripted_server.last_prompt and THOUGHT in scripted_server.last_prompt
