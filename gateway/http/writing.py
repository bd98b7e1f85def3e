"""Writes JSON responses."""

from fastapi import Response

from tokenline.protocol.events import compact_json


def json_response(content: object, status: int = 200, request_id: str | None = None) -> Response:
    headers = {"x-request-id": request_id} if request_id else None
    return Response(compact_json(content), status, headers, media_type="application/json")
