"""Splits an inference request's input tensors into the rows of its batch."""

from typing import Any

from gateway.api.kserve.messages import InferRequest
from gateway.api.kserve.parameters import BatchRow, translate_row
from gateway.api.kserve.tensors import Tensor
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.free_form import FreeFormBudget
from tokenline.schemas.limits import MAX_BATCH_GUIDE_CHARACTERS, MAX_BATCH_SIZE

# These stay lists even when they have one value.
_LIST_INPUTS = {"input_ids", "stop_words", "bad_words", "stop_words_list", "bad_words_list"}


def split_batch(infer: InferRequest) -> list[BatchRow]:
    """Empties `infer.inputs`, whose padding would otherwise be held for as long as the batch runs."""
    batch_size = _batch_size(infer)
    _check_requested_outputs(infer)
    _check_guide_sizes(infer.inputs, batch_size)
    budget = FreeFormBudget()
    rows = []
    for index in range(batch_size):
        inputs = _inputs_of_row(infer.inputs, index, batch_size)
        rows.append(translate_row(infer.model, inputs, budget))
    infer.inputs.clear()
    return rows


def _batch_size(infer: InferRequest) -> int:
    name = infer.model.prompt_input
    prompt = next((tensor for tensor in infer.inputs if tensor.name == name), None)
    if prompt is None:
        raise InvalidRequest(f"`{name}` is required.", name)
    if infer.model.kind == "ensemble":
        batch_size = len(prompt.values)
    elif len(prompt.shape) > 1:
        batch_size = prompt.shape[0]
    else:
        batch_size = 1
    if not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InvalidRequest(f"A batch has 1 to {MAX_BATCH_SIZE} rows, and `{name}` has {batch_size}.", name)
    return batch_size


def _check_requested_outputs(infer: InferRequest) -> None:
    known = {spec.name for spec in infer.model.outputs}
    if unknown := set(infer.requested_outputs) - known:
        name = min(unknown)[:100]
        raise UnsupportedParameter(f"`{name}` is not an output of {infer.model.name}.", name)


def _check_guide_sizes(tensors: list[Tensor], batch_size: int) -> None:
    name = "guided_decoding_guide"
    for guides in (tensor.values for tensor in tensors if tensor.name == name):
        copies = batch_size if len(guides) == 1 else 1
        if (
            copies * sum(len(guide) for guide in guides if isinstance(guide, str))
            > MAX_BATCH_GUIDE_CHARACTERS
        ):
            raise InvalidRequest(
                f"`{name}` is over the limit of {MAX_BATCH_GUIDE_CHARACTERS} characters for all rows.", name
            )


def _inputs_of_row(tensors: list[Tensor], index: int, batch_size: int) -> dict[str, Any]:
    inputs = {}
    for tensor in tensors:
        values = _values_of_row(tensor, index, batch_size)
        if not values:
            continue
        is_scalar = len(values) == 1 and tensor.name not in _LIST_INPUTS
        inputs[tensor.name] = values[0] if is_scalar else values
    return inputs


def _values_of_row(tensor: Tensor, index: int, batch_size: int) -> list[Any]:
    # A single value is broadcast to every row.
    if batch_size == 1 or len(tensor.values) <= 1:
        return tensor.values
    if tensor.shape[0] != batch_size:
        raise InvalidRequest(f"`{tensor.name}` does not have the batch's {batch_size} rows.", tensor.name)
    row_length = len(tensor.values) // batch_size
    return tensor.values[index * row_length : (index + 1) * row_length]
