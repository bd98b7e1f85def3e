"""/tokenize and /detokenize, in vLLM's shapes.

TGI has a /tokenize too, told apart only by its body. So this module sits above the dialects.
"""

import asyncio
import sys
from typing import Annotated, ClassVar

from fastapi import Request as HttpRequest
from fastapi import Response
from pydantic import Field

from gateway.api.tgi.errors import tgi_error_format
from gateway.api.tgi.tokenize import tokenize_as_tgi
from gateway.auth import current_caller
from gateway.http.errors import set_error_format
from gateway.http.piecewise_json import piecewise_json_response, slices
from gateway.http.reading import read_json_body
from gateway.http.routing import Router
from gateway.request_service import RequestService
from gateway.turns import take_turn_if_large
from tokenline.protocol.events import compact_json
from tokenline.protocol.token_ids import pack_token_ids, unpack_token_ids
from tokenline.schemas.chat import Messages, TemplateFields
from tokenline.schemas.generation import TokenId
from tokenline.schemas.limits import MAX_PROMPT_TOKENS
from tokenline.schemas.reading import StrictModel, parse_body

_TOKENS_PER_PIECE = 1 << 16
_CHARACTERS_PER_PIECE = 1 << 18


class TokenizeBody(TemplateFields):
    no_op_values: ClassVar = {"return_token_strs": (False,)}
    hints: ClassVar = frozenset({"media_io_kwargs", "mm_processor_kwargs"})

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(StrictModel):
    model: str | None = None
    tokens: Annotated[list[TokenId], Field(max_length=MAX_PROMPT_TOKENS, fail_fast=True)]


def tokenize_routes(service: RequestService) -> Router:
    router = Router()
    broker = service.broker

    @router.post("/tokenize", body=TokenizeBody)
    async def tokenize(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        if "inputs" in content:
            set_error_format(http.scope, tgi_error_format)
            return await tokenize_as_tgi(broker, content)
        body = parse_body(TokenizeBody, content)
        model = await service.models.resolve(body.model)
        chat = body.to_chat_if_given(body.messages, has_prompt=body.prompt is not None)
        add_special_tokens = body.add_special_tokens
        if add_special_tokens is None:
            # A chat template writes its own.
            add_special_tokens = chat is None
        tenant = current_caller.get().tenant
        result = await broker.call_tokenizer(
            chat or body.prompt or "", add_special_tokens, tenant=tenant, model=model
        )
        token_ids = unpack_token_ids(result.token_ids)
        opening = f'{{"count":{len(token_ids)},"max_model_len":{compact_json(model.max_model_len)},"tokens":['
        parts = (token_ids[part].tolist() for part in slices(len(token_ids), _TOKENS_PER_PIECE))
        return piecewise_json_response(
            opening, parts, "]}", broker.holding_result(tenant, len(result.token_ids))
        )

    @router.post("/detokenize", body=DetokenizeBody)
    async def detokenize(http: HttpRequest) -> Response:
        packed_ids, name = await _read_packed_ids(http)
        model = await service.models.resolve(name)
        tenant = current_caller.get().tenant
        text = (await broker.call_tokenizer(packed_ids, tenant=tenant, model=model)).text
        parts = (text[part] for part in slices(len(text), _CHARACTERS_PER_PIECE))
        return piecewise_json_response(
            '{"prompt":"', parts, '"}', broker.holding_result(tenant, sys.getsizeof(text))
        )

    return router


async def _read_packed_ids(http: HttpRequest) -> tuple[bytes, str | None]:
    """Only the packed ids and the model's name outlive this: a list of ids takes ten times the memory."""
    content = await read_json_body(http)
    # Parsing and checking millions of ids are each as much as one turn of the loop should do.
    await take_turn_if_large()
    body = parse_body(DetokenizeBody, content)
    pieces = []
    for part in slices(len(body.tokens), _TOKENS_PER_PIECE):
        await asyncio.sleep(0)
        pieces.append(pack_token_ids(body.tokens[part]))
    return b"".join(pieces), body.model
