"""The tokenizer's loop: carries messages to the task runner, and its answers back out."""

from dataclasses import replace
from datetime import date
from typing import NoReturn

from tokenizer_workers.input_processor import InputProcessor
from tokenizer_workers.task_runner import TaskRunner
from tokenizer_workers.tokenizer_link import TokenizerLink
from tokenline.protocol.messages import Abort, Tokenize, TokenizerCall
from tokenline.runtime.fingerprints import TemplateFingerprint, tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.stage import Stage


def serve(stage: Stage) -> NoReturn:
    files = ModelFiles.of(stage.settings)
    processor = InputProcessor(files, stage.settings)
    runner = TaskRunner(processor, stage.settings.stall_timeout)
    status = stage.status(tokenizer_fingerprint=tokenizer_fingerprint(files))
    template = TemplateFingerprint(files, stage.settings)
    link = TokenizerLink(
        stage, lambda: replace(status, template_fingerprint=template.on(date.today())), runner.held_attempts
    )
    # Not at once, since a start-up that fails is to print only its cause.
    has_logged_choices = False
    while True:
        for message in link.receive(runner.output_fds()):
            stage.report_progress()
            if isinstance(message, Tokenize | TokenizerCall):
                if not has_logged_choices:
                    processor.log_template_choices()
                    has_logged_choices = True
                runner.submit(message)
                _flush_outbox(runner, link)
            elif isinstance(message, Abort):
                runner.abort(message.attempt)
        runner.advance()
        _flush_outbox(runner, link)


def _flush_outbox(runner: TaskRunner, link: TokenizerLink) -> None:
    for address, payload in runner.outbox:
        link.send_encoded(payload, address)
    runner.outbox.clear()
