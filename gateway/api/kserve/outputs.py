"""Turns the events of a batch's rows into responses, by the conventions of the model that was named."""

from collections.abc import Sequence
from typing import Any

from gateway.api.kserve.messages import InferRequest, InferResponse
from gateway.api.kserve.parameters import BatchRow
from gateway.api.kserve.row_output import RowOutput, SequenceOutput
from gateway.api.kserve.tensors import Tensor
from tokenline.protocol.events import Event

# What one response reports: some rows' sequences, by each row's index in the batch.
SequencesByRow = dict[int, list[SequenceOutput]]


class ResponseBuilder:
    """`can_stream` says whether the transport can carry more than one response."""

    def __init__(self, infer: InferRequest, rows: list[BatchRow], can_stream: bool) -> None:
        self._infer = infer
        self._rows = [RowOutput(row) for row in rows]
        self._is_fastertransformer = infer.model.kind == "fastertransformer"
        # FasterTransformer has no input that asks for a stream.
        wants_stream = self._is_fastertransformer or any(row.stream for row in rows)
        self._streams = can_stream and wants_stream
        self._last_sent = [list(row.sequences) for row in self._rows]

    @property
    def done(self) -> bool:
        return all(row.done for row in self._rows)

    def apply(self, row_index: int, event: Event) -> list[InferResponse]:
        """Gives the responses that this event makes ready."""
        self._rows[row_index].apply(event)
        if not self._streams:
            self._rows[row_index].unsent_steps.clear()
            return [self._full_response()] if self.done else []
        if self._is_fastertransformer:
            return self._cumulative_responses()
        return self._delta_responses(row_index)

    def _full_response(self) -> InferResponse:
        sequences = {index: row.sequences for index, row in enumerate(self._rows)}
        return self._response(sequences, with_prompts=True)

    def _cumulative_responses(self) -> list[InferResponse]:
        """Each has everything so far, of the whole batch."""
        responses = []
        while self._has_unsent_steps() and all(row.unsent_steps or row.done for row in self._rows):
            for index, row in enumerate(self._rows):
                if row.unsent_steps:
                    self._last_sent[index] = row.unsent_steps.popleft()
            responses.append(self._response(dict(enumerate(self._last_sent)), with_prompts=True))
        return responses

    def _delta_responses(self, row_index: int) -> list[InferResponse]:
        """Each has what one step added to one row."""
        row = self._rows[row_index]
        responses = []
        while row.unsent_steps:
            previous = self._last_sent[row_index]
            current = row.unsent_steps.popleft()
            self._last_sent[row_index] = current
            if row.uses_beams:
                # Beams can change their earlier tokens, so they are always sent whole.
                sequences = current
            else:
                sequences = [now.delta_from(before) for now, before in zip(current, previous, strict=True)]
            responses.append(self._response({row_index: sequences}, with_prompts=False))
        return responses

    def _has_unsent_steps(self) -> bool:
        return any(row.unsent_steps for row in self._rows)

    def _response(self, by_row: SequencesByRow, with_prompts: bool) -> InferResponse:
        by_row = _pad_to_one_width(by_row)
        requested = self._infer.requested_outputs
        if self._infer.model.kind == "ensemble":
            tensors = [self._text_tensor(by_row, with_prompts)]
        else:
            tensors = self._token_tensors(by_row, with_prompts)
        if requested or self._first_row(by_row).return_logprobs:
            tensors += _logprob_tensors(by_row)
        if requested:
            tensors = [tensor for tensor in tensors if tensor.name in requested]
        if len(by_row) < len(self._rows):
            tensors.append(Tensor("batch_index", "INT32", (1, 1), list(by_row)))
        warnings = [warning for index in by_row for warning in self._rows[index].warnings]
        return InferResponse(
            outputs=tensors,
            final=self.done and not self._has_unsent_steps(),
            warnings=list(dict.fromkeys(warnings)),
        )

    def _text_tensor(self, by_row: SequencesByRow, with_prompts: bool) -> Tensor:
        texts = []
        for index, sequences in by_row.items():
            prompt = self._prompt_to_include(index, with_prompts) or ""
            texts += [prompt + sequence.text for sequence in sequences]
        num_rows, width = _shape(by_row)
        shape = (num_rows, width) if num_rows > 1 else (width,)
        return Tensor("text_output", "BYTES", shape, texts)

    def _token_tensors(self, by_row: SequencesByRow, with_prompts: bool) -> list[Tensor]:
        token_ids = []
        for index, sequences in by_row.items():
            prompt = self._prompt_to_include(index, with_prompts) or ()
            token_ids += [prompt + sequence.token_ids for sequence in sequences]
        padding = -1
        if self._is_fastertransformer:
            # Its ids are unsigned, and it pads with the end token.
            padding = max(0, self._first_row(by_row).end_id or 0)
        datatype = self._infer.model.integer_type
        shape = _shape(by_row)
        return [
            _padded_tensor("output_ids", datatype, shape, token_ids, padding),
            Tensor("sequence_length", datatype, shape, [len(ids) for ids in token_ids]),
        ]

    def _prompt_to_include(self, row_index: int, with_prompts: bool) -> Any:
        """Text or token ids, as the model takes it, or None."""
        row = self._rows[row_index].row
        return row.request.prompts[0] if with_prompts and row.include_prompt else None

    def _first_row(self, by_row: SequencesByRow) -> BatchRow:
        """Its options stand for the whole response."""
        return self._rows[min(by_row)].row


def _pad_to_one_width(by_row: SequencesByRow) -> SequencesByRow:
    """Rows may differ in their number of sequences, and a tensor cannot."""
    width = max(map(len, by_row.values()))
    return {
        index: sequences + [SequenceOutput()] * (width - len(sequences))
        for index, sequences in by_row.items()
    }


def _shape(by_row: SequencesByRow) -> tuple[int, int]:
    return len(by_row), max(map(len, by_row.values()))


def _logprob_tensors(by_row: SequencesByRow) -> list[Tensor]:
    shape = _shape(by_row)
    sequences = [sequence for of_one_row in by_row.values() for sequence in of_one_row]
    logprobs = [sequence.logprobs for sequence in sequences]
    return [
        Tensor("cum_log_probs", "FP32", shape, [sequence.cumulative_logprob for sequence in sequences]),
        _padded_tensor("output_log_probs", "FP32", shape, logprobs, padding=0.0),
    ]


def _padded_tensor(
    name: str, datatype: str, shape: tuple[int, int], sequences: Sequence[Sequence[float]], padding: float
) -> Tensor:
    """Its last axis is as long as the longest sequence."""
    length = max(map(len, sequences))
    values: list[float] = []
    for sequence in sequences:
        values += sequence
        values += [padding] * (length - len(sequence))
    return Tensor(name, datatype, (*shape, length), values)
