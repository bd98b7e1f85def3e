"""The detokenizer's loop: messages in, one append to Redis for each batch of them, messages out."""

import logging
from dataclasses import replace
from typing import NoReturn

from detokenizer.output_processor import OutputProcessor
from detokenizer.vocabulary import Vocabulary
from tokenline.errors import TokenlineError
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage
from tokenline.store.connection import Store, check_permissions
from tokenline.store.failures import summary_of
from tokenline.store.operations import Operation, Probe, Result

logger = logging.getLogger(__name__)


def serve(stage: Stage) -> NoReturn:
    check_permissions(stage.settings.required("redis_url"))
    DetokenizerService(stage).run()


class DetokenizerService:
    def __init__(self, stage: Stage) -> None:
        self._store = Store(stage.settings.required("redis_url"))
        files = ModelFiles.of(replace(stage.settings, trust_remote_code=False))
        self._processor = OutputProcessor(Vocabulary(files.tokenizer_folder / "tokenizer.json"))
        self._status = stage.status(tokenizer_fingerprint=tokenizer_fingerprint(files))
        self._link = BrokerLink(stage, lambda: self._status, lambda: self._processor.attempts)

    def run(self) -> NoReturn:
        processor = self._processor
        while True:
            for message in self._link.receive(wait=not processor.has_work):
                processor.receive(message)
            if append := processor.take_append():
                processor.on_append_result(append, self._write(append) or [False] * len(append.entries))
            elif self._status.store_error:
                # The broker sends no work until a write has succeeded.
                self._write(Probe())
            for identity, message in processor.outbox:
                self._link.send(message, identity)
            processor.outbox.clear()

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
