"""Turns the logs of a call's rows into responses, by the habits of the model that was named."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.api.kserve.inputs import Call, Row
from gateway.api.kserve.tensors import Tensor
from gateway.streaming.delivery import raise_if_failed
from tokenline.protocol.events import Event


class Hypothesis(NamedTuple):
    ids: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[float, ...] = ()
    total: float = 0.0

    def extended(self, token: int, text: str, logprob: float) -> "Hypothesis":
        return Hypothesis(
            (*self.ids, token), self.text + text, (*self.logprobs, logprob), self.total + logprob
        )


@dataclass
class Reply:
    tensors: list[Tensor]
    final: bool
    warnings: list[str] = field(default_factory=list)


class RowLog:
    def __init__(self, row: Row) -> None:
        self.row = row
        self.warnings = list(row.warnings)
        self.choices = [Hypothesis()] * row.request.sampling.n
        self.done = False
        # For streams: how the row stood at each step that is yet to be sent.
        self.steps: deque[list[Hypothesis]] = deque()
        self._has_beams = row.request.sampling.beam_width > 1
        self._live = [Hypothesis()]
        self._unfinished = set(range(len(self.choices)))

    def take(self, event: Event) -> None:
        if event["type"] == "accepted" and event["max_tokens"] != self.row.request.max_tokens:
            self.warnings.append(f"The output length is capped at the {event['max_tokens']} tokens that fit.")
        elif event["type"] == "beams":
            parents = [self._live[beam["parent"]] for beam in event["beams"]]
            self._live = [
                parent.extended(beam["token_id"], beam["text"], beam["score"] - parent.total)
                for parent, beam in zip(parents, event["beams"], strict=True)
            ]
            self.steps.append(self._live[: len(self.choices)])
        elif event["type"] == "token":
            self._token(event)
        elif event["type"] == "error":
            raise_if_failed(event)
        elif event["type"] == "done":
            self.done = True
            if self._has_beams and event["state"] == "cancelled":
                self.choices = self._live[: len(self.choices)]
            self.steps.append(list(self.choices))

    def _token(self, event: Event) -> None:
        index = event["choice"]
        # The end token is never part of the output.
        if not isinstance(event.get("stop_reason"), int):
            self.choices[index] = self.choices[index].extended(
                event["token_id"], event["text"], event["logprob"]
            )
        if "finish_reason" in event:
            self._unfinished.discard(index)
        # The last step waits for `done`, since the final response must be one that has data.
        if not self._has_beams and self._unfinished and index >= max(self._unfinished):
            self.steps.append(list(self.choices))

    def news(self, now: list[Hypothesis], before: list[Hypothesis]) -> list[Hypothesis]:
        """Beams can change their earlier tokens, so they are always sent whole."""
        if self._has_beams:
            return now
        return [
            Hypothesis(
                new.ids[len(old.ids) :], new.text[len(old.text) :], new.logprobs[len(old.ids) :], new.total
            )
            for new, old in zip(now, before, strict=True)
        ]


class Responder:
    """`many` says whether the transport can carry more than one response."""

    def __init__(self, call: Call, rows: list[Row], many: bool) -> None:
        self._call = call
        self._logs = [RowLog(row) for row in rows]
        self._cumulative = call.model.kind == "fastertransformer"
        self._streams = many and (self._cumulative or any(row.streams for row in rows))
        self._sent = [list(log.choices) for log in self._logs]

    @property
    def done(self) -> bool:
        return all(log.done for log in self._logs)

    def take(self, index: int, event: Event) -> list[Reply]:
        log, replies = self._logs[index], []
        log.take(event)
        if not self._streams:
            log.steps.clear()
            return (
                [self._reply({i: log.choices for i, log in enumerate(self._logs)}, True)] if self.done else []
            )
        if self._cumulative:
            while any(log.steps for log in self._logs) and all(log.steps or log.done for log in self._logs):
                self._sent = [
                    log.steps.popleft() if log.steps else sent
                    for log, sent in zip(self._logs, self._sent, strict=True)
                ]
                replies.append(self._reply(dict(enumerate(self._sent)), True))
            return replies
        while log.steps:
            before, self._sent[index] = self._sent[index], log.steps.popleft()
            replies.append(self._reply({index: log.news(self._sent[index], before)}, False))
        return replies

    def _reply(self, rows: dict[int, list[Hypothesis]], with_prompt: bool) -> Reply:
        call, number_type, width = self._call, self._call.model.number_type, max(map(len, rows.values()))
        shape, first = (len(rows), width), self._logs[min(rows)].row
        flat: list[Hypothesis] = []
        whole: list[Any] = []
        for index, hypotheses in rows.items():
            row = self._logs[index].row
            prompt: Any = row.request.prompts[0]
            prefix = prompt if with_prompt and row.with_prompt else prompt[:0]
            flat += (padded := hypotheses + [Hypothesis()] * (width - len(hypotheses)))
            whole += [prefix + (one.text if isinstance(prompt, str) else one.ids) for one in padded]
        if call.model.kind == "ensemble":
            tensors = [Tensor("text_output", "BYTES", shape if len(rows) > 1 else (width,), whole)]
        else:
            padding = max(0, first.end_id or 0) if self._cumulative else -1
            tensors = [
                _padded("output_ids", number_type, shape, whole, padding),
                Tensor("sequence_length", number_type, shape, list(map(len, whole))),
            ]
        if first.with_logprobs or call.wanted_outputs:
            tensors.append(Tensor("cum_log_probs", "FP32", shape, [one.total for one in flat]))
            tensors.append(_padded("output_log_probs", "FP32", shape, [one.logprobs for one in flat], 0.0))
        tensors = [tensor for tensor in tensors if tensor.name in (call.wanted_outputs or [tensor.name])]
        if len(rows) < len(self._logs):
            tensors.append(Tensor("batch_index", "INT32", (1, 1), list(rows)))
        warnings = list(dict.fromkeys(warning for index in rows for warning in self._logs[index].warnings))
        return Reply(tensors, self.done and not any(log.steps for log in self._logs), warnings)


def _padded(name: str, datatype: str, shape: tuple[int, ...], rows: list[Any], padding: float) -> Tensor:
    length = max(map(len, rows))
    values = [value for row in rows for value in (*row, *[padding] * (length - len(row)))]
    return Tensor(name, datatype, (*shape, length), values)
