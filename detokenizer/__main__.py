import logging

from detokenizer.output_processor import OutputProcessor
from detokenizer.vocabulary import Vocabulary
from tokenline.errors import Unavailable
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage, run_stage
from tokenline.store.connection import Store

logger = logging.getLogger(__name__)


def serve(stage: Stage) -> None:
    store = Store(stage.settings.required("redis_url"))
    files = ModelFiles(stage.settings.model)
    assembler = OutputProcessor(Vocabulary(files.folder / "tokenizer.json"))
    status = stage.status(tokenizer_fingerprint=files.tokenizer_fingerprint())
    link = BrokerLink(stage, lambda: status, lambda: assembler.streams)
    while True:
        for message in link.receive(wait=True):
            assembler.receive(message)
        if append := assembler.pending():
            try:
                taken = store.run(append)
            except Unavailable as error:
                logger.warning("%s", error)
                taken = [False] * len(append.entries)
            assembler.appended(append, taken)
        for identity, message in assembler.outbox:
            link.send(message, identity)
        assembler.outbox.clear()


run_stage("detokenizer", serve)
