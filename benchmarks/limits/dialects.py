"""Writes one description of a request in each dialect.

A description has the fields of the native API, and these:

text            one prompt, or a user's message
prompts, rows   many prompts: in one request, or as the rows of a Triton batch
token_ids       many prompts of ids
unknown_keys    add this many to a JSON body
body_bytes      pad the body to this size
gzip_members    compress a JSON body, as this many members

It defaults to two greedy tokens after "Hi". A route runs only the cases whose fields it has.
"""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

Fields = dict[str, Any]

_DEFAULTS = {"max_tokens": 2, "temperature": 0}
_JSON = {"unknown_keys", "body_bytes"}
# The inbox has no headers.
_HTTP_JSON = _JSON | {"gzip_members"}
_GENERATION = {"text", "max_tokens", "temperature", "stop", "guided_json", "guided_regex"}
_SHARED = {
    *_HTTP_JSON,
    *_GENERATION,
    *("best_of", "beam_width", "stop_token_ids", "logit_bias", "bad_words", "guided_choice"),
    *("priority", "user", "truncate_prompt_tokens"),
}
_CHAT = _SHARED | {"messages", "tools", "n", "top_logprobs"}
_COMPLETIONS = _SHARED | {"prompts", "token_ids", "echo", "n", "top_logprobs"}
_RESPONSES = _SHARED | {"messages", "tools", "metadata"}
_MESSAGES = _SHARED | {"messages", "tools", "system"}
_TGI = _HTTP_JSON | _GENERATION | {"top_logprobs", "truncate_prompt_tokens"}
_TRITON = _GENERATION | {"body_bytes", "n", "beam_width", "bad_words", "bad_words_list"}
_TRITON_BATCH = _TRITON | {"rows", "token_ids"}


@dataclass(frozen=True)
class Route:
    """A dialect, streamed or not."""

    dialect: str
    streamed: bool
    fields: set[str]
    # Gives the path and the body.
    write: Callable[[Fields, bool], tuple[str, dict[str, Any]]]

    @property
    def name(self) -> str:
        return f"{self.dialect} stream" if self.streamed else self.dialect

    def encode_json(self, fields: Fields) -> tuple[str, bytes]:
        own_fields = {name: value for name, value in fields.items() if name not in _HTTP_JSON}
        path, body = self.write(own_fields, self.streamed)
        raw = json.dumps(body, separators=(",", ":")).encode()
        if count := fields.get("unknown_keys"):
            raw = raw[:-1] + _unknown_keys(count) + b"}"
        raw = raw.ljust(fields.get("body_bytes", 0))
        if num_members := fields.get("gzip_members"):
            raw = gzip.compress(raw, 1) + gzip.compress(b" ") * (num_members - 1)
        return path, raw


@cache
def _unknown_keys(count: int) -> bytes:
    """Kept, since writing them takes longer than refusing them."""
    return "".join(f',"{index:x}":1' for index in range(count)).encode()


def _renamed(fields: Fields, **new_names: str) -> Fields:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _with_prompt(fields: Fields) -> Fields:
    body = _renamed(fields, text="prompt", prompts="prompt", token_ids="prompt")
    return body if "messages" in body or "tools" in body else {"prompt": "Hi"} | body


def _with_messages(fields: Fields) -> Fields:
    body = dict(fields)
    return {"messages": [{"role": "user", "content": body.pop("text", "Hi")}]} | body


def _with_prompt_or_messages(fields: Fields) -> Fields:
    return _with_messages(fields) if "tools" in fields else _with_prompt(fields)


def _chat(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    body = _with_messages(_DEFAULTS | fields)
    return "/v1/chat/completions", body | {"stream": streamed, "logprobs": "top_logprobs" in fields}


def _completions(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    body = _renamed(_with_prompt(_DEFAULTS | fields), top_logprobs="logprobs")
    return "/v1/completions", body | {"stream": streamed}


def _responses(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    body = _renamed(_with_messages(_DEFAULTS | fields), messages="input", max_tokens="max_output_tokens")
    tools = [{"type": "function", **tool["function"]} for tool in fields.get("tools", ())]
    return "/v1/responses", body | {"stream": streamed, "tools": tools}


def _messages(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    body = _renamed(_with_messages(_DEFAULTS | fields), stop="stop_sequences")
    tools = [_renamed(tool["function"], parameters="input_schema") for tool in fields.get("tools", ())]
    messages = list(map(_with_blocks, body["messages"]))
    return "/v1/messages", body | {"stream": streamed, "tools": tools, "messages": messages}


def _count_tokens(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    path, body = _messages(fields, streamed)
    return f"{path}/count_tokens", body


def _with_blocks(message: Fields) -> Fields:
    if "tool_calls" not in message:
        return message
    return {"role": "assistant", "content": list(map(_tool_use, message["tool_calls"]))}


def _tool_use(call: Fields) -> Fields:
    return {"type": "tool_use", "id": call["id"], "input": {}} | _renamed(call["function"], arguments="input")


def _native(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    # With no stream to read it, only a background request goes on.
    return "/v1/requests", _with_prompt_or_messages(_DEFAULTS | fields) | {"background": not streamed}


def _tgi(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    parameters = _renamed(
        _DEFAULTS | fields,
        max_tokens="max_new_tokens",
        top_logprobs="top_n_tokens",
        truncate_prompt_tokens="truncate",
        echo="decoder_input_details",
    )
    inputs = parameters.pop("text", "Hi")
    temperature = parameters.pop("temperature")
    parameters |= {"details": True, "do_sample": temperature > 0, "temperature": temperature or None}
    for name, kind in {"guided_json": "json", "guided_regex": "regex"}.items():
        if name in parameters:
            parameters["grammar"] = {"type": kind, "value": parameters.pop(name)}
    return "/generate_stream" if streamed else "/generate", {"inputs": inputs, "parameters": parameters}


def _triton_inputs(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    """Gives the model's name, and its inputs by name."""
    inputs = _renamed(_DEFAULTS | fields, text="text_input", rows="text_input", stop="stop_words")
    inputs |= {"stream": streamed, "top_p": 1 if inputs["temperature"] else 0}
    if schema := inputs.pop("guided_json", None):
        inputs |= {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(schema)}
    if regex := inputs.pop("guided_regex", None):
        inputs |= {"guided_decoding_guide_type": "regex", "guided_decoding_guide": regex}
    if rows := inputs.pop("token_ids", None):
        width = max(map(len, rows))
        inputs["input_ids"] = [row + [0] * (width - len(row)) for row in rows]
        inputs["input_lengths"] = [[len(row)] for row in rows]
        return "tensorrt_llm", inputs
    return "ensemble", {"text_input": "Hi"} | inputs


def _triton_generate(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    model, inputs = _triton_inputs(fields, streamed)
    return f"/v2/models/{model}/{'generate_stream' if streamed else 'generate'}", inputs


def _triton_infer(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    model, inputs = _triton_inputs(fields, streamed)
    return f"/v2/models/{model}/infer", {"inputs": [_tensor(name, value) for name, value in inputs.items()]}


def _tensor(name: str, value: Any) -> Fields:
    data = value if isinstance(value, list) else [value]
    shape = [len(data)]
    if isinstance(data[0], list):
        shape.append(len(data[0]))
        data = [item for row in data for item in row]
    datatype = {str: "BYTES", bool: "BOOL", int: "INT32", float: "FP32"}[type(data[0])]
    # In four bytes each, the most ids allowed would be over the limit on a body.
    return {
        "name": name,
        "datatype": "UINT16" if name == "input_ids" else datatype,
        "shape": shape,
        "data": data,
    }


def _tokenize(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    return "/tokenize", _with_prompt_or_messages(fields)


def _tgi_tokenize(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    return "/tokenize", {"inputs": fields.get("text", "Hi")}


def _detokenize(fields: Fields, streamed: bool) -> tuple[str, Fields]:
    return "/detokenize", {"tokens": [300]} | fields


def _plain_and_streamed(dialect: str, fields: set[str], write: Callable[..., Any]) -> list[Route]:
    return [Route(dialect, streamed, fields, write) for streamed in (False, True)]


ROUTES = [
    *_plain_and_streamed("chat", _CHAT, _chat),
    *_plain_and_streamed("completions", _COMPLETIONS, _completions),
    *_plain_and_streamed("responses", _RESPONSES, _responses),
    *_plain_and_streamed("messages", _MESSAGES, _messages),
    Route("count-tokens", False, _HTTP_JSON | {"text", "messages", "tools", "system"}, _count_tokens),
    Route("tgi", False, _TGI | {"best_of", "echo"}, _tgi),
    Route("tgi", True, _TGI, _tgi),
    *_plain_and_streamed("triton-generate", _TRITON | _HTTP_JSON, _triton_generate),
    Route("triton-infer", False, _TRITON_BATCH | _HTTP_JSON, _triton_infer),
    *_plain_and_streamed("triton-grpc", _TRITON_BATCH, _triton_infer),
    *_plain_and_streamed("native", _CHAT | _COMPLETIONS, _native),
    Route("inbox", False, (_CHAT | _COMPLETIONS) - {"gzip_members"}, _native),
    Route("tokenize", False, _HTTP_JSON | {"text", "messages", "tools"}, _tokenize),
    Route("tgi-tokenize", False, _HTTP_JSON | {"text"}, _tgi_tokenize),
    Route("detokenize", False, _HTTP_JSON | {"tokens"}, _detokenize),
]
ROUTE_BY_NAME = {route.name: route for route in ROUTES}


def routes_that_take(fields: Fields, dialects: tuple[str, ...] = ()) -> list[Route]:
    """Of these dialects, or of all."""
    routes = [route for route in ROUTES if route.dialect in dialects] if dialects else ROUTES
    return [route for route in routes if fields.keys() <= route.fields]
