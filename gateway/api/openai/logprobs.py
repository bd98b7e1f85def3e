"""A token's logprobs in OpenAI's two forms. The log has its bytes only if the request asked for logprobs."""

from typing import Any

from tokenline.protocol.events import Event

COMPLETION_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def has_logprobs(token: Event) -> bool:
    return "bytes" in token


def chat_logprobs(token: Event) -> dict[str, Any]:
    """An entry of `logprobs.content`."""
    entry = _chat_logprob(token)
    entry["top_logprobs"] = [_chat_logprob(candidate) for candidate in token["top_logprobs"]]
    return entry


def completion_logprobs(token: Event, text_offset: int) -> tuple[object, ...]:
    """An entry for each of `COMPLETION_LOGPROB_FIELDS`."""
    return _token_text(token), token["logprob"], _completion_top_logprobs(token), text_offset


def num_characters(token: Event) -> int:
    """How many start in it. Every byte starts a character, except those of the form 10xxxxxx."""
    return len([byte for byte in token["bytes"] if byte & 0xC0 != 0x80])


def _token_text(token: Event) -> str:
    raw = bytes(token["bytes"])
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _chat_logprob(token: Event) -> dict[str, Any]:
    return {"token": _token_text(token), "logprob": token["logprob"], "bytes": token["bytes"]}


def _completion_top_logprobs(token: Event) -> dict[str, float] | None:
    # The first token of an echoed prompt has no logprob.
    if token["logprob"] is None:
        return None
    return {_token_text(candidate): candidate["logprob"] for candidate in [*token["top_logprobs"], token]}
