"""Tells Redis's refusals, which can pass, from errors in the script, which will not."""

import re

AT_MAXMEMORY = "Redis is at its maxmemory"
READ_ONLY = "Redis is a read-only replica"
NOT_PERMITTED = "Redis's user needs the permissions `~tokenline:* &tokenline:* +@all`"
UNAVAILABLE = "Redis is unavailable"

# Inside a script, and in some versions, an error has no code of its own, so these are found in its text.
_REFUSALS = {
    READ_ONLY: re.compile(r"READONLY|read only replica|MASTERDOWN|Link with MASTER is down"),
    "Redis cannot write to its disk": re.compile(r"MISCONF"),
    AT_MAXMEMORY: re.compile(r"\bOOM\b|> 'maxmemory'"),
    NOT_PERMITTED: re.compile(r"NOPERM|ACL failure|[Nn]o permissions|executing the script can't"),
    UNAVAILABLE: re.compile(r"\b(BUSY|LOADING|NOREPLICAS|NOSCRIPT)\b|No matching script|Script killed"),
}


def refusal_in(error_reply: str) -> str | None:
    """A summary of why Redis refused, if it did."""
    return next((summary for summary, pattern in _REFUSALS.items() if pattern.search(error_reply)), None)


def summary_of(message: str) -> str:
    """An outage's message is a summary, a colon and a cause. Only the cause has addresses."""
    return message.partition(": ")[0]
