"""Whether a request may have fields that Tokenline does not implement, and the names of those that it had."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tokenline.schemas.limits import MAX_FIELD_NAME_CHARACTERS, MAX_IGNORED_FIELDS

# Anthropic's clients, and the proxies that serve them, put it on any object.
HINTS_ANYWHERE = frozenset({"cache_control"})


@dataclass
class FieldPolicy:
    """One HTTP request's, on another server's dialect. With none, as on native routes, all are refused."""

    accepts_unknown: bool
    # Paths such as `messages[].cache_control`, in the order in which they came.
    ignored: dict[str, None] = field(default_factory=dict)
    # With the kind of object that had each, so that a field of every message is judged once.
    judged: set[tuple[type, str]] = field(default_factory=set)

    def ignore(self, path: str) -> None:
        """Refuses too many, since each new name is compared with every known one."""
        self.ignored[path[:MAX_FIELD_NAME_CHARACTERS]] = None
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


def report_ignored(path: str) -> None:
    """For a hint that a dialect finds by itself, such as one value of a list. Too many go unnamed."""
    policy = current_field_policy.get()
    if policy and len(policy.ignored) < MAX_IGNORED_FIELDS:
        policy.ignore(path)
