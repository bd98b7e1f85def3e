"""The names that the one model is served under, and the tensors that each declares.

Load tools fill every declared input with junk, so few are declared. All are accepted.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenline.errors import ModelNotFound
from tokenline.schemas.limits import MAX_BATCH_SIZE

# Whose conventions a model follows. An ensemble takes and gives text, and the others token ids.
ModelKind = Literal["ensemble", "tensorrt_llm", "fastertransformer"]


class TensorSpec(NamedTuple):
    name: str
    datatype: str
    # After the batch's. -1 is any size.
    dims: list[int]

    def metadata(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": self.datatype, "shape": [-1, *self.dims]}

    def config(self) -> dict[str, Any]:
        data_type = "TYPE_STRING" if self.datatype == "BYTES" else f"TYPE_{self.datatype}"
        return {"name": self.name, "data_type": data_type, "dims": self.dims}


@dataclass(frozen=True)
class Model:
    name: str
    kind: ModelKind

    @property
    def integer_type(self) -> str:
        return "UINT32" if self.kind == "fastertransformer" else "INT32"

    @property
    def prompt_input(self) -> str:
        return "text_input" if self.kind == "ensemble" else "input_ids"

    @property
    def required_inputs(self) -> list[TensorSpec]:
        if self.kind == "ensemble":
            return [TensorSpec("text_input", "BYTES", [1]), TensorSpec("max_tokens", "INT32", [1])]
        return [
            TensorSpec("input_ids", self.integer_type, [-1]),
            TensorSpec("input_lengths", self.integer_type, [1]),
            TensorSpec("request_output_len", self.integer_type, [1]),
        ]

    @property
    def optional_inputs(self) -> list[TensorSpec]:
        if self.kind == "fastertransformer":
            return []
        shared = [TensorSpec("exclude_input_in_output", "BOOL", [1]), TensorSpec("min_length", "INT32", [1])]
        if self.kind == "tensorrt_llm":
            return [TensorSpec("streaming", "BOOL", [1]), *shared]
        return [
            TensorSpec("bad_words", "BYTES", [-1]),
            TensorSpec("stop_words", "BYTES", [-1]),
            TensorSpec("stream", "BOOL", [1]),
            *shared,
        ]

    @property
    def outputs(self) -> list[TensorSpec]:
        logprobs = [
            TensorSpec("cum_log_probs", "FP32", [-1]),
            TensorSpec("output_log_probs", "FP32", [-1, -1]),
        ]
        if self.kind == "ensemble":
            return [TensorSpec("text_output", "BYTES", [-1]), *logprobs]
        return [
            TensorSpec("output_ids", self.integer_type, [-1, -1]),
            TensorSpec("sequence_length", self.integer_type, [-1]),
            *logprobs,
        ]

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": ["1"],
            "platform": "tokenline",
            "inputs": [spec.metadata() for spec in self.required_inputs + self.optional_inputs],
            "outputs": [spec.metadata() for spec in self.outputs],
        }

    def config(self) -> dict[str, Any]:
        required = [spec.config() | {"optional": False} for spec in self.required_inputs]
        optional = [spec.config() | {"optional": True} for spec in self.optional_inputs]
        return {
            "name": self.name,
            "platform": "tokenline",
            "max_batch_size": MAX_BATCH_SIZE,
            "input": required + optional,
            "output": [spec.config() for spec in self.outputs],
            # Tells clients that a stream may carry many responses. Plain calls work as well.
            "model_transaction_policy": {"decoupled": True},
        }


class ModelRepository:
    def __init__(self, *served_names: str) -> None:
        short_names = [name.rstrip("/").rpartition("/")[2] for name in served_names]
        text_names = [*served_names, *short_names, "ensemble", "tensorrt_llm_bls"]
        self.by_name = {name: Model(name, "ensemble") for name in text_names}
        self.by_name["tensorrt_llm"] = Model("tensorrt_llm", "tensorrt_llm")
        self.by_name["fastertransformer"] = Model("fastertransformer", "fastertransformer")

    def find(self, name: str, version: str = "") -> Model:
        if name not in self.by_name or version not in ("", "1", "-1"):
            problem = f"There is no model {name[:200]} {version[:20]}".strip()
            raise ModelNotFound(f"{problem}. Version 1 of: {', '.join(self.by_name)}.")
        return self.by_name[name]
