"""Turns a setting's text into its value. A ValueError says what the text should have been."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path

from tokenline.runtime.lora_modules import parse_lora_modules

_UNBOUNDED = 1 << 31
_MIN_BYTE_SIZE = 1 << 20


def integer(minimum: int, maximum: int = _UNBOUNDED) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if minimum <= int(text) <= maximum:
                return int(text)
        upper_end = f"to {maximum}" if maximum < _UNBOUNDED else "up"
        raise ValueError(f"a whole number from {minimum} {upper_end}")

    return parse


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError("a number of seconds above 0")


def seconds_or_zero(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError("a number of seconds, from 0 up")


def byte_size(text: str) -> int:
    # Not pydantic's ByteSize, since the engine reads settings and must run without pydantic.
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower()):
        number, prefix, is_binary = match.groups("")
        size = int(float(number) * (1024 if is_binary else 1000) ** ["", *"kmgt"].index(prefix))
        if _MIN_BYTE_SIZE <= size < 2**53:
            return size
    raise ValueError("a size such as 512MiB or 2GB, from 1MiB up")


def fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ValueError("a number above 0 and up to 1")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def name_or_alias(aliases_by_name: Mapping[str, tuple[str, ...]]) -> Callable[[str], str]:
    names = {alias: name for name, aliases in aliases_by_name.items() for alias in (name, *aliases)}
    parse_alias = one_of(*sorted(names))
    return lambda text: names[parse_alias(text)]


def names(text: str) -> str:
    if not all(split_list(text) or [""]):
        raise ValueError("one or more names, separated by commas")
    return text


def lora_modules(text: str) -> str:
    parse_lora_modules(text)
    return text


def json_object(text: str) -> str:
    with suppress(ValueError):
        if isinstance(json.loads(text), dict):
            return text
    raise ValueError('a JSON object such as {"enable_thinking": false}')


def day(text: str) -> date:
    with suppress(ValueError):
        return date.fromisoformat(text)
    raise ValueError("a date such as 2025-01-31")


def starting_with(*schemes: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not text.startswith(schemes):
            raise ValueError(f"an address that starts with {' or '.join(schemes)}")
        return text

    return parse


def api_keys(text: str) -> str:
    # The class is printable ASCII without the space and the comma.
    if not re.fullmatch(r"[!-+\--~]+(\s*,\s*[!-+\--~]+)*", text.strip()):
        raise ValueError("one or more keys of printable ASCII with no spaces, separated by commas")
    return text


def long_secret(text: str) -> str:
    if len(text.strip()) < 16:
        raise ValueError("at least 16 characters; `openssl rand -hex 32` makes a good one")
    return text.strip()


def origins(text: str) -> str:
    if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\s]+", origin) for origin in split_list(text) or [""]):
        raise ValueError("* or origins like https://example.com with no path, separated by commas")
    return text


def split_list(text: str | None) -> list[str]:
    return [item.strip() for item in text.split(",")] if text else []


def boolean(text: str) -> bool:
    return one_of("true", "false", "1", "0")(text) in ("true", "1")


def path(text: str) -> Path:
    if not text:
        raise ValueError("a path")
    return Path(os.path.expanduser(text)).absolute()
