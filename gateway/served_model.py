"""Tells whether the workers run the model that this gateway answers for."""

import asyncio
import logging
import math
import time
from pathlib import Path

from tokenline.errors import StartupError, Unavailable
from tokenline.protocol.messages import StageStatus
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 10
# How long a new request waits for the first reading, which hashes all the weights.
_MAX_WAIT_SECONDS = 2


class ServedModel:
    """They do if one was given the same name. Otherwise this host must have the same files."""

    def __init__(self, settings: Settings) -> None:
        self.name = settings.model_source
        self._settings = settings
        self._workers: list[StageStatus] = []
        # Of the last worker that had this name, and of this host's files. Empty if unknown.
        self._namesake_fingerprint = ""
        self._local_fingerprint = ""
        self._why_unknown = "its files are still being compared with theirs"
        self._reading: asyncio.Task[None] | None = None
        self._read_at = -math.inf
        self._logged_problem = ""

    @property
    def problem(self) -> str:
        """Empty if the workers run this model, or there are none."""
        workers = self._workers
        known = (self._namesake_fingerprint, self._local_fingerprint)
        if not workers or workers[0].files_fingerprint in known:
            return ""
        reason = "the files differ" if self._local_fingerprint else self._why_unknown
        return (
            f"This gateway is for {self.name} and the workers run {workers[0].model}, and {reason}. "
            "Give every stage the same model."
        )

    def observe(self, workers: list[StageStatus]) -> None:
        """Takes the default model's workers."""
        for worker in workers:
            if worker.model == self.name:
                self._namesake_fingerprint = worker.files_fingerprint
        self._workers = workers
        if self.problem and time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_files()

    async def fingerprint(self) -> str:
        """For a new request to carry, since other workers may be there when it runs. Empty if unknown."""
        has_read = self._read_at > -math.inf
        if not has_read and (self.problem or not self._namesake_fingerprint):
            await asyncio.wait([self._read_files()], timeout=_MAX_WAIT_SECONDS)
        if self.problem:
            raise Unavailable(self.problem)
        if self._workers:
            return self._workers[0].files_fingerprint
        return self._namesake_fingerprint or self._local_fingerprint

    def _read_files(self) -> asyncio.Task[None]:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_off_the_loop())
        return self._reading

    async def _read_off_the_loop(self) -> None:
        try:
            self._local_fingerprint = await asyncio.to_thread(_local_fingerprint, self._settings)
        except (StartupError, OSError, ValueError) as error:
            self._local_fingerprint = ""
            self._why_unknown = f"it has no files to compare with theirs ({str(error).rstrip('.')})"
        self._read_at = time.monotonic()
        if self.problem and self.problem != self._logged_problem:
            logger.error("%s", self.problem)
        self._logged_problem = self.problem


def _local_fingerprint(settings: Settings) -> str:
    """Downloads nothing."""
    # Most gateways never get here, and the hub's client is slow to import.
    from huggingface_hub import try_to_load_from_cache

    from tokenline.runtime.fingerprints import tokenizer_fingerprint, weights_fingerprint
    from tokenline.runtime.gguf.source import find_gguf
    from tokenline.runtime.model_files import ModelFiles

    def local_folder(name: str, file: str, revision: str | None = None) -> str:
        if name.startswith(("/", ".", "~")) or Path(name).is_dir():
            return name
        cached = try_to_load_from_cache(name, file, revision=revision)
        if not isinstance(cached, str):
            raise StartupError(f"{name} is neither a folder nor in the hub's cache.")
        return str(Path(cached).parent)

    tokenizer = None
    if settings.tokenizer and settings.tokenizer != settings.model:
        tokenizer = local_folder(settings.tokenizer, "tokenizer.json")
    gguf = find_gguf(settings.model, settings.revision, cached_only=True)
    model = str(gguf.paths()[0]) if gguf else local_folder(settings.model, "config.json", settings.revision)
    files = ModelFiles(model, tokenizer=tokenizer)
    return f"{tokenizer_fingerprint(files)}-{weights_fingerprint(files.weights())}"
