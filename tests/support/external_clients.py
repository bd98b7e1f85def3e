"""Runs a client from `scripts/install-clients` with none of this machine's keys, settings or network."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

CLIENTS = Path(os.environ["CLIENTS"])
PROGRAMS = Path(__file__).parents[1] / "clients/programs"
API_KEY = "made-up-key"

_NO_TELEMETRY = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


class IsolatedClient:
    """It has an empty home, and works in an empty folder."""

    def __init__(self, server, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run under scripts/loopback-only."
        self.home, self.workspace, temporary = (folder / name for name in ("home", "workspace", "tmp"))
        for path in (self.home, self.workspace, temporary):
            path.mkdir()
        self._environment = _NO_TELEMETRY | {
            "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(temporary),
            "LANG": "C.UTF-8",
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": API_KEY,
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_API_KEY": API_KEY,
        }

    def run(self, *command, **environment):
        """Gives what it printed."""
        result = subprocess.run(
            command,
            cwd=self.workspace,
            env=self._environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(result.stdout, result.stderr)
        assert result.returncode == 0
        return result.stdout
