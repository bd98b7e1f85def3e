"""Names the fields that a request sent and Tokenline ignored: in a header, and once in the log."""

import logging
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenline.schemas.field_policy import FieldPolicy, field_policy
from tokenline.schemas.limits import MAX_FIELD_NAME_CHARACTERS

logger = logging.getLogger(__name__)

IGNORED_HEADER = "x-tokenline-ignored"
# Clients choose the names.
_MAX_LOGGED_NAMES = 1000


class IgnoredFieldsMiddleware:
    def __init__(self, app: ASGIApp, strict_fields: bool) -> None:
        self._app = app
        self._strict_fields = strict_fields
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        policy = FieldPolicy(accepts_unknown=not self._strict_fields)

        async def send_with_header(message: Message) -> None:
            if message["type"] == "http.response.start" and policy.ignored and message["status"] < 400:
                names = [
                    quote(name, safe="[]", errors="replace")[:MAX_FIELD_NAME_CHARACTERS]
                    for name in policy.ignored
                ]
                message["headers"] = [
                    *message["headers"],
                    (IGNORED_HEADER.encode(), ", ".join(names).encode()),
                ]
                self._log_new(names)
            await send(message)

        with field_policy(policy):
            await self._app(scope, receive, send_with_header)

    def _log_new(self, names: list[str]) -> None:
        for name in names:
            if name not in self._logged and len(self._logged) < _MAX_LOGGED_NAMES:
                self._logged.add(name)
                logger.warning("A request's `%s` was ignored. This is logged once for each field.", name)
