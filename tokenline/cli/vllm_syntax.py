"""Rewrites the ways in which vLLM lets a flag be written, as arguments that argparse reads."""

import json
import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from tokenline.errors import StartupError
from tokenline.runtime.settings import Settings, flag_for

_BOOLEAN_FLAGS = frozenset(flag_for(setting.name) for setting in fields(Settings) if setting.type is bool)
# One member of a flag's JSON object, as in `--speculative-config.method ngram`.
_DOTTED = re.compile(r"(?P<flag>--[\w-]+|-cc)\.(?P<path>[^=]+)(=(?P<value>.*))?", re.DOTALL)


def plain_arguments(arguments: list[str]) -> list[str]:
    # vLLM also takes --max_model_len.
    hyphenated = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), text) for text in arguments]
    return _with_objects_joined(_with_booleans_closed(hyphenated))


def _with_booleans_closed(arguments: list[str]) -> list[str]:
    """A boolean flag may have a value, so `--trust-remote-code owner/model` would take the model."""
    return [
        f"{text}=true" if text in _BOOLEAN_FLAGS and "/" in following else text
        for text, following in zip(arguments, [*arguments[1:], ""], strict=True)
    ]


def _with_objects_joined(arguments: list[str]) -> list[str]:
    others = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for text in remaining:
        if match := _DOTTED.fullmatch(text):
            value = next(remaining, None) if match["value"] is None else match["value"]
            if value is None or value.startswith("--"):
                raise StartupError(f"{text} needs a value.")
            _set_member(objects.setdefault(match["flag"], {}), match["path"].split("."), value)
        else:
            others.append(text)
    for flag in objects.keys() & {text.partition("=")[0] for text in others}:
        raise StartupError(f"Give {flag} either whole or by its members.")
    return others + [f"{flag}={json.dumps(members)}" for flag, members in objects.items()]


def _set_member(members: dict[str, Any], path: list[str], text: str) -> None:
    *parents, name = path
    for parent in parents:
        if not isinstance(members.get(parent), dict):
            members[parent] = {}
        members = members[parent]
    members[name] = text
    with suppress(ValueError):
        members[name] = json.loads(text)


def config_arguments(path: str) -> list[str]:
    """The file's entries as they would be typed."""
    # Only this needs it, and every command would pay for the import.
    import yaml

    try:
        entries = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read --config {path}: {error}") from error
    if not isinstance(entries, dict):
        raise StartupError(f"--config {path} must map flags to values, as in `port: 8000`.")
    arguments = []
    for name, value in entries.items():
        flag = flag_for(str(name))
        if value is True:
            arguments.append(flag)
        elif isinstance(value, list) and flag != "--allowed-origins":
            arguments += [
                flag,
                *(json.dumps(one, default=str) if isinstance(one, dict) else str(one) for one in value),
            ]
        elif isinstance(value, list | dict):
            arguments.append(f"{flag}={json.dumps(value, default=str)}")
        elif value is not None and value is not False:
            arguments.append(f"{flag}={value}")
    return arguments
