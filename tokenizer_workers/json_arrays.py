"""Makes lists again of the arrays in a request's free-form JSON, which arrive from other stages as tuples.

Schemas are read as JSON, and a template that prints a tuple writes round brackets.
"""

from dataclasses import replace
from typing import Any, TypeVar

import msgpack

from tokenline.protocol.request import Chat, Request

AnyPrompt = TypeVar("AnyPrompt")


def request_with_lists(request: Request) -> Request:
    constraint = request.constraint
    return replace(
        request,
        prompts=tuple(map(prompt_with_lists, request.prompts)),
        constraint=constraint and replace(constraint, schema=_with_lists(constraint.schema)),
    )


def prompt_with_lists(prompt: AnyPrompt) -> AnyPrompt | Chat:
    if not isinstance(prompt, Chat):
        return prompt
    return replace(
        prompt,
        messages=tuple(_with_lists(prompt.messages)),
        tools=tuple(_with_lists(prompt.tools)),
        template_options=_with_lists(prompt.template_options),
    )


def _with_lists(value: Any) -> Any:
    return msgpack.unpackb(msgpack.packb(value), strict_map_key=False)
