import json
import signal
import subprocess
import sys

from tests.support.processes import free_port, tokenline
from tests.support.waiting import wait_until


def test_chat_tail_cancel_and_status(server):
    def run(*arguments, **options):
        return tokenline(*arguments, "--url", server.url, **options)

    reply = server.client.generate(messages=[{"role": "user", "content": "Hi"}], seed=1, max_tokens=5)
    text = reply["choices"][0]["text"] + "\n"
    assert run("chat", "--seed=1", "--max-tokens=5", input="Hi\n").stdout == text
    assert run("tail", f"chatcmpl-{reply['id']}").stdout == text
    assert json.loads(run("tail", "--json", reply["id"]).stdout.splitlines()[-1])["type"] == "done"
    endless = server.client.submit(prompt="Hi", n=16, ignore_eos=True, background=True)
    assert run("cancel", endless).stdout == "cancelled\n"
    assert f"pid {server.pid('worker')}" in run("status").stdout
    missing = run("tail", "nothing")
    assert (missing.returncode, missing.stderr) == (
        1,
        "tokenline: Request nothing is unknown, or has expired.\n",
    )
    assert "Cannot reach" in tokenline("status", "--url", f"http://127.0.0.1:{free_port()}").stderr


def test_an_interrupted_batch_goes_on_without_repeating_work(server, tmp_path):
    bodies = [{"prompt": "Hi", "seed": seed, "max_tokens": 200, "ignore_eos": True} for seed in range(16)]
    lines = [
        json.dumps({"custom_id": f"c{i}", "url": "/v1/completions", "body": b}) for i, b in enumerate(bodies)
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join([*lines, "", "{oops", '{"prompt": "Hi", "top_p": 9}']), "utf-16")
    arguments = ["batch", source, "-o", target, "--concurrency=2", "--url", server.url]
    server.redis.xgroup_create("tokenline:finished", "batch", "$", mkstream=True)

    first = subprocess.Popen(
        [sys.executable, "-m", "tokenline", *arguments], stderr=subprocess.PIPE, text=True
    )
    wait_until(lambda: target.exists() and target.read_text().count("\n") >= 2)
    first.send_signal(signal.SIGINT)
    assert "again to go on" in first.communicate()[1] and first.returncode == 130

    for _ in range(2):
        again = tokenline(*arguments)
        assert again.returncode == 1 and "Line 18: It is not valid JSON" in again.stderr
        assert "Line 19: `top_p`" in again.stderr and "16 of 18 succeeded" in again.stderr
    ((_, finished),) = server.redis.xreadgroup("batch", "me", {"tokenline:finished": ">"})
    assert len(finished) == 16

    *rows, _, last = map(json.loads, target.read_text().splitlines())
    assert [row["custom_id"] for row in rows] == [f"c{index}" for index in range(16)] and last["error"][
        "line"
    ] == 19
    assert (
        rows[9]["response"]["body"]["choices"][0]["text"]
        == server.client.generate(**bodies[9])["choices"][0]["text"]
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
