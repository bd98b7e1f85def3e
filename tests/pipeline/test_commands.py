"""The client commands of `tokenline`."""

import json
import signal
import subprocess
import sys

from tests.support.processes import clean_environment, free_port, tokenline
from tests.support.waiting import wait_until


def run(server, *arguments, **options):
    return tokenline(*arguments, "--url", server.url, **options)


def test_chat_and_tail_print_the_reply(toy_server):
    reply = toy_server.client.generate(messages=[{"role": "user", "content": "Hi"}], seed=1, max_tokens=5)
    text = reply["choices"][0]["text"] + "\n"
    assert run(toy_server, "chat", "--seed=1", "--max-tokens=5", input="Hi\n").stdout == text
    assert run(toy_server, "tail", f"chatcmpl-{reply['id']}").stdout == text
    last_event = run(toy_server, "tail", "--json", reply["id"]).stdout.splitlines()[-1]
    assert json.loads(last_event)["type"] == "done"


def test_cancel_ends_a_request(toy_server):
    with toy_server.steps.held():
        request_id = toy_server.client.submit(prompt="Hi", max_tokens=5, background=True)
        assert run(toy_server, "cancel", request_id).stdout == "cancelled\n"
        assert toy_server.client.get(request_id)["state"] == "cancelled"


def test_status_names_the_processes(toy_server):
    assert f"pid {toy_server.pid('worker')}" in run(toy_server, "status").stdout


def test_a_failure_gets_one_line(toy_server):
    unknown = run(toy_server, "tail", "nothing")
    assert unknown.returncode == 1
    assert unknown.stderr == "tokenline: Request nothing is unknown, or has expired.\n"
    assert "Cannot reach" in tokenline("status", "--url", f"http://127.0.0.1:{free_port()}").stderr


def restore_sigint():
    """A shell's background job inherits SIGINT as ignored, and Python then never raises KeyboardInterrupt."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_an_interrupted_batch_goes_on_without_repeating_work(toy_server, tmp_path):
    bodies = [{"prompt": "Hi", "seed": seed, "max_tokens": 5, "ignore_eos": True} for seed in range(16)]
    custom_ids = [f"c{index}" for index in range(len(bodies))]
    lines = [
        json.dumps({"custom_id": custom_id, "url": "/v1/completions", "body": body})
        for custom_id, body in zip(custom_ids, bodies, strict=True)
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join([*lines, "", "{oops", '{"prompt": "Hi", "top_p": 9}']), "utf-16")
    arguments = ["batch", source, "-o", target, "--concurrency=2", "--url", toy_server.url]
    toy_server.wait_until_idle()
    toy_server.redis.xgroup_create("tokenline:finished", "batch", "$", mkstream=True)

    with toy_server.steps.held():
        interrupted = subprocess.Popen(
            [sys.executable, "-m", "tokenline", *arguments],
            stderr=subprocess.PIPE,
            text=True,
            env=clean_environment(),
            preexec_fn=restore_sigint,
        )
        try:
            # Enough for two requests to end, and far too few for all.
            toy_server.steps.allow(12)
            wait_until(lambda: target.exists() and target.read_text().count("\n") >= 2)
            toy_server.wait_for_sequences(2)
            interrupted.send_signal(signal.SIGINT)
            _, stderr = interrupted.communicate(timeout=60)
        finally:
            interrupted.kill()
    assert "again to go on" in stderr and interrupted.returncode == 130

    for _ in range(2):
        again = tokenline(*arguments)
        assert again.returncode == 1 and "16 of 18 succeeded" in again.stderr
        assert "Line 18: It is not valid JSON" in again.stderr and "Line 19: `top_p`" in again.stderr
    # The two that were in flight at the interrupt also ran only once.
    ((_, finished),) = toy_server.redis.xreadgroup("batch", "me", {"tokenline:finished": ">"})
    assert len(finished) == 16

    *rows, _, last = map(json.loads, target.read_text().splitlines())
    assert [row["custom_id"] for row in rows] == custom_ids
    assert last["error"]["line"] == 19
    for row, body in zip(rows, bodies, strict=True):
        (expected,) = toy_server.client.generate(**body)["choices"]
        assert row["response"]["body"]["choices"][0]["text"] == expected["text"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
