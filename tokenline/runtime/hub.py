"""Downloads from the Hugging Face hub, with errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tokenline.errors import StartupError

_NOT_FOUND_STATUSES = (401, 403, 404)


def snapshot(
    name: str, patterns: list[str], revision: str | None = None, local_files_only: bool = False
) -> Path:
    folder = snapshot_download(
        name,
        revision=revision,
        allow_patterns=patterns,
        local_files_only=local_files_only,
        tqdm_class=_NoProgress,
    )
    return Path(folder)


@contextmanager
def hub_errors(what: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        response = getattr(error, "response", None) or getattr(cause, "response", None)
        is_not_found = getattr(response, "status_code", 0) in _NOT_FOUND_STATUSES
        if isinstance(error, errors.GatedRepoError):
            problem = "it is gated. Accept its terms on the hub and set HF_TOKEN."
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            problem = "the hub lists a file of it that it does not have."
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"it has no revision {revision}."
        elif isinstance(error, errors.HFValidationError) or is_not_found:
            absent = f"hub name, or no revision {revision}" if revision else "folder or hub name"
            problem = f"no such {absent}. Check the spelling, or set HF_TOKEN if it is private."
        else:
            problem = (str(cause).strip() or repr(cause)).splitlines()[0]
        raise StartupError(f"Cannot get {what}: {problem}") from error


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
