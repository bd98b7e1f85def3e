"""Logged events as OpenAI's chunks and full responses, with vLLM's additions."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from gateway.api.openai.logprobs import (
    COMPLETION_LOGPROB_FIELDS,
    chat_logprobs,
    completion_logprobs,
    has_logprobs,
    num_characters,
)
from gateway.http.accepted import fingerprint_after, parse_event
from gateway.http.choices import SpooledChoice, ToolCall
from gateway.http.errors import openai_error_body
from gateway.http.long_json import SpooledArray
from gateway.http.renderers import BodyRenderer, StreamRenderer, json_frame
from gateway.streaming.failures import failure_of
from gateway.streaming.sse import SseFrame
from tokenline.errors import TokenlineError
from tokenline.protocol.events import Event, compact_json, is_generated, usage_so_far
from tokenline.protocol.request import SamplingParams

Fields = dict[str, Any]


@dataclass(frozen=True)
class ReplyOptions:
    """What the request's body says of its reply's form."""

    continuous_usage: bool = False
    # The prompts' ids are in the log only if `sampling.return_token_ids` was set too.
    return_token_ids: bool = False
    include_reasoning: bool = True
    sampling: SamplingParams = field(default_factory=SamplingParams)


class OpenAIRenderer(BodyRenderer, StreamRenderer):
    """Renders either a full response or a stream."""

    id_prefix: ClassVar[str]
    # The `object` field of each.
    full_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, request_id: str, model: str, include_usage: bool, options: ReplyOptions | None = None
    ) -> None:
        super().__init__()
        self._id = f"{self.id_prefix}-{request_id}"
        self._model = model
        self._include_usage = include_usage
        self._options = options or ReplyOptions()
        self._accepted: Event = {}
        self._fingerprint: str | None = None
        # By choice.
        self._completion_tokens: Counter[int] = Counter()
        # For a full response. The first two are by choice, and the third by prompt.
        self._choices: dict[int, SpooledChoice] = defaultdict(partial(SpooledChoice, self.spool, _tool_call))
        self._token_ids: dict[int, SpooledArray] = defaultdict(partial(SpooledArray, self.spool))
        self._prompt_logprobs: dict[int, SpooledArray] = defaultdict(partial(SpooledArray, self.spool))
        self._done: Event | None = None

    @property
    def needs_every_token(self) -> bool:
        """Whether a resumed stream depends on the tokens that its client already has."""
        return self._options.continuous_usage

    def apply(self, event: Event) -> None:
        self._fingerprint = fingerprint_after(event, self._fingerprint)
        if event["type"] == "token":
            self._add_token(event)
        elif event["type"] == "accepted":
            self._accepted = event
        elif event["type"] == "done":
            self._done = event

    def body(self) -> Fields:
        choices = []
        for index, choice in sorted(self._choices.items()):
            fields = self._full_choice(index, choice) | self._ending(choice.stop_reason, choice.score)
            if self._options.return_token_ids:
                fields["token_ids"] = self._token_ids[index]
            choices.append(fields)
        usage = usage_so_far(self._accepted["prompt_tokens"], self._completion_tokens.total(), self._done)
        return self._envelope(self.full_object, choices) | {"usage": usage}

    def event_frames(self, data: bytes) -> list[SseFrame]:
        event = parse_event(data)
        if event["type"] == "token":
            return self._token_frames(event)
        if event["type"] == "accepted":
            self._start_stream(event)
            return [json_frame(chunk) for chunk in self._opening_chunks()]
        if event["type"] == "beams":
            return []
        if error := failure_of(event):
            return [self.error_frame(error)]
        done = SseFrame("[DONE]")
        if not self._include_usage:
            return [done]
        usage_chunk = self._envelope(self.chunk_object, []) | {"usage": event["usage"]}
        return [SseFrame(compact_json(usage_chunk)), done]

    def skip(self, data: bytes) -> None:
        if not self._accepted:
            self._start_stream(parse_event(data))
        elif self.needs_every_token and (event := parse_event(data))["type"] == "token":
            self._pass_token(event)

    def error_frame(self, error: TokenlineError) -> SseFrame:
        return SseFrame(compact_json(openai_error_body(error)))

    def _add_logprobs(self, token: Event) -> None:
        """Keeps them for the full response."""
        raise NotImplementedError

    def _full_choice(self, index: int, choice: SpooledChoice) -> Fields:
        raise NotImplementedError

    def _token_frames(self, token: Event) -> list[SseFrame]:
        raise NotImplementedError

    def _opening_chunks(self) -> list[Fields]:
        """What a stream says before its first token."""
        return []

    def _pass_token(self, token: Event) -> None:
        """Takes a token that a resumed stream leaves out."""
        self._completion_tokens[token["choice"]] += is_generated(token)

    def _start_stream(self, accepted: Event) -> None:
        self._accepted = accepted
        self._fingerprint = fingerprint_after(accepted)

    def _add_token(self, token: Event) -> None:
        index = token["choice"]
        self._choices[index].add_token(token)
        if has_logprobs(token):
            self._add_logprobs(token)
        if is_generated(token):
            self._completion_tokens[index] += 1
            if self._options.return_token_ids:
                self._token_ids[index].append(token["token_id"])
        elif "prompt_logprobs" in token:
            prompt_index, offset = divmod(index, self._options.sampling.n)
            # A prompt's other choices have the same scores, or none.
            if offset == 0:
                self._prompt_logprobs[prompt_index].append(token["prompt_logprobs"])

    def _prompt_token_ids(self, choice: int) -> Fields:
        prompts = self._accepted.get("prompt_token_ids")
        return {"prompt_token_ids": prompts[choice // self._options.sampling.n]} if prompts else {}

    def _prompt_fields(self, choice: int) -> Fields:
        """Of a full response."""
        fields = self._prompt_token_ids(choice)
        if self._prompt_logprobs:
            fields["prompt_logprobs"] = self._prompt_logprobs[choice // self._options.sampling.n]
        return fields

    def _ending(self, stop_reason: str | int | None, score: float | None) -> Fields:
        # As in vLLM, the model's own EOS is no stop reason.
        is_requested = isinstance(stop_reason, str) or stop_reason in self._options.sampling.stop_token_ids
        fields: Fields = {"stop_reason": stop_reason if is_requested else None}
        if score is not None:
            fields["score"] = score
        return fields

    def _token_chunk(self, token: Event, content: Fields) -> Fields:
        choice = {"index": token["choice"], **content, "finish_reason": token.get("finish_reason")}
        if "finish_reason" in token or "score" in token:
            choice |= self._ending(token.get("stop_reason"), token.get("score"))
        if self._options.return_token_ids:
            choice["token_ids"] = [token["token_id"]] if is_generated(token) else []
        if self._options.continuous_usage:
            self._completion_tokens[token["choice"]] += is_generated(token)
        chunk = self._chunk(choice)
        if "numerics_changed" in token:
            chunk["numerics_changed"] = token["numerics_changed"]
        return chunk

    def _chunk(self, choice: Fields) -> Fields:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._options.continuous_usage:
            num_generated = self._completion_tokens[choice["index"]]
            chunk["usage"] = usage_so_far(self._accepted["prompt_tokens"], num_generated)
        elif self._include_usage:
            chunk["usage"] = None
        return chunk

    def _envelope(self, object_type: str, choices: list[Fields]) -> Fields:
        envelope = {
            "id": self._id,
            "object": object_type,
            "created": self._accepted["created"],
            "model": self._model,
            "choices": choices,
        }
        if self._fingerprint:
            envelope["system_fingerprint"] = self._fingerprint
        return envelope


class ChatRenderer(OpenAIRenderer):
    id_prefix = "chatcmpl"
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, request_id: str, model: str, include_usage: bool, options: ReplyOptions | None = None
    ) -> None:
        super().__init__(request_id, model, include_usage, options)
        # By choice.
        self._logprobs: dict[int, SpooledArray] = {}

    def body(self) -> Fields:
        return super().body() | self._prompt_fields(choice=0)

    def _add_logprobs(self, token: Event) -> None:
        index = token["choice"]
        if index not in self._logprobs:
            self._logprobs[index] = SpooledArray(self.spool)
        self._logprobs[index].append(chat_logprobs(token))

    def _full_choice(self, index: int, choice: SpooledChoice) -> Fields:
        message = self._message(choice.text, choice.reasoning, choice.tool_calls)
        return {
            "index": index,
            "message": {"role": "assistant"} | message,
            "logprobs": {"content": self._logprobs[index]} if index in self._logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def _token_frames(self, token: Event) -> list[SseFrame]:
        tool_calls = None
        if "tool_calls" in token:
            tool_calls = [{"index": delta["index"]} | _tool_call(delta) for delta in token["tool_calls"]]
        content = {
            "delta": self._message(token["text"], token.get("reasoning"), tool_calls),
            "logprobs": {"content": [chat_logprobs(token)]} if has_logprobs(token) else None,
        }
        return [SseFrame(compact_json(self._token_chunk(token, content) | _prompt_logprobs_delta(token)))]

    def _opening_chunks(self) -> list[Fields]:
        # In chunks of their own: the SDK counts the logprobs of a stream's first chunk twice.
        delta = {"role": "assistant", "content": ""}
        first, *others = [
            self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            for index in range(self._accepted["choices"])
        ]
        return [first | self._prompt_token_ids(choice=0), *others]

    def _message(self, text: object, reasoning: object, tool_calls: object) -> Fields:
        """Of a whole choice, or of one token."""
        message = {"content": text}
        if reasoning and self._options.include_reasoning:
            # vLLM's clients read the second, and those of its older releases the first.
            message["reasoning_content"] = message["reasoning"] = reasoning
        if tool_calls:
            message["content"] = text or None
            message["tool_calls"] = tool_calls
        return message


class CompletionRenderer(OpenAIRenderer):
    id_prefix = "cmpl"
    full_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, request_id: str, model: str, include_usage: bool, options: ReplyOptions | None = None
    ) -> None:
        super().__init__(request_id, model, include_usage, options)
        # Both by choice.
        self._text_offsets: defaultdict[int, int] = defaultdict(int)
        self._logprobs: dict[int, dict[str, SpooledArray]] = {}
        self._choices_begun: set[int] = set()

    @property
    def needs_every_token(self) -> bool:
        has_text_offsets = self._options.sampling.top_logprobs is not None
        return super().needs_every_token or has_text_offsets or self._options.return_token_ids

    def _pass_token(self, token: Event) -> None:
        super()._pass_token(token)
        self._choices_begun.add(token["choice"])
        if has_logprobs(token):
            self._pass_text(token)

    def _add_logprobs(self, token: Event) -> None:
        index = token["choice"]
        if index not in self._logprobs:
            self._logprobs[index] = {name: SpooledArray(self.spool) for name in COMPLETION_LOGPROB_FIELDS}
        entries = completion_logprobs(token, self._pass_text(token))
        for array, entry in zip(self._logprobs[index].values(), entries, strict=True):
            array.append(entry)

    def _full_choice(self, index: int, choice: SpooledChoice) -> Fields:
        return {
            "index": index,
            "text": choice.text,
            "logprobs": self._logprobs.get(index),
            "finish_reason": choice.finish_reason,
            **self._prompt_fields(index),
        }

    def _token_frames(self, token: Event) -> list[SseFrame]:
        logprobs = None
        if has_logprobs(token):
            entries = completion_logprobs(token, self._pass_text(token))
            logprobs = {name: [entry] for name, entry in zip(COMPLETION_LOGPROB_FIELDS, entries, strict=True)}
        content = {"text": token["text"], "logprobs": logprobs} | _prompt_logprobs_delta(token)
        index = token["choice"]
        if index in self._choices_begun:
            return [SseFrame(compact_json(self._token_chunk(token, content)))]
        self._choices_begun.add(index)
        return [json_frame(self._token_chunk(token, content | self._prompt_token_ids(index)))]

    def _pass_text(self, token: Event) -> int:
        """Gives the token's offset in its choice's text, which a log under text rules 1 does not have."""
        if "text_offset" in token:
            return int(token["text_offset"])
        offset = self._text_offsets[token["choice"]]
        self._text_offsets[token["choice"]] = offset + num_characters(token)
        return offset


def _prompt_logprobs_delta(token: Event) -> Fields:
    return {"prompt_logprobs": [token["prompt_logprobs"]]} if "prompt_logprobs" in token else {}


def _tool_call(call: ToolCall) -> ToolCall:
    # The SDK joins repeated strings, so a call's id and name are only in its first delta.
    fields = {"id": call["id"], "type": "function"} if "id" in call else {}
    fields["function"] = {name: call[name] for name in ("name", "arguments") if name in call}
    return fields
