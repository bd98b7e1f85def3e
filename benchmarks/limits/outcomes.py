"""How a case turned out, and how it should have."""

from dataclasses import dataclass
from typing import Any

# Outcomes are HTTP statuses as the native API gives them, and this one for an error after acceptance.
FAILED = 0
ENDED = 200


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    request_id: str = ""

    def __str__(self) -> str:
        return _describe(self.status)


@dataclass(frozen=True)
class Expected:
    statuses: tuple[int, ...]
    # What the error's message must have, so that a refusal for another reason does not pass.
    mentions: str = ""

    def is_met_by(self, outcome: Outcome) -> bool:
        return outcome.status in self.statuses and self.mentions in outcome.message.replace(",", "")

    def __str__(self) -> str:
        statuses = " or ".join(map(_describe, self.statuses))
        return f"{statuses}, naming {self.mentions}" if self.mentions else statuses


ENDS = Expected((ENDED,))


def error_message(body: dict[str, Any]) -> str | None:
    """From an error of any dialect; None for any other body."""
    error = body.get("response", body).get("error")
    return error["message"] if isinstance(error, dict) else error


def _describe(status: int) -> str:
    if status in (FAILED, ENDED):
        return "ended" if status == ENDED else "failed"
    return f"refused {status}" if status < 500 else f"failed {status}"
