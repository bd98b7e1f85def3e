"""`tokenline chat`, `tail`, `cancel` and `status`."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenline.client.clients import Client
from tokenline.errors import Cancelled, InvalidRequest
from tokenline.protocol.events import Event, Transcript


def _connect(flags: argparse.Namespace) -> tuple[Client, dict[str, Any]]:
    """A client and the server's status. A server that is down now is an error; later outages are retried."""
    with Client(flags.url, patience=0, api_key=flags.api_key) as probe:
        return Client(flags.url, api_key=flags.api_key), probe.status()


def _request_id(text: str) -> str:
    """Also takes the `id` of an OpenAI reply."""
    prefix, _, rest = text.partition("-")
    return rest if prefix in ("chatcmpl", "cmpl") and len(rest) == 32 else text


def _print_text(events: Iterator[Event]) -> Transcript:
    """The first choice is printed as it comes, and any others at the end."""
    seen = []
    try:
        for event in events:
            seen.append(event)
            if event["type"] == "token" and event["choice"] == 0:
                print(event["text"], end="", flush=True)
    finally:
        if seen:
            print()
    transcript = Transcript.of(seen)
    for index, choice in enumerate(transcript.choices[1:], 1):
        print(f"--- choice {index}\n{choice.text}")
    if seen[-1]["state"] == "cancelled":
        raise Cancelled("The request was cancelled.")
    return transcript


def chat(flags: argparse.Namespace) -> int:
    client, server = _connect(flags)
    history = [{"role": "system", "content": flags.system}] if flags.system else []

    def answer(text: str) -> None:
        messages = [*history, {"role": "user", "content": text}]
        request_id = client.submit(
            model=flags.model,
            messages=messages,
            temperature=flags.temperature,
            max_tokens=flags.max_tokens,
            seed=flags.seed,
        )
        try:
            reply = _print_text(client.events(request_id)).choices[0].text
        except KeyboardInterrupt:
            client.cancel(request_id)
            raise
        history[:] = [*messages, {"role": "assistant", "content": reply}]

    if flags.message or not sys.stdin.isatty():
        answer(" ".join(flags.message) or sys.stdin.read().strip())
        return 0
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() editing and history)
    print(f"Talking to {flags.model or server['model']}. Ctrl-C stops a reply; Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if text := input("> ").strip():
                try:
                    with suppress(KeyboardInterrupt):
                        answer(text)
                except InvalidRequest as error:
                    print(error, file=sys.stderr)
    print()
    return 0


def tail(flags: argparse.Namespace) -> int:
    client, _ = _connect(flags)
    events = client.events(_request_id(flags.id))
    if flags.json:
        for event in events:
            print(json.dumps(event), flush=True)
    else:
        _print_text(events)
    return 0


def cancel(flags: argparse.Namespace) -> int:
    client, _ = _connect(flags)
    print(client.cancel(_request_id(flags.id))["state"])
    return 0


def _model_line(model: dict[str, Any]) -> str:
    facts = [f"version {model['version'] or 'unknown'}", "ready" if model["ready"] else "not ready"]
    if model["base"]:
        facts.append(f"on {model['base']}")
    else:
        facts += [
            f"{model['workers']} worker{'' if model['workers'] == 1 else 's'}",
            f"{model['queued']} queued",
        ]
    if model["source"] != model["name"]:
        facts.append(f"from {model['source']}")
    facts += [f"old version {old['version']} in use" for old in model["old_versions"]]
    if model["problem"]:
        facts.append(" ".join(model["problem"].split()))
    return f"{'adapter' if model['base'] else 'model':<12} {model['name']}  {', '.join(facts)}"


def status(flags: argparse.Namespace) -> int:
    _, server = _connect(flags)
    if flags.json:
        print(json.dumps(server, indent=2))
    else:
        health = "ready" if server["ready"] else f"waiting for {', '.join(server['missing'])}"
        print(f"{server['model']}: {health}, {server['queued']} queued")
        # A server of an older release has no such list.
        models = server.get("models", [])
        for model in models:
            print(_model_line(model))
        for change in server.get("changes", []):
            print(f"{'pending':<12} {change['name']}: {change['source'] or 'to be deleted'}")
        has_several = sum(1 + len(model["old_versions"]) for model in models if not model["base"]) > 1
        for stage in sorted(server["stages"], key=lambda stage: stage["role"]):
            line = f"{stage['role']:<12} pid {stage['pid']:<8} {stage['host']}"
            if stage["role"] == "worker":
                line += (
                    f"  group {stage['group']} rank {stage['rank']}, {stage['backend']}, "
                    f"{stage['running']} running, cache {stage['kv_tokens_used']}/{stage['kv_tokens']} tokens"
                )
                if has_several:
                    line += f", {stage['model']} {stage['version']}" if stage["model"] else ", for no name"
                if failure := stage.get("self_check_failure"):
                    line += f". Self-check failed: {failure}"
            print(line)
    return 0 if server["ready"] else 1
