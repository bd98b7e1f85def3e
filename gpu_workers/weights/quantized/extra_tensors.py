"""Tensors that no reader asks for. Those that would change results are refused."""

import logging
import re

from gpu_workers.weights.stored_weight import StoredWeight
from gpu_workers.weights.tensor_files import TensorFiles
from tokenline.errors import StartupError

logger = logging.getLogger(__name__)

_OF_ACTIVATIONS = re.compile(
    r"[._]((input|output)_(scale|scale_ub|global_scale|zero_point)|activation_scale|qscale_act"
    r"|(q|k|v|kv|prob)_(scale|zero_point))$"
)
# AWQ and SmoothQuant scale a layer's inputs, where they cannot fold that into the layer before.
_SCALES_INPUTS = re.compile(r"pre_quant_scale$|\.act(_fn)?\.scales$")


def check_checkpoint(files: TensorFiles) -> None:
    names = files.names()
    if found := next(filter(_SCALES_INPUTS.search, names), None):
        raise StartupError(
            f"{files.full_name(found)} scales a layer's inputs, which Tokenline does not implement."
        )
    if found := next(filter(_OF_ACTIVATIONS.search, names), None):
        logger.info(
            "The checkpoint's scales for activations and the KV cache, such as %s, are not used: "
            "the kernels scale activations themselves, and the cache is not quantized.",
            files.full_name(found),
        )


def check_weight(stored: StoredWeight, method: str) -> None:
    """After it has been read."""
    for name in stored.unread_names():
        if not (name.endswith("bias") or _OF_ACTIVATIONS.search(name)):
            raise StartupError(f"The checkpoint has {name}, which is no part of that weight in {method}.")
