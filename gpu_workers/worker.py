"""The engine as the rest of the pipeline sees it: messages in, messages out."""

from collections import defaultdict

from gpu_workers.engine.engine import Engine
from gpu_workers.engine.outputs import EngineOutput, OutputToken
from tokenline.errors import TokenlineError
from tokenline.protocol.messages import (
    Abort,
    Addressed,
    Assignment,
    BeamStep,
    Failed,
    Message,
    StepOutput,
    Throttle,
    Welcome,
)
from tokenline.protocol.token_ids import unpack_token_ids


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        # Those that ran the model.
        self.steps = 0
        # It has work, but can do none of it until a message comes.
        self.is_blocked = False
        self.outbox: list[Addressed] = []
        # For each attempt that the engine has, the detokenizer that its tokens go to.
        self.detokenizers: dict[str, str] = {}
        # Attempts that may be throttled.
        self._throttled: set[str] = set()

    @property
    def has_work(self) -> bool:
        return bool(self.detokenizers)

    @property
    def progress(self) -> dict[str, int]:
        """As a heartbeat reports it."""
        return self.engine.progress

    def receive(self, message: Message) -> None:
        self.is_blocked = False
        match message:
            case Assignment(attempt) if attempt not in self.detokenizers:
                unfinished = {index: unpack_token_ids(packed) for index, packed in message.unfinished.items()}
                try:
                    self.engine.add(attempt, message.job, unfinished, message.priority, message.background)
                except TokenlineError as error:
                    self.outbox.append((message.detokenizer, Failed(attempt, error.to_record())))
                self.detokenizers[attempt] = message.detokenizer
                self._forget_if_ended(attempt)
            case Abort(attempt, seq_group):
                self.engine.abort(attempt, seq_group)
                self._forget_if_ended(attempt)
            case Throttle(attempt, throttled) if attempt in self.detokenizers:
                self.engine.set_throttled(attempt, throttled)
                self._throttled.add(attempt)
            case Welcome():
                while self._throttled:
                    self.engine.set_throttled(self._throttled.pop(), False)

    def step(self) -> None:
        output = self.engine.step()
        self.steps += output.ran_model
        self.is_blocked = output.is_blocked
        self.send_tokens(output)
        for attempt, error in output.failures.items():
            self.outbox.append((self.detokenizers[attempt], Failed(attempt, error.to_record())))
        for attempt in output.ended:
            del self.detokenizers[attempt]

    def send_tokens(self, output: EngineOutput) -> None:
        """In one message for each detokenizer."""
        tokens: defaultdict[str, list[OutputToken]] = defaultdict(list)
        beam_steps: defaultdict[str, list[BeamStep]] = defaultdict(list)
        for token in output.tokens:
            tokens[self.detokenizers[token.attempt]].append(token)
        for beam_step in output.beam_steps:
            beam_steps[self.detokenizers[beam_step.attempt]].append(beam_step)
        cached_tokens: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for attempt, count in output.cached_tokens.items():
            cached_tokens[self.detokenizers[attempt]][attempt] = count
        for detokenizer in tokens | beam_steps | cached_tokens:
            step = _step_output(tokens[detokenizer], beam_steps[detokenizer], cached_tokens[detokenizer])
            self.outbox.append((detokenizer, step))

    def _forget_if_ended(self, attempt: str) -> None:
        if attempt not in self.engine.attempts:
            self.detokenizers.pop(attempt, None)


def _step_output(
    tokens: list[OutputToken], beam_steps: list[BeamStep], cached_tokens: dict[str, int]
) -> StepOutput:
    return StepOutput(
        attempts=tuple([token.attempt for token in tokens]),
        seq_groups=tuple([token.seq_group for token in tokens]),
        positions=tuple([token.position for token in tokens]),
        token_ids=tuple([token.token_id for token in tokens]),
        logprobs=tuple([token.logprob for token in tokens]),
        top_logprobs=tuple([tuple(token.top_logprobs) for token in tokens]),
        finish_reasons=tuple([token.finish_reason for token in tokens]),
        ranks=tuple([token.rank for token in tokens]),
        beams=tuple(beam_steps),
        cached_tokens=cached_tokens,
    )
