"""The tokenizer's loop: carries messages to the task runner, and its answers back out."""

from datetime import date
from typing import NoReturn

from tokenizer_workers.input_processor import InputProcessor
from tokenizer_workers.task_runner import TaskRunner
from tokenizer_workers.tokenizer_link import TokenizerLink
from tokenline.protocol.messages import Abort, StageStatus, Tokenize, TokenizerCall, Welcome
from tokenline.protocol.models import TextModelStatus
from tokenline.runtime.fingerprints import TemplateFingerprint, tokenizer_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.model_snapshots import own_files
from tokenline.runtime.settings import Settings
from tokenline.runtime.stage import Stage
from tokenline.runtime.text_models import TextModels


class _Model:
    def __init__(self, files: ModelFiles, settings: Settings) -> None:
        self.processor = InputProcessor(files, settings)
        self.template = TemplateFingerprint(files, settings)


def serve(stage: Stage) -> NoReturn:
    files = own_files(stage.settings)
    own, fingerprint = (_Model(files, stage.settings), tokenizer_fingerprint(files)) if files else (None, "")
    models = TextModels(stage.settings, own, _Model)

    def processor_for(model_id: str) -> InputProcessor | None:
        return models.loaded[model_id].processor if model_id in models.loaded else None

    def status() -> StageStatus:
        today = date.today()
        statuses = {name: TextModelStatus(model.template.on(today)) for name, model in models.loaded.items()}
        statuses |= {name: TextModelStatus(error=error) for name, error in models.errors.items()}
        template = statuses.pop("", TextModelStatus()).template_fingerprint
        return stage.status(
            tokenizer_fingerprint=fingerprint, template_fingerprint=template, text_models=statuses
        )

    runner = TaskRunner(processor_for, stage.settings.stall_timeout)
    link = TokenizerLink(stage, status, runner.held_attempts)
    # Not at once, since a start-up that fails is to print only its cause.
    has_logged_choices = False
    while True:
        for message in link.receive(runner.output_fds()):
            stage.report_progress()
            if isinstance(message, Tokenize | TokenizerCall):
                if own and not has_logged_choices:
                    own.processor.log_template_choices()
                    has_logged_choices = True
                runner.submit(message)
                _flush_outbox(runner, link)
            elif isinstance(message, Abort):
                runner.abort(message.attempt)
            elif isinstance(message, Welcome):
                models.follow(message.text_models)
        runner.advance()
        _flush_outbox(runner, link)


def _flush_outbox(runner: TaskRunner, link: TokenizerLink) -> None:
    for address, payload in runner.outbox:
        link.send_encoded(payload, address)
    runner.outbox.clear()
