"""An inference request and its responses, whichever transport carries them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gateway.api.kserve.models import Model
from gateway.api.kserve.output_tensors import PackedTensor
from gateway.api.kserve.tensors import Tensor, check_name
from tokenline.errors import InvalidRequest
from tokenline.schemas.limits import MAX_OPTION_VALUES, MAX_PROMPT_TOKENS, MAX_TENSORS


@dataclass(frozen=True)
class InferRequest:
    """A batch. Each of its rows becomes one request to the pipeline."""

    model: Model
    # Chosen by the client, and so not unique.
    id: str
    # Emptied by `split_batch`.
    inputs: list[Tensor]
    # Empty for the model's usual ones.
    requested_outputs: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_name(self.id, "id")

    @property
    def is_stop_request(self) -> bool:
        """TensorRT-LLM's way to cancel the request that has the same id."""
        if self.model.kind != "tensorrt_llm":
            return False
        return any(tensor.name == "stop" and tensor.values[:1] == [True] for tensor in self.inputs)


@dataclass
class InferResponse:
    outputs: list[PackedTensor]
    final: bool
    warnings: list[str] = field(default_factory=list)


def check_tensor_count(count: int, param: str) -> None:
    if count > MAX_TENSORS:
        raise InvalidRequest(f"`{param}` has {count} tensors, over the limit of {MAX_TENSORS}.", param)


def collect_inputs(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Give a generator: no tensor is then decoded after the one that passes a limit."""
    inputs = []
    num_token_ids = num_option_values = 0
    for tensor in tensors:
        if tensor.name == "input_ids":
            num_token_ids += len(tensor.values)
        else:
            num_option_values += len(tensor.values)
        if num_token_ids > MAX_PROMPT_TOKENS:
            raise InvalidRequest(f"`input_ids` is over the limit of {MAX_PROMPT_TOKENS} values.", "input_ids")
        if num_option_values > MAX_OPTION_VALUES:
            raise InvalidRequest(
                f"`{tensor.name}` takes the inputs other than `input_ids` over the limit of "
                f"{MAX_OPTION_VALUES} values in all.",
                tensor.name,
            )
        inputs.append(tensor)
    return inputs
