import os
import sys

from tokenline.errors import TokenlineError
from tokenline.protocol.messages import Failed, Tokenize, Tokenized, TokenizerCall, TokenizerResult
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage, run_stage


def serve(stage: Stage) -> None:
    # Transformers loads torch when it can, which here would only cost seconds and 200 MB.
    if not stage.settings.trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tokenizer_workers.input_processor import InputProcessor

    files = ModelFiles(stage.settings.model, stage.settings.trust_remote_code)
    preparer = InputProcessor(files, stage.settings)
    status = stage.status(tokenizer_fingerprint=files.tokenizer_fingerprint())
    link = BrokerLink(stage, lambda: status)
    while True:
        for message in link.receive(wait=True):
            stage.report_progress()
            if isinstance(message, TokenizerCall):
                try:
                    ids, text = preparer.look_up(message.prompt, message.add_special_tokens)
                    spans = preparer.spans(text, message.add_special_tokens) if message.with_spans else ()
                    result = TokenizerResult(message.call, ids, text, spans)
                except TokenlineError as error:
                    result = TokenizerResult(message.call, error=error.to_record())
                link.send(result, message.gateway)
            elif isinstance(message, Tokenize):
                try:
                    job = preparer.prepare(message.request, message.max_sequence_tokens)
                except TokenlineError as error:
                    link.send(Failed(message.attempt, error.to_record()))
                else:
                    link.send(Tokenized(message.attempt, job))


run_stage("tokenizer", serve)
