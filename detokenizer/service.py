"""The detokenizer's loop: messages in, one append to Redis for each batch of them, messages out."""

import logging
from typing import NoReturn

from detokenizer.output_processor import OutputProcessor
from detokenizer.vocabulary import Vocabulary
from tokenline.errors import Unavailable
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage
from tokenline.store.connection import Store
from tokenline.store.operations import Append

logger = logging.getLogger(__name__)


def serve(stage: Stage) -> NoReturn:
    store = Store(stage.settings.required("redis_url"))
    files = ModelFiles(stage.settings.model)
    processor = OutputProcessor(Vocabulary(files.folder / "tokenizer.json"))
    status = stage.status(tokenizer_fingerprint=files.tokenizer_fingerprint())
    link = BrokerLink(stage, lambda: status, lambda: processor.attempts)
    while True:
        for message in link.receive(wait=True):
            processor.receive(message)
        if append := processor.take_append():
            processor.on_append_result(append, _run_append(store, append))
        for identity, message in processor.outbox:
            link.send(message, identity)
        processor.outbox.clear()


def _run_append(store: Store, append: Append) -> list[bool]:
    try:
        return store.run(append)
    except Unavailable as error:
        logger.warning("%s", error)
        return [False] * len(append.entries)
