"""The engine as the rest of the pipeline sees it: messages in, messages out."""

from collections import defaultdict

from gpu_workers.engine import Engine, Token
from tokenline.errors import TokenlineError
from tokenline.messages import Abort, Addressed, Assignment, Failed, Message, StepOutput


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.steps = 0
        self.outbox: list[Addressed] = []
        # Of each attempt held.
        self.detokenizers: dict[str, str] = {}

    def receive(self, message: Message) -> None:
        match message:
            case Assignment(attempt) if attempt not in self.detokenizers:
                try:
                    self.engine.add(attempt, message.job, message.unfinished, message.priority)
                except TokenlineError as error:
                    self.outbox.append((message.detokenizer, Failed(attempt, error.to_record())))
                self.detokenizers[attempt] = message.detokenizer
                self._forget_if_ended(attempt)
            case Abort(attempt, choice):
                self.engine.remove(attempt, choice)
                self._forget_if_ended(attempt)

    def step(self) -> None:
        tokens, failures = self.engine.step()
        self.steps += 1
        by_detokenizer: defaultdict[str, list[Token]] = defaultdict(list)
        for token in tokens:
            by_detokenizer[self.detokenizers[token.owner]].append(token)
        for detokenizer, rows in by_detokenizer.items():
            self.outbox.append((detokenizer, StepOutput(*zip(*rows, strict=True))))
        for attempt, error in failures.items():
            self.outbox.append((self.detokenizers.pop(attempt), Failed(attempt, error.to_record())))
        for token in tokens:
            if token.finish_reason:
                self._forget_if_ended(token.owner)

    def _forget_if_ended(self, attempt: str) -> None:
        if attempt not in self.engine.owners:
            self.detokenizers.pop(attempt, None)
