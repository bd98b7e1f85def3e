"""Logged events as OpenAI's chunks and whole replies."""

from collections import Counter
from typing import Any, ClassVar

from pydantic_core import from_json

from gateway.http import error_body
from gateway.streaming.delivery import raise_if_failed
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Choice, Event, Transcript, compact_json


def _token_text(token: Event) -> str:
    raw = bytes(token["bytes"])
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class Reply:
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request_id: str, model: str, include_usage: bool) -> None:
        self._id = f"{self.prefix}-{request_id}"
        self._model = model
        self._include_usage = include_usage
        self._created = 0

    def choice(self, index: int, part: Choice, streamed: bool) -> dict[str, Any]:
        """`part` is one token when streamed, and otherwise all of them."""
        raise NotImplementedError

    def openings(self, choices: int) -> list[dict[str, Any]]:
        """What a stream says of each choice before its first token."""
        return []

    def whole(self, events: list[Event]) -> dict[str, Any]:
        self._created = events[0]["created"]
        transcript = Transcript.of(events)
        choices = [
            self._scored(index, choice, streamed=False) for index, choice in enumerate(transcript.choices)
        ]
        return self._envelope(self.whole_object, choices) | {"usage": transcript.usage}

    def frames(self, data: bytes) -> list[str]:
        event = from_json(data)
        if event["type"] == "token":
            return [self._chunk(self._scored(event["choice"], Choice([event]), streamed=True))]
        if event["type"] == "accepted":
            self._created = event["created"]
            return list(map(self._chunk, self.openings(event["choices"])))
        if event["type"] == "beams":
            return []
        try:
            raise_if_failed(event)
        except TokenlineError as error:
            return [self.failure(error)]
        totals = self._envelope(self.chunk_object, []) | {"usage": event["usage"]}
        return [compact_json(totals), "[DONE]"] if self._include_usage else ["[DONE]"]

    def failure(self, error: TokenlineError) -> str:
        return compact_json(error_body(error))

    def _scored(self, index: int, part: Choice, streamed: bool) -> dict[str, Any]:
        choice = self.choice(index, part, streamed)
        return choice if part.score is None else choice | {"score": part.score}

    def _chunk(self, choice: dict[str, Any]) -> str:
        chunk = self._envelope(self.chunk_object, [choice])
        return compact_json(chunk | {"usage": None} if self._include_usage else chunk)

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


class ChatReply(Reply):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def openings(self, choices: int) -> list[dict[str, Any]]:
        # In chunks of their own: the SDK counts the logprobs of a stream's first chunk twice.
        delta = {"role": "assistant", "content": ""}
        return [{"index": i, "delta": delta, "logprobs": None, "finish_reason": None} for i in range(choices)]

    def choice(self, index: int, part: Choice, streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = (
            {"content": part.text} if streamed else {"role": "assistant", "content": part.text}
        )
        if reasoning := part.reasoning:
            message["reasoning_content"] = reasoning
        if calls := part.tool_calls:
            message |= {
                "content": part.text or None,
                "tool_calls": [self._call(call, streamed) for call in calls],
            }
        logprobs = None
        if "bytes" in part.tokens[0]:
            content = [
                self._logprob(token) | {"top_logprobs": list(map(self._logprob, token["top_logprobs"]))}
                for token in part.tokens
            ]
            logprobs = {"content": content}
        return {
            "index": index,
            "delta" if streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
        }

    @staticmethod
    def _call(call: dict[str, Any], streamed: bool) -> dict[str, Any]:
        # The SDK joins repeated strings, so a call's id and name are only in its first piece.
        shown = {"id": call["id"], "type": "function"} if "id" in call else {}
        shown["function"] = {name: call[name] for name in ("name", "arguments") if name in call}
        return {"index": call["index"]} | shown if streamed else shown

    @staticmethod
    def _logprob(token: Event) -> dict[str, Any]:
        return {"token": _token_text(token), "logprob": token["logprob"], "bytes": token["bytes"]}


class CompletionReply(Reply):
    prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request_id: str, model: str, include_usage: bool) -> None:
        super().__init__(request_id, model, include_usage)
        self._offsets: Counter[int] = Counter()

    def choice(self, index: int, part: Choice, streamed: bool) -> dict[str, Any]:
        logprobs = self._logprobs(index, part.tokens) if "bytes" in part.tokens[0] else None
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _logprobs(self, index: int, tokens: list[Event]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # Counts the characters that start in this token.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token["bytes"])
        return {
            "tokens": list(map(_token_text, tokens)),
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [
                {_token_text(other): other["logprob"] for other in [*token["top_logprobs"], token]}
                if token["logprob"] is not None
                else None
                for token in tokens
            ],
            "text_offset": offsets,
        }
