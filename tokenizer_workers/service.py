"""The tokenizer's loop: answers each message in turn, and keeps nothing between them."""

from typing import NoReturn

from tokenizer_workers.input_processor import InputProcessor
from tokenline.errors import TokenlineError
from tokenline.protocol.messages import Failed, Tokenize, Tokenized, TokenizerCall, TokenizerResult
from tokenline.runtime.broker_link import BrokerLink
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage


def serve(stage: Stage) -> NoReturn:
    files = ModelFiles(stage.settings.model, stage.settings.trust_remote_code)
    processor = InputProcessor(files, stage.settings)
    status = stage.status(tokenizer_fingerprint=files.tokenizer_fingerprint())
    link = BrokerLink(stage, lambda: status)
    while True:
        for message in link.receive(wait=True):
            stage.report_progress()
            if isinstance(message, Tokenize):
                link.send(_tokenize_request(processor, message))
            elif isinstance(message, TokenizerCall):
                link.send(_answer_call(processor, message), message.gateway)


def _tokenize_request(processor: InputProcessor, message: Tokenize) -> Tokenized | Failed:
    try:
        job = processor.process_request(message.request, message.max_sequence_tokens)
    except TokenlineError as error:
        return Failed(message.attempt, error.to_record())
    return Tokenized(message.attempt, job)


def _answer_call(processor: InputProcessor, call: TokenizerCall) -> TokenizerResult:
    try:
        token_ids, text = processor.token_ids_and_text(call.prompt, call.add_special_tokens)
        spans = processor.token_spans(text, call.add_special_tokens) if call.with_spans else ()
    except TokenlineError as error:
        return TokenizerResult(call.call_id, error=error.to_record())
    return TokenizerResult(call.call_id, token_ids, text, spans)
