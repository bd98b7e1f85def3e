"""Decides which fields that Tokenline does not implement are accepted, and keeps their names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from difflib import get_close_matches

from tokenline.schemas.limits import MAX_IGNORED_FIELDS

# `temprature` scores 0.95 against `temperature`, and `top_a` 0.8 against `top_p`.
_NEAR_MISS_SIMILARITY = 0.85
_MAX_NAME_CHARACTERS = 64


@dataclass
class FieldPolicy:
    """One HTTP request's, on another server's dialect. With none, as on native routes, all are refused."""

    accepts_unknown: bool
    # In the order in which they came.
    ignored: dict[str, None] = field(default_factory=dict)

    def ignore(self, name: str) -> None:
        self.ignored[name[:_MAX_NAME_CHARACTERS]] = None
        if len(self.ignored) > MAX_IGNORED_FIELDS:
            raise ValueError(f"The request has more than {MAX_IGNORED_FIELDS} fields that are not known")


current_field_policy: ContextVar[FieldPolicy | None] = ContextVar("current_field_policy", default=None)


@contextmanager
def field_policy(policy: FieldPolicy | None) -> Iterator[None]:
    token = current_field_policy.set(policy)
    try:
        yield
    finally:
        current_field_policy.reset(token)


def report_ignored(name: str) -> None:
    """For a hint that a dialect finds by itself, such as one value of a list."""
    if policy := current_field_policy.get():
        policy.ignored[name[:_MAX_NAME_CHARACTERS]] = None


def near_miss(name: str, known_names: Collection[str]) -> str | None:
    """The known name that this is probably a misspelling of."""
    matches = get_close_matches(name[:_MAX_NAME_CHARACTERS].lower(), known_names, 1, _NEAR_MISS_SIMILARITY)
    return matches[0] if matches else None
