"""Reads one object from inside a body, for those whose model depends on their `type`."""

from typing import Any

from tokenline.errors import InvalidRequest
from tokenline.schemas.reading import Parsed, parse_body


def parse_at(path: str, model: type[Parsed], content: dict[str, Any]) -> Parsed:
    """An error names the field by its whole path."""
    try:
        return parse_body(model, content)
    except InvalidRequest as error:
        if error.param is None:
            raise InvalidRequest(error.message.replace("The body", f"`{path}`", 1), path) from None
        message = error.message.replace(f"`{error.param}", f"`{path}.{error.param}", 1)
        raise type(error)(message, f"{path}.{error.param}") from None
