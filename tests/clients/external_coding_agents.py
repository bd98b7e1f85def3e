"""Codex and Claude Code, each through a real tool loop. `make test-clients` runs this file."""

import json

import pytest

from tests.support.external_clients import CLIENTS, IsolatedClient, tool_call

NODE_MODULES = CLIENTS / "node/node_modules"
NOTE = "The heron left at noon."
THOUGHT = "<think>I should look.</think>"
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


@pytest.fixture
def client(scripted_server, tmp_path):
    isolated = IsolatedClient(scripted_server, tmp_path)
    (isolated.workspace / "note.txt").write_text(NOTE)
    return isolated


def run_codex(server, client, *arguments, model="scripted"):
    (client.home / ".codex").mkdir()
    (client.home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, url=server.url))
    return client.run(NODE_MODULES / ".bin/codex", "exec", "--skip-git-repo-check", *arguments).strip()


def test_codex_runs_a_command(scripted_server, client):
    call = tool_call("exec_command", cmd="cat note.txt", login=False)
    scripted_server.script(THOUGHT + call, when={NOTE: "At noon.", r"<\|im_start\|>tool": "It failed."})
    answer = run_codex(scripted_server, client, "When did it leave?")
    assert NOTE in scripted_server.last_prompt and THOUGHT in scripted_server.last_prompt
    assert answer == "At noon."


def test_claude_code_reads_a_file(scripted_server, client):
    call = tool_call("Read", file_path=str(client.workspace / "note.txt"))
    scripted_server.script(THOUGHT + call, when={NOTE: "At noon.", r"<\|im_start\|>tool": "It failed."})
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
    assert NOTE in scripted_server.last_prompt
