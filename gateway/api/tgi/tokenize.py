"""TGI's form of POST /tokenize."""

from typing import Any

from fastapi import Response

from gateway.api.tgi.bodies import GenerateBody
from gateway.auth import current_caller
from gateway.broker_client import BrokerClient
from gateway.http.piecewise_json import piecewise_json_response, slices
from tokenline.schemas.reading import parse_body

_TOKENS_PER_PIECE = 1024


async def tokenize_as_tgi(broker: BrokerClient, content: dict[str, Any]) -> Response:
    body = parse_body(GenerateBody, content)
    tenant = current_caller.get().tenant
    model = await broker.models.resolve(body.parameters.adapter_id)
    result = await broker.call_tokenizer(
        body.inputs, add_special_tokens=True, with_spans=True, tenant=tenant, model=model
    )
    utf8 = body.inputs.encode()
    # Views, since copying millions of them would hold the loop.
    token_ids = memoryview(result.token_ids).cast("i")
    spans = memoryview(result.spans).cast("i")
    starts, stops = spans[0::2], spans[1::2]

    def describe(part: slice) -> list[dict[str, Any]]:
        return [
            {"id": token_id, "text": utf8[start:stop].decode(), "start": start, "stop": stop}
            for token_id, start, stop in zip(token_ids[part], starts[part], stops[part], strict=True)
        ]

    first = max(0, len(token_ids) - body.parameters.truncate) if body.parameters.truncate else 0
    parts = map(describe, slices(len(token_ids), _TOKENS_PER_PIECE, first))
    num_bytes = len(utf8) + len(result.token_ids) + len(result.spans)
    return piecewise_json_response("[", parts, "]", broker.holding_result(tenant, num_bytes))
