"""What rank 0 does for adapters apart from running them: it checks them, and keeps their copies."""

import logging
import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from dataclasses import replace

from gpu_workers.lora.library import AdapterLibrary
from tokenline.errors import StartupError, TokenlineError
from tokenline.protocol.messages import AdapterChecked, CheckAdapter, KeepAdapters, Message
from tokenline.protocol.models import Adapter
from tokenline.runtime.lora_modules import parse_lora_modules
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

_NUM_CHECKERS = 4
# An answer may be lost. The repeated question then gets the same one, whatever the source has become.
_MAX_KEPT_ANSWERS = 256
_UPKEEP_SECONDS = 60.0
_WAIT_SECONDS = 0.005


class AdapterService:
    """Only the constructor blocks."""

    def __init__(
        self, library: AdapterLibrary, settings: Settings, pinned_ids: Mapping[str, str] | None = None
    ) -> None:
        """`pinned_ids` are what `--lora-modules` had before a restart."""
        self._library = library
        self.static_adapters = _check_lora_modules(library, settings, pinned_ids or {})
        self._checkers = futures.ThreadPoolExecutor(_NUM_CHECKERS, "adapter-check")
        self._keeper = futures.ThreadPoolExecutor(1, "adapter-keep")
        self._checks: dict[str, futures.Future[AdapterChecked]] = {}
        self._answers: dict[str, AdapterChecked] = {}
        self._unsent: list[AdapterChecked] = []
        self._named_ids: tuple[str, ...] = ()
        self._upkeep: futures.Future[None] | None = None
        # Not at once: after a long stop, the broker must first say which copies still have a name.
        self._upkeep_at = time.monotonic() + _UPKEEP_SECONDS

    @property
    def is_busy(self) -> bool:
        return bool(self._checks)

    def receive(self, message: Message) -> None:
        match message:
            case CheckAdapter(check_id) if check_id in self._answers:
                self._unsent.append(self._answers[check_id])
            case CheckAdapter(check_id) if check_id not in self._checks:
                self._checks[check_id] = self._checkers.submit(self._check, message)
            case KeepAdapters(adapter_ids):
                self._named_ids, self._upkeep_at = adapter_ids, 0.0

    def poll(self, ids_in_use: Iterable[str]) -> list[AdapterChecked]:
        """The answers that are due to the broker."""
        if time.monotonic() >= self._upkeep_at and (self._upkeep is None or self._upkeep.done()):
            self._upkeep_at = time.monotonic() + _UPKEEP_SECONDS
            static_ids = [adapter.id for adapter in self.static_adapters.values()]
            self._upkeep = self._keeper.submit(self._keep_only, {*self._named_ids, *static_ids, *ids_in_use})
        for check_id in [check_id for check_id, task in self._checks.items() if task.done()]:
            self._answers[check_id] = answer = self._checks.pop(check_id).result()
            self._unsent.append(answer)
            if len(self._answers) > _MAX_KEPT_ANSWERS:
                del self._answers[next(iter(self._answers))]
        answers, self._unsent = self._unsent, []
        return answers

    def wait(self) -> None:
        """For a moment, or until a check has ended."""
        futures.wait(self._checks.values(), _WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _check(self, message: CheckAdapter) -> AdapterChecked:
        try:
            return AdapterChecked(message.check_id, self._library.fetch(message.adapter).id)
        except TokenlineError as error:
            return AdapterChecked(message.check_id, error=error.to_record())

    def _keep_only(self, adapter_ids: set[str]) -> None:
        self._library.store.keep(adapter_ids)
        self._library.store.remove_expired()


def _check_lora_modules(
    library: AdapterLibrary, settings: Settings, pinned_ids: Mapping[str, str]
) -> dict[str, Adapter]:
    adapters = {}
    for name, adapter, base_model_name in parse_lora_modules(settings.lora_modules or ""):
        if name in settings.model_names:
            raise StartupError(f"--lora-modules {name}: that is the model's own name.")
        if base_model_name not in (None, settings.model, *settings.model_names):
            logger.warning(
                "--lora-modules %s has the `base_model_name` %s, and is served on %s.",
                name,
                base_model_name,
                settings.model_name,
            )
        try:
            adapters[name] = replace(
                adapter, id=library.fetch(replace(adapter, id=pinned_ids.get(name, ""))).id
            )
        except TokenlineError as error:
            if name not in pinned_ids:
                raise StartupError(f"--lora-modules {name}: {error.message}") from error
            # It has neither a copy nor its source, and must not take its model down.
            logger.warning("--lora-modules %s is left out: %s", name, error.message)
    return adapters
