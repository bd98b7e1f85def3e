"""TGI's form of POST /tokenize."""

from itertools import accumulate
from typing import Any

from fastapi import Response

from gateway.api.tgi.bodies import GenerateBody
from gateway.broker_client import BrokerClient
from gateway.http.writing import json_response
from tokenline.schemas.reading import parse_body


async def tokenize_as_tgi(broker: BrokerClient, content: dict[str, Any]) -> Response:
    body = parse_body(GenerateBody, content)
    text = body.inputs
    result = await broker.call_tokenizer(text, add_special_tokens=True, with_spans=True)
    # The tokenizer counts characters, and TGI counts bytes.
    character_sizes = [len(character.encode()) for character in text]
    byte_offsets = list(accumulate(character_sizes, initial=0))
    tokens = [
        {"id": token_id, "text": text[start:stop], "start": byte_offsets[start], "stop": byte_offsets[stop]}
        for token_id, (start, stop) in zip(result.token_ids, result.spans, strict=True)
    ]
    if body.parameters.truncate:
        tokens = tokens[-body.parameters.truncate :]
    return json_response(tokens)
