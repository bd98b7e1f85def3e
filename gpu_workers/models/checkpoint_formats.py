"""Opens a model's weights with the reader for their format."""

from gpu_workers.models.architecture import Architecture
from gpu_workers.models.gguf_layout import gguf_layout
from gpu_workers.weights.checkpoint import Checkpoint
from gpu_workers.weights.gguf.reader import GgufReader
from gpu_workers.weights.reader import WeightReader
from tokenline.runtime.model_files import ModelFiles


def open_checkpoint(files: ModelFiles, architecture: Architecture) -> WeightReader:
    if files.gguf:
        return GgufReader(files.gguf, gguf_layout(files.gguf, architecture))
    return Checkpoint.of(files, architecture.renames)
