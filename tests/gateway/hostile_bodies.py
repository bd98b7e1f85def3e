"""Bodies with one huge value, in each place that a route's schema has. A new field is covered unasked."""

from dataclasses import dataclass
from functools import cache

from gateway.api.kserve.http_generate import parse_generate_body
from gateway.api.kserve.http_infer import InferBody
from gateway.api.kserve.inputs import split_batch
from gateway.api.kserve.models import ModelRepository
from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.responses.bodies import ResponseBody
from gateway.api.tgi.bodies import GenerateBody
from gateway.api.tokenize import DetokenizeBody, TokenizeBody
from tests.support.asgi import one_model_directory
from tokenline.runtime.settings import Settings
from tokenline.schemas.limits import MAX_BODY_BYTES, MAX_JSON_NODES, MAX_PROMPT_TOKENS
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_body

MODELS = ModelRepository(one_model_directory(Settings(model="m")))
MESSAGES = [{"role": "user", "content": "a"}]
# As much as gets past the checks that come before parsing.
NODES = MAX_JSON_NODES - 100
CHARACTERS = MAX_BODY_BYTES - 1000


def wrapped(value, depth):
    for _ in range(depth):
        value = [value]
    return value


_HUGE_VALUES = {
    "integers": lambda: [1] * MAX_PROMPT_TOKENS,
    "negative integers": lambda: [-1] * MAX_PROMPT_TOKENS,
    "floats": lambda: [1.5] * (CHARACTERS // 4),
    "long floats": lambda: [1.2345678901234567e-300] * (CHARACTERS // 24),
    "long integers": lambda: [10**4000] * (CHARACTERS // 4002),
    "nulls": lambda: [None] * (CHARACTERS // 5),
    "strings": lambda: ["ab"] * NODES,
    "arrays": lambda: [[]] * NODES,
    "objects": lambda: [{}] * NODES,
    "arrays among integers": lambda: [[1], *[1] * 7] * NODES,
    "deep integers": lambda: wrapped([1] * MAX_PROMPT_TOKENS, 60),
    "keys": lambda: dict.fromkeys(map(str, range(NODES)), 1),
    "null keys": lambda: dict.fromkeys(map(str, range(NODES))),
    "integers in an object": lambda: {"a": [1] * MAX_PROMPT_TOKENS},
    "a long key": lambda: {"a" * CHARACTERS: 1},
    "text": lambda: "😀" + "\x7f" * CHARACTERS,
    "JSON as text": lambda: '{"a":[' + "[]," * (CHARACTERS // 3) + "1]}",
    "text parts": lambda: [{"type": "text", "text": "a"}] * (NODES // 5),
    "messages": lambda: MESSAGES * (NODES // 5),
    "tool calls": lambda: [{"function": {"name": "f"}}] * (NODES // 5),
    "call items": lambda: [{"type": "function_call", "name": "f"}] * 30_000,
    "tools": lambda: [{"function": {"name": "f", "parameters": {"a": [1] * 4000}}}] * 512,
    "tensors": lambda: [{"name": "x", "datatype": "INT8", "shape": [8000], "data": [1] * 8000}] * 256,
}
HUGE_VALUE_NAMES = list(_HUGE_VALUES)


@cache
def huge_value(name):
    return _HUGE_VALUES[name]()


@dataclass(frozen=True)
class Target:
    route: str
    body_type: type | None
    valid_body: dict
    # What the route does with a parsed body before it needs another stage.
    translate: object = lambda body: body.to_request("m", 0)
    # Places that the schema does not show.
    other_paths: tuple = ()

    def read(self, content):
        return self.translate(parse_body(self.body_type, content) if self.body_type else content)

    def paths(self):
        schema = self.body_type.model_json_schema() if self.body_type else {}
        return list(dict.fromkeys([*_paths(schema, schema.get("$defs")), *self.other_paths, ("unknown",)]))

    def body_with(self, path, value):
        return _with_value(self.valid_body, path, value)


def _paths(schema, definitions, path=()):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if path:
        yield path
    for alternative in schema.get("anyOf", ()):
        yield from _paths(alternative, definitions, path)
    for name, field in schema.get("properties", {}).items():
        yield from _paths(field, definitions, (*path, name))
    if "items" in schema:
        yield from _paths(schema["items"], definitions, (*path, 0))


def _with_value(container, path, value):
    if not path:
        return value
    step, *rest = path
    if step == 0:
        first, *others = container if isinstance(container, list) else [None]
        return [_with_value(first, rest, value), *others]
    members = container if isinstance(container, dict) else {}
    return members | {step: _with_value(members.get(step), rest, value)}


def _translate_response(body):
    native = body.to_native(body.conversation([]))
    return body.echoed_fields(native), native.to_request("m", 0)


def _generate_target(model_name, valid_body):
    names = ["id", "parameters", "text_input", "input_ids", "input_lengths", "max_tokens", "end_id", "pad_id"]
    names += ["stop_words", "bad_words", "stop_words_list", "embedding_bias", "guided_decoding_guide"]
    return Target(
        f"/v2/models/{model_name}/generate",
        None,
        valid_body | {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": "{}"},
        lambda content: split_batch(parse_generate_body(MODELS.find(model_name), content)),
        tuple((name,) for name in names),
    )


_TOOLS = [{"function": {"name": "f"}}]
_CHAT = {"messages": [{"role": "assistant", "tool_calls": _TOOLS}], "tools": _TOOLS}
_TENSOR = {"name": "input_ids", "datatype": "INT32", "shape": [1], "data": [1]}
_ITEM_FIELDS = ("type", "role", "content", "name", "arguments", "call_id", "output")
TARGETS = [
    Target("/v1/completions", CompletionBody, {"prompt": "a"}, other_paths=(("metadata",),)),
    Target("/v1/chat/completions", ChatBody, _CHAT),
    # Also an inbox entry.
    Target("/v1/requests", NativeBody, {"prompt": "a"}),
    Target(
        "/v1/responses",
        ResponseBody,
        {"input": MESSAGES},
        _translate_response,
        (("stop",), ("guided_json",), *[("input", 0, name) for name in _ITEM_FIELDS]),
    ),
    Target(
        "/generate",
        GenerateBody,
        {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {}}}},
        lambda body: body.to_request(0, streamed=False),
    ),
    Target("/tokenize", TokenizeBody, _CHAT, lambda body: body.to_chat(body.messages)),
    Target("/detokenize", DetokenizeBody, {"tokens": [1]}, lambda body: tuple(body.tokens)),
    Target(
        "/v2/models/tensorrt_llm/infer",
        InferBody,
        {"inputs": [_TENSOR], "outputs": [{"name": "output_ids"}]},
        lambda body: split_batch(body.to_infer_request(MODELS.find("tensorrt_llm"), memoryview(b""))),
    ),
    _generate_target("ensemble", {"text_input": "a"}),
    _generate_target("tensorrt_llm", {"input_ids": [1]}),
]
