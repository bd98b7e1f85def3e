"""Turns the events of a batch's rows into responses, by the conventions of the model that was named."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from gateway.api.kserve.messages import InferRequest
from gateway.api.kserve.output_tensors import (
    PIECE_LENGTH,
    InferOutput,
    NumberTensor,
    OutputTensor,
    TextTensor,
    in_pieces,
)
from gateway.api.kserve.parameters import BatchRow
from gateway.api.kserve.row_output import RowOutput, StepKind
from gateway.api.kserve.sequence_output import SequenceOutput
from gateway.http.spool import Column, Spool
from tokenline.protocol.events import Event

# What one response reports: some rows' sequences, by each row's index in the batch.
SequencesByRow = dict[int, list[SequenceOutput]]

_MAX_STEPS_AHEAD = 2


class ResponseBuilder:
    """`can_stream` says whether the transport can carry more than one response."""

    def __init__(self, infer: InferRequest, rows: list[BatchRow], can_stream: bool, spool: Spool) -> None:
        self._model = infer.model
        self._requested = set(infer.requested_outputs)
        self._step_kind: StepKind | None = None
        # FasterTransformer has no input that asks for a stream.
        if can_stream and infer.model.kind == "fastertransformer":
            self._step_kind = "cumulative"
        elif can_stream and any(row.stream for row in rows):
            self._step_kind = "delta"
        column = Column(spool)
        self._rows = [RowOutput(row, self._step_kind, column) for row in rows]
        # For a cumulative stream.
        self._last_sent = [list(row.sequences) for row in self._rows]
        self._unfinished_rows = set(range(len(rows)))
        self._rows_with_steps: set[int] = set()
        self._full_response_is_taken = False

    @property
    def done(self) -> bool:
        return not self._unfinished_rows

    def apply(self, row_index: int, event: Event) -> None:
        row = self._rows[row_index]
        row.apply(event)
        if row.done:
            self._unfinished_rows.discard(row_index)
        if row.unsent_steps:
            self._rows_with_steps.add(row_index)

    def is_ahead(self, row_index: int) -> bool:
        """Whether more of its events would only pile up, while a cumulative stream waits for other rows."""
        return len(self._rows[row_index].unsent_steps) >= _MAX_STEPS_AHEAD

    def next_output(self) -> InferOutput | None:
        """Takes the next response, if the events so far make one ready."""
        by_row = self.next_step()
        return self._output(by_row) if by_row else None

    def next_step(self) -> SequencesByRow | None:
        """Takes what the next response would report."""
        if self._step_kind is None:
            if self._unfinished_rows or self._full_response_is_taken:
                return None
            self._full_response_is_taken = True
            return {index: row.sequences for index, row in enumerate(self._rows)}
        if not self._rows_with_steps:
            return None
        if self._step_kind == "delta":
            # Each response has what one step added to one row.
            index = min(self._rows_with_steps)
            return {index: self._take_step(index)}
        # Each has everything so far, of the whole batch.
        if not self._unfinished_rows <= self._rows_with_steps:
            return None
        for index in list(self._rows_with_steps):
            self._last_sent[index] = self._take_step(index)
        return dict(enumerate(self._last_sent))

    def _take_step(self, row_index: int) -> list[SequenceOutput]:
        steps = self._rows[row_index].unsent_steps
        if len(steps) == 1:
            self._rows_with_steps.remove(row_index)
        return steps.popleft()

    def _output(self, by_row: SequencesByRow) -> InferOutput:
        width = max(map(len, by_row.values()))
        if len(by_row) > 1:
            # Rows may differ in their number of sequences, and a tensor cannot.
            by_row = {index: row + [SequenceOutput()] * (width - len(row)) for index, row in by_row.items()}
        shape = (len(by_row), width)
        # Its options stand for the whole response.
        first_row = self._rows[min(by_row)].row
        rows = [(self._prompt_to_include(index), sequences) for index, sequences in by_row.items()]
        tensors: list[OutputTensor]
        if self._model.kind == "ensemble":
            tensors = [TextTensor("text_output", shape if len(by_row) > 1 else (width,), rows)]
        else:
            tensors = self._token_tensors(rows, shape, first_row.end_id)
        if self._requested or first_row.return_logprobs:
            tensors += _logprob_tensors(by_row, shape)
        if self._requested:
            tensors = [tensor for tensor in tensors if tensor.name in self._requested]
        if len(by_row) < len(self._rows):
            tensors.append(NumberTensor("batch_index", "INT32", (1, 1), lambda: [list(by_row)]))
        warnings = [warning for index in by_row for warning in self._rows[index].warnings]
        final = self.done and not self._rows_with_steps
        return InferOutput(tensors, final, list(dict.fromkeys(warnings)))

    def _token_tensors(
        self, rows: list[tuple[Any, list[SequenceOutput]]], shape: tuple[int, int], end_id: int | None
    ) -> list[OutputTensor]:
        padding = -1
        if self._model.kind == "fastertransformer":
            # Its ids are unsigned, and it pads with the end token.
            padding = max(0, end_id or 0)
        lengths = [len(prompt) + sequence.num_tokens for prompt, sequences in rows for sequence in sequences]
        longest = max(lengths)

        def token_id_pieces() -> Iterator[Sequence[float]]:
            for prompt, sequences in rows:
                for sequence in sequences:
                    if prompt:
                        yield from in_pieces(prompt)
                    yield from sequence.token_id_pieces()
                    if num_missing := longest - len(prompt) - sequence.num_tokens:
                        yield from _padding_pieces(padding, num_missing)

        datatype = self._model.integer_type
        return [
            NumberTensor("output_ids", datatype, (*shape, longest), token_id_pieces),
            NumberTensor("sequence_length", datatype, shape, partial(in_pieces, lengths)),
        ]

    def _prompt_to_include(self, row_index: int) -> Any:
        """Text or token ids, as the model takes it. It may be empty."""
        row = self._rows[row_index].row
        return row.request.prompts[0] if row.include_prompt and self._step_kind != "delta" else ""


def _logprob_tensors(by_row: SequencesByRow, shape: tuple[int, int]) -> list[OutputTensor]:
    sequences = [sequence for of_one_row in by_row.values() for sequence in of_one_row]
    cumulative_logprobs = [sequence.cumulative_logprob for sequence in sequences]
    longest = max([sequence.num_tokens for sequence in sequences])

    def logprob_pieces() -> Iterator[Sequence[float]]:
        for sequence in sequences:
            yield from sequence.logprob_pieces()
            yield from _padding_pieces(0.0, longest - sequence.num_tokens)

    return [
        NumberTensor("cum_log_probs", "FP32", shape, partial(in_pieces, cumulative_logprobs)),
        NumberTensor("output_log_probs", "FP32", (*shape, longest), logprob_pieces),
    ]


def _padding_pieces(value: float, length: int) -> Iterator[list[float]]:
    for start in range(0, length, PIECE_LENGTH):
        yield [value] * min(PIECE_LENGTH, length - start)
