"""Where a GGUF file keeps the weights that a model's loader asks for, and what the converter did to them."""

from dataclasses import dataclass, field
from typing import Literal

from gpu_workers.weights.gguf.rows import Indices

Change = Literal["none", "plus_one", "negated"]


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    # The file's name for it, less the `.weight` or `.bias`.
    stem: str
    # Of the whole tensor: [outputs, inputs], or [experts, outputs, inputs].
    shape: tuple[int, ...]
    # Of the whole tensor's rows, those of earlier experts included.
    first_row: int = 0
    # For each output, its row after the first. None if they are in order.
    output_rows: Indices | None = None
    # For each input, its column.
    input_columns: Indices | None = None
    # A small one that back ends take only as floats.
    is_dense: bool = False


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A small one, which is read whole."""

    name: str
    shape: tuple[int, ...]
    # For each index of its first dimension, the one that the file has it at.
    rows: Indices | None = None
    change: Change = "none"


@dataclass
class Layout:
    # By Transformers' name, and the WeightName's offset in that.
    matrices: dict[tuple[str, int], StoredMatrix] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    # The file's names of tensors that it may have, and that are known to change no result.
    unused: set[str] = field(default_factory=set)
