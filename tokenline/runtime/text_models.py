"""The models that a tokenizer or a detokenizer has loaded beside its own, as the broker asks."""

import logging
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from tokenline.errors import TokenlineError
from tokenline.protocol.models import TextModel
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_options import TEMPLATE_TEXT, settings_for
from tokenline.runtime.model_snapshots import small_files
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

_RETRY_SECONDS = 10
# A new broker may not ask for a model until its workers have joined again.
_LINGER_SECONDS = 60


class TextModels(Generic[Loaded]):
    """Loading may need the network, so it is done on a thread, one model at a time."""

    def __init__(
        self, settings: Settings, own: Loaded | None, load: Callable[[ModelFiles, Settings], Loaded]
    ) -> None:
        # By id, which is empty for the stage's own.
        self.loaded: dict[str, Loaded] = {} if own is None else {"": own}
        self.errors: dict[str, str] = {}
        self._settings = settings
        self._load = load
        self._thread = ThreadPoolExecutor(1, "text models")
        self._loading: tuple[TextModel, Future[Loaded]] | None = None
        self._wanted_at: dict[str, float] = {}
        self._failed: dict[str, tuple[TextModel, float]] = {}

    def follow(self, wanted: tuple[TextModel, ...] | None) -> None:
        """Call with each Welcome."""
        if wanted is None:
            return
        now = time.monotonic()
        self._collect(now)
        by_id = {model.id: model for model in wanted}
        self._wanted_at |= dict.fromkeys(by_id, now)
        for model_id in [name for name, at in self._wanted_at.items() if now - at > _LINGER_SECONDS]:
            del self._wanted_at[model_id]
            self.loaded.pop(model_id, None)
        for model_id, (model, _) in list(self._failed.items()):
            # Another source with the same files has yet to fail.
            if by_id.get(model_id) != model:
                del self._failed[model_id], self.errors[model_id]
        for model in wanted:
            is_due = model.id not in self._failed or now - self._failed[model.id][1] > _RETRY_SECONDS
            if model.id not in self.loaded and is_due and self._loading is None:
                self._loading = model, self._thread.submit(self._read, model)

    def _read(self, model: TextModel) -> Loaded:
        settings = settings_for(model.model, self._settings)
        files = small_files(settings, model.tokenizer_fingerprint)
        if not (template := model.model.options.get(TEMPLATE_TEXT)):
            return self._load(files, settings)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / Path(model.model.options["chat_template"]).name
            path.write_bytes(template.encode())
            return self._load(files, replace(settings, chat_template=path))

    def _collect(self, now: float) -> None:
        if not (self._loading and self._loading[1].done()):
            return
        (model, result), self._loading = self._loading, None
        self._wanted_at[model.id] = now
        if (error := result.exception()) is None:
            self.loaded[model.id] = result.result()
            self._failed.pop(model.id, None)
            self.errors.pop(model.id, None)
            return
        message = str(error) if isinstance(error, TokenlineError) else f"{type(error).__name__}: {error}"
        if message != self.errors.get(model.id):
            logger.error("Cannot load %s: %s", model.model.source, message)
        self._failed[model.id], self.errors[model.id] = (model, now), message
