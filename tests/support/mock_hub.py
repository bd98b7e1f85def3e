"""A Hugging Face hub on this machine, with one repository under any name."""

import hashlib
import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.processes import clean_environment

COMMIT = "a" * 40
# The branch `old` is at this one.
OLD_COMMIT = "b" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.num_requests += 1
        files = {name: data.encode() if isinstance(data, str) else data for name, data in hub.files.items()}
        hashes = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        commit = next((one for one in (OLD_COMMIT, COMMIT) if one in path), None)
        commit = commit or (OLD_COMMIT if "/old" in path else hub.head)
        name = path.partition(f"/resolve/{commit}/")[2]
        status = 200
        if name and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = (206, files[name][first : last + 1]) if hub.takes_ranges else (200, files[name])
        elif name:
            body = files[name]
            if self.command == "GET" or not name.endswith(".gguf"):
                hub.fetched.add(name)
        elif "/tree/" in path:
            entries = [{"path": name, "size": len(files[name]), "oid": hashes[name]} for name in hashes]
            body = json.dumps([entry | {"type": "file"} for entry in entries]).encode()
        else:
            body = json.dumps({"id": "owner/model", "sha": commit}).encode()
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashes.get(name, "none"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET


@contextmanager
def mock_hub(home, files):
    """Its `fetched` has the files that were asked for whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.fetched, server.num_requests = dict(files), set(), 0
        server.head, server.takes_ranges = COMMIT, True
        server.environment = clean_environment(
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(home),
            HF_HUB_CACHE=str(home / "hub"),
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_HUB_OFFLINE="0",
            XDG_CACHE_HOME=str(home / "cache"),
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def run_with(hub, code, **environment):
    """In a process of its own, since the hub's client reads its address as it is imported."""
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=hub.environment | environment, capture_output=True, text=True)
