"""The detokenizer's loop: messages in, one append to Redis for each batch of them, messages out."""

import logging
from dataclasses import replace
from typing import NoReturn

from detokenizer.output_processor import OutputProcessor
from detokenizer.vocabulary import Vocabulary
from tokenline.errors import TokenlineError
from tokenline.protocol.messages import Welcome
from tokenline.protocol.models import TextModelStatus
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_snapshots import own_files
from tokenline.runtime.stage import Stage
from tokenline.runtime.text_models import TextModels
from tokenline.store.connection import Store, check_permissions
from tokenline.store.failures import summary_of
from tokenline.store.operations import Operation, Probe, Result

logger = logging.getLogger(__name__)


def serve(stage: Stage) -> NoReturn:
    check_permissions(stage.settings.required("redis_url"))
    DetokenizerService(stage).run()


def _load_vocabulary(files: ModelFiles) -> Vocabulary:
    return Vocabulary(files.tokenizer_folder / "tokenizer.json")


class DetokenizerService:
    def __init__(self, stage: Stage) -> None:
        self._store = Store(stage.settings.required("redis_url"))
        files = own_files(replace(stage.settings, trust_remote_code=False))
        self._models = TextModels(
            stage.settings,
            _load_vocabulary(files) if files else None,
            lambda files, _: _load_vocabulary(files),
        )
        self._processor = OutputProcessor(self._models.loaded)
        self._status = stage.status(tokenizer_fingerprint=tokenizer_fingerprint(files) if files else "")
        self._link = BrokerLink(stage, lambda: self._status, lambda: self._processor.attempts)

    def run(self) -> NoReturn:
        processor = self._processor
        while True:
            for message in self._link.receive(wait=not processor.has_work):
                if isinstance(message, Welcome):
                    self._follow(message)
                processor.receive(message)
            if append := processor.take_append():
                processor.on_append_result(append, self._write(append) or [False] * len(append.entries))
            elif self._status.store_error:
                # The broker sends no work until a write has succeeded.
                self._write(Probe())
            for identity, message in processor.outbox:
                self._link.send(message, identity)
            processor.outbox.clear()

    def _follow(self, welcome: Welcome) -> None:
        models = self._models
        models.follow(welcome.text_models)
        statuses = {model_id: TextModelStatus() for model_id in models.loaded if model_id}
        statuses |= {model_id: TextModelStatus(error=error) for model_id, error in models.errors.items()}
        self._status = replace(self._status, text_models=statuses)

    def _write(self, operation: Operation[Result]) -> Result | None:
        try:
            result = self._store.run(operation)
        except TokenlineError as error:
            if summary_of(error.message) != self._status.store_error:
                logger.warning("%s", error)
                self._status = replace(self._status, store_error=summary_of(error.message))
            return None
        if self._status.store_error:
            self._status = replace(self._status, store_error="")
        return result
