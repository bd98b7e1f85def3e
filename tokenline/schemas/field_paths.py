"""Where in a body each kind of object is, for naming its fields. A validator is not told."""

from collections.abc import Iterator
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import BaseModel


@cache
def path_prefixes(body_type: type[BaseModel]) -> dict[type[BaseModel], str]:
    """Such as `messages[].` for a message. A kind that can be in several places has an empty one."""
    prefixes: dict[type[BaseModel], str] = {}
    for model, prefix in _models_in(body_type, "", ancestors=()):
        prefixes[model] = prefix if prefixes.get(model, prefix) == prefix else ""
    return prefixes


def _models_in(
    annotation: Any, path: str, ancestors: tuple[type, ...]
) -> Iterator[tuple[type[BaseModel], str]]:
    origin = get_origin(annotation)
    if origin is not None:
        for argument in get_args(annotation):
            yield from _models_in(argument, f"{path}[]" if origin is list else path, ancestors)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel) and annotation not in ancestors:
        prefix = f"{path}." if path else ""
        yield annotation, prefix
        for name, field in annotation.model_fields.items():
            yield from _models_in(field.annotation, prefix + (field.alias or name), (*ancestors, annotation))
