"""An inference request and its responses, whichever transport carries them."""

from dataclasses import dataclass, field

from gateway.api.kserve.models import Model
from gateway.api.kserve.tensors import Tensor


@dataclass(frozen=True)
class InferRequest:
    """A batch. Each of its rows becomes one request to the pipeline."""

    model: Model
    # Chosen by the client, and so not unique.
    id: str
    inputs: list[Tensor]
    # Empty for the model's usual ones.
    requested_outputs: list[str] = field(default_factory=list)

    @property
    def is_stop_request(self) -> bool:
        """TensorRT-LLM's way to cancel the request that has the same id."""
        if self.model.kind != "tensorrt_llm":
            return False
        return any(tensor.name == "stop" and tensor.values[:1] == [True] for tensor in self.inputs)


@dataclass
class InferResponse:
    outputs: list[Tensor]
    final: bool
    warnings: list[str] = field(default_factory=list)
