"""Logged events as the native API gives them: unchanged in a stream, or added up."""

from typing import Any

from gateway.request_service import Snapshot
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Choice, Transcript, error_event


class NativeRenderer:
    def event_frames(self, data: bytes) -> list[SseFrame]:
        return [SseFrame(data.decode())]

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(error_event(error.to_record()))


def snapshot_body(request_id: str, snapshot: Snapshot) -> dict[str, Any]:
    transcript = Transcript.of(snapshot.events)
    return {
        "id": request_id,
        "state": snapshot.state,
        "choices": [_choice(index, choice) for index, choice in enumerate(transcript.choices)],
        "usage": transcript.usage,
        "error": vars(transcript.error.to_record()) if transcript.error else None,
    }


def _choice(index: int, choice: Choice) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "index": index,
        "text": choice.text,
        "token_ids": choice.token_ids,
        "finish_reason": choice.finish_reason,
    }
    if choice.score is not None:
        fields["score"] = choice.score
    if reasoning := choice.reasoning:
        fields["reasoning"] = reasoning
    if tool_calls := choice.tool_calls:
        fields["tool_calls"] = tool_calls
    return fields
