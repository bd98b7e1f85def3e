"""The names that the one model is served under, and the tensors that each declares.

Load tools fill every declared input with junk, so few are declared. All are accepted.
"""

from dataclasses import dataclass
from typing import Any, Literal

from tokenline.errors import ModelNotFound

MAX_BATCH = 256
# Name, datatype, and dimensions after the batch's.
Declared = tuple[str, str, list[int]]


@dataclass(frozen=True)
class Model:
    name: str
    kind: Literal["ensemble", "tensorrt_llm", "fastertransformer"]

    @property
    def number_type(self) -> str:
        return "UINT32" if self.kind == "fastertransformer" else "INT32"

    @property
    def required(self) -> list[Declared]:
        if self.kind == "ensemble":
            return [("text_input", "BYTES", [1]), ("max_tokens", "INT32", [1])]
        sizes = {"input_ids": -1, "input_lengths": 1, "request_output_len": 1}
        return [(name, self.number_type, [size]) for name, size in sizes.items()]

    @property
    def optional(self) -> list[Declared]:
        shared: list[Declared] = [("exclude_input_in_output", "BOOL", [1]), ("min_length", "INT32", [1])]
        if self.kind == "ensemble":
            return [
                ("bad_words", "BYTES", [-1]),
                ("stop_words", "BYTES", [-1]),
                ("stream", "BOOL", [1]),
                *shared,
            ]
        return [("streaming", "BOOL", [1]), *shared] if self.kind == "tensorrt_llm" else []

    @property
    def outputs(self) -> list[Declared]:
        scores: list[Declared] = [("cum_log_probs", "FP32", [-1]), ("output_log_probs", "FP32", [-1, -1])]
        if self.kind == "ensemble":
            return [("text_output", "BYTES", [-1]), *scores]
        return [
            ("output_ids", self.number_type, [-1, -1]),
            ("sequence_length", self.number_type, [-1]),
            *scores,
        ]

    def metadata(self) -> dict[str, Any]:
        def shown(tensors: list[Declared]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": datatype, "shape": [-1, *dims]} for name, datatype, dims in tensors
            ]

        tensors = {"inputs": shown(self.required + self.optional), "outputs": shown(self.outputs)}
        return {"name": self.name, "versions": ["1"], "platform": "tokenline", **tensors}

    def config(self) -> dict[str, Any]:
        def shown(tensors: list[Declared], **more: bool) -> list[dict[str, Any]]:
            return [
                {
                    "name": name,
                    "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}",
                    "dims": dims,
                    **more,
                }
                for name, datatype, dims in tensors
            ]

        return {
            "name": self.name,
            "platform": "tokenline",
            "max_batch_size": MAX_BATCH,
            "input": shown(self.required, optional=False) + shown(self.optional, optional=True),
            "output": shown(self.outputs),
            # Tells clients that a stream may carry many responses. Plain calls work as well.
            "model_transaction_policy": {"decoupled": True},
        }


class Models:
    def __init__(self, served: str) -> None:
        as_text = [served, served.rstrip("/").rpartition("/")[2], "ensemble", "tensorrt_llm_bls"]
        self.by_name = {name: Model(name, "ensemble") for name in as_text}
        self.by_name["tensorrt_llm"] = Model("tensorrt_llm", "tensorrt_llm")
        self.by_name["fastertransformer"] = Model("fastertransformer", "fastertransformer")

    def find(self, name: str, version: str = "") -> Model:
        if name not in self.by_name or version not in ("", "1", "-1"):
            known = ", ".join(self.by_name)
            raise ModelNotFound(
                f"There is no model {name[:200]} {version[:20]}".strip() + f". Version 1 of: {known}."
            )
        return self.by_name[name]
