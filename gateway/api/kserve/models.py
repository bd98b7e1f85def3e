"""The names that models are served under, and the tensors that each declares.

Load tools fill every declared input with junk, so few are declared. All are accepted.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from gateway.model_directory import ModelDirectory, ModelEntry, listed
from tokenline.errors import ModelNotFound
from tokenline.schemas.limits import MAX_BATCH_SIZE

# Whose conventions a model follows. An ensemble takes and gives text, and the others token ids.
ModelKind = Literal["ensemble", "tensorrt_llm", "fastertransformer"]
# These always stand for the default model.
_KINDS_BY_NAME: dict[str, ModelKind] = {
    "ensemble": "ensemble",
    "tensorrt_llm_bls": "ensemble",
    "tensorrt_llm": "tensorrt_llm",
    "fastertransformer": "fastertransformer",
}
# /v2/models/stats is a route of its own.
RESERVED_NAMES = (*_KINDS_BY_NAME, "stats")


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
    # The name that other dialects have for it. None is the default model.
    served_name: str | None = None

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
    def __init__(self, directory: ModelDirectory) -> None:
        self._directory = directory
        self._entries: dict[str, ModelEntry] | None = None
        self._by_name: dict[str, Model] = {}

    @property
    def by_name(self) -> dict[str, Model]:
        if self._entries is not self._directory.by_name:
            self._entries = self._directory.by_name
            self._by_name = self._index(self._entries)
        return self._by_name

    async def wait_if_unknown(self, name: str) -> None:
        if name not in self.by_name:
            await self._directory.wait_for_cards()

    def find(self, name: str, version: str = "") -> Model:
        if name not in self.by_name and self._directory.cards is None:
            raise self._directory.unknown(name)
        if name not in self.by_name or version not in ("", "1", "-1"):
            problem = f"There is no model {name[:200]} {version[:20]}".strip()
            raise ModelNotFound(f"{problem}. There is version 1 of {listed(self.by_name)}.")
        return self.by_name[name]

    def find_to_resume(self, name: str, version: str) -> Model:
        """A reply can be resumed after its model has gone. A new request is refused as it is submitted."""
        if name in self.by_name:
            return self.find(name, version)
        if name in _KINDS_BY_NAME:
            return Model(name, _KINDS_BY_NAME[name])
        return Model(name, "ensemble", name)

    def _index(self, entries: dict[str, ModelEntry]) -> dict[str, Model]:
        default = self._directory.default
        models = {name: Model(name, "ensemble", name) for name in entries}
        short_names = {name: name.rstrip("/").rpartition("/")[2] for name in entries}
        num_uses = Counter(short_names.values())
        for name, short_name in short_names.items():
            if entries[name] is default or num_uses[short_name] == 1:
                models.setdefault(short_name, Model(short_name, "ensemble", name))
        if default:
            models |= {name: Model(name, kind) for name, kind in _KINDS_BY_NAME.items()}
        return models
