"""PUT and DELETE /v1/models/{name}, and vLLM's routes that load and unload an adapter."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response
from fastapi.responses import PlainTextResponse

from gateway.api.admin.bodies import LoadAdapterBody, PutModelBody, UnloadAdapterBody, Wanted, parse_put_body
from gateway.api.admin.pending import PendingChanges
from gateway.api.admin.planning import ChangePlanner
from gateway.api.openai.model_objects import model_object
from gateway.http.digest import digest_of
from gateway.http.log_responses import DeferredResponse
from gateway.http.reading import read_json_body
from gateway.http.routing import Router
from gateway.http.spool import Spool
from gateway.http.writing import json_response
from gateway.request_service import RequestService
from tokenline.errors import Conflict, InvalidRequest
from tokenline.protocol.models import ModelChange
from tokenline.schemas.reading import parse_body

# Takes the change's id.
Plan = Callable[[str], Awaitable[ModelChange]]
# Waits for the change to be made, and gives the version that came of it.
Outcome = Callable[[], Awaitable[str]]


def admin_routes(service: RequestService) -> Router:
    router = Router("/v1")
    if not service.settings.admin_key:
        return router
    planner = ChangePlanner(service)
    pending = PendingChanges(service)

    async def begin(http: HttpRequest, content: dict[str, Any], plan: Plan) -> Outcome:
        """From here on it is the broker's, so a disconnect ends only the waiting."""
        change_id = secrets.token_hex(16)
        if idempotency_key := http.headers.get("idempotency-key"):
            change_id = digest_of([idempotency_key, http.method, http.scope["path"], content])
            if await pending.is_known(change_id):
                return partial(pending.version_after, change_id, None)
        change = await plan(change_id)
        await pending.add(change)
        return partial(pending.version_after, change_id, change)

    @router.put("/models/{name:path}", body=PutModelBody, keys="admin")
    async def put_model(name: str, http: HttpRequest) -> Response:
        """Adds or replaces a model or an adapter, and answers when it serves."""
        content = await read_json_body(http)
        wanted = parse_put_body(content)
        outcome = await begin(http, content, lambda change_id: planner.put(change_id, name, wanted))

        async def respond(spool: Spool) -> Response:
            entry = await pending.entry_with(name, await outcome())
            return json_response(model_object(service, name, entry))

        return DeferredResponse(respond)

    @router.delete("/models/{name:path}", keys="admin")
    async def delete_model(name: str, http: HttpRequest) -> Response:
        """Removes a model or an adapter. Requests that it has accepted still end."""
        outcome = await begin(http, {}, lambda change_id: planner.delete(change_id, name, "delete"))

        async def respond(spool: Spool) -> Response:
            await outcome()
            await pending.wait_until_gone(name)
            return json_response({"id": name, "object": "model", "deleted": True})

        return DeferredResponse(respond)

    @router.post("/load_lora_adapter", body=LoadAdapterBody, keys="admin")
    async def load_lora_adapter(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        body = parse_body(LoadAdapterBody, content)
        name = body.lora_name

        async def plan(change_id: str) -> ModelChange:
            wanted = Wanted(body.lora_path, base=None, options={})
            change = await planner.put(change_id, name, wanted, is_adapter=True, param="lora_name")
            old = service.models.by_key.get(change.key)
            if old and old.card.base is not None and not body.load_inplace:
                # Trainers look for vLLM's words, to tell this from a failure.
                raise InvalidRequest(
                    f"The adapter '{name}' has already been loaded. Set `load_inplace` to replace it.",
                    "lora_name",
                )
            return replace(change, only_if_new=not body.load_inplace)

        outcome = await begin(http, content, plan)

        async def respond(spool: Spool) -> Response:
            try:
                await pending.entry_with(name, await outcome())
            except Conflict as error:
                # vLLM's status for a name that is taken.
                raise InvalidRequest(error.message, "lora_name") from None
            return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

        return DeferredResponse(respond)

    @router.post("/unload_lora_adapter", body=UnloadAdapterBody, keys="admin")
    async def unload_lora_adapter(http: HttpRequest) -> Response:
        content = await read_json_body(http)
        name = parse_body(UnloadAdapterBody, content).lora_name
        outcome = await begin(
            http, content, lambda change_id: planner.delete(change_id, name, "delete_adapter", "lora_name")
        )

        async def respond(spool: Spool) -> Response:
            await outcome()
            await pending.wait_until_gone(name)
            return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

        return DeferredResponse(respond)

    return router
