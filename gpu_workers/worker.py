"""The engine as the rest of the pipeline sees it: messages in, messages out."""

from collections import defaultdict
from dataclasses import replace

from gpu_workers.engine import Engine
from gpu_workers.lanes import Token
from tokenline.errors import TokenlineError
from tokenline.messages import Abort, Addressed, Assignment, BeamStep, Failed, Message, StepOutput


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
            case Abort(attempt, lane):
                self.engine.remove(attempt, lane)
                self._forget_if_ended(attempt)

    def step(self) -> None:
        result = self.engine.step()
        self.steps += 1
        outputs: defaultdict[str, tuple[list[Token], list[BeamStep]]] = defaultdict(lambda: ([], []))
        for token in result.tokens:
            outputs[self.detokenizers[token.owner]][0].append(token)
        for step in result.beams:
            outputs[self.detokenizers[step.attempt]][1].append(step)
        for detokenizer, (rows, beams) in outputs.items():
            self.outbox.append(
                (detokenizer, replace(StepOutput(*zip(*rows, strict=True)), beams=tuple(beams)))
            )
        for attempt, error in result.failures.items():
            self.outbox.append((self.detokenizers[attempt], Failed(attempt, error.to_record())))
        for attempt in result.ended:
            del self.detokenizers[attempt]

    def _forget_if_ended(self, attempt: str) -> None:
        if attempt not in self.engine.owners:
            self.detokenizers.pop(attempt, None)
