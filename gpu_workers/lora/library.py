"""Gets an adapter from its copy or its source, and checks it against the model. All of this blocks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gpu_workers.distributed.group import GroupBroken
from gpu_workers.layers.lora import LoraTargets
from gpu_workers.lora.content import AdapterContent
from gpu_workers.lora.matching import match_modules
from gpu_workers.lora.peft_reader import read_adapter
from gpu_workers.lora.store import AdapterStore
from tokenline.errors import ModelChanged, ModelLoadFailed
from tokenline.protocol.models import Adapter

logger = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 2000


@dataclass(frozen=True)
class AdapterLibrary:
    store: AdapterStore
    backend: str
    # None on a back end that runs no adapters.
    targets: LoraTargets | None
    max_rank: int

    def fetch(self, adapter: Adapter) -> AdapterContent:
        """Raises ModelChanged if the content with its id is gone, and otherwise only ModelLoadFailed."""
        with naming_errors(adapter):
            if self.targets is None:
                raise ModelLoadFailed(
                    f"the {self.backend} back end does not run LoRA adapters. Tokenline's own kernels do, "
                    "for the families that they have."
                )
            copy = self.store.get(adapter.id)
            content = copy or _read_source(adapter)
            match_modules(content.weights(), self.targets, self.max_rank)
            if not copy:
                self.store.put(content)
            return content


@contextmanager
def naming_errors(adapter: Adapter) -> Iterator[None]:
    """Whatever is wrong with an adapter fails only those who asked for it."""
    try:
        yield
    except GroupBroken:
        raise
    except ModelChanged as error:
        raise ModelChanged(_sendable(error.message)) from error
    except Exception as error:
        if not isinstance(error, ModelLoadFailed | OSError):
            logger.exception("Cannot load the adapter %s", adapter.source)
        problem = str(error) or repr(error)
        raise ModelLoadFailed(_sendable(f"Cannot load the adapter {adapter.source}: {problem}")) from error


def _sendable(message: str) -> str:
    """It may quote a name from the files, and JSON can spell text that UTF-8 cannot."""
    return message.partition("\n")[0][:_MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()


def _read_source(adapter: Adapter) -> AdapterContent:
    gone = f"This worker has no copy of the adapter {adapter.id}, and {adapter.source}"
    try:
        content = AdapterContent.of(read_adapter(adapter.source, adapter.revision))
    except (ModelLoadFailed, OSError) as error:
        if adapter.id:
            raise ModelChanged(f"{gone} cannot be read: {error}") from error
        raise
    if adapter.id and content.id != adapter.id:
        raise ModelChanged(f"{gone} has changed.")
    return content
