"""Reads one object from inside a body, for those whose model depends on their `type`."""

import re
from typing import Any

from tokenline.errors import InvalidRequest
from tokenline.schemas.field_policy import current_field_policy
from tokenline.schemas.reading import Parsed, parse_body


def parse_at(path: str, model: type[Parsed], content: dict[str, Any]) -> Parsed:
    """A field that is refused or ignored is named by its whole path."""
    policy = current_field_policy.get()
    ignored = policy.ignored if policy else {}
    num_ignored = len(ignored)
    try:
        parsed = parse_body(model, content)
    except InvalidRequest as error:
        if error.param is None:
            raise InvalidRequest(error.message.replace("The body", f"`{path}`", 1), path) from None
        message = error.message.replace(f"`{error.param}", f"`{path}.{error.param}", 1)
        raise type(error)(message, f"{path}.{error.param}") from None
    for name in list(ignored)[num_ignored:]:
        del ignored[name]
        ignored[re.sub(r"\d+", "", path) + "." + name] = None
    return parsed
