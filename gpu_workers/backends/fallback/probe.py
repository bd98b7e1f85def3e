"""Finds a way to page a model that gives the model's own logits, or says what stands in the way."""

import logging
import re
from typing import Any

import torch

from gpu_workers.backends.fallback.executors import BatchedExecutor, FallbackExecutor, SerialExecutor
from gpu_workers.backends.fallback.precision import computing_in_float32
from gpu_workers.batch import Batch

logger = logging.getLogger(__name__)

_NUM_BLOCKS = 2
_FIRST, _SECOND = [3, 9, 4, 7, 5, 8], [6, 5, 9, 3]
_LAYER_TYPE_KEYS = ("layer_types", "layers_block_type", "block_types")
_RECURRENT_LAYER_TYPE = re.compile("mamba|linear_attention|conv|recurrent|hybrid")
_RECURRENT_MODULE = re.compile(
    r"((Mamba\w*|FalconH1|Bamba)Mixer|MambaLayer|RecurrentBlock|DeltaNet|ShortConv|LSTMLayer|RwkvSelfAttention"
    r"|(Linear|Lightning|Delta)Attention)$"
)


class CannotBePaged(Exception):
    pass


def check_layers(model: Any, config_json: dict[str, Any]) -> None:
    """Needs no weights. The probe catches the layers that this does not know."""
    problem = "whose state is not just attention keys and values"
    path = "text_config." if "text_config" in config_json else ""
    section = config_json.get("text_config") or config_json
    for key in _LAYER_TYPE_KEYS:
        for index, layer_type in enumerate(section.get(key) or ()):
            if _RECURRENT_LAYER_TYPE.search(str(layer_type)):
                raise CannotBePaged(f"`{path}{key}[{index}]` is {layer_type!r}, {problem}")
    for name, module in model.named_modules():
        if _RECURRENT_MODULE.search(type(module).__name__):
            raise CannotBePaged(f"its layer `{name}` is a {type(module).__name__}, {problem}")


def find_executor(model: Any) -> type[FallbackExecutor]:
    """Compares in float32, since bf16's rounding is as large as what a missing feature would change."""
    # A mask that reaches further than the probe would go unnoticed.
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    plain_masks = layer_types <= {"full_attention", "sliding_attention"}
    batched = [BatchedExecutor] if model.is_backend_compatible() and plain_masks else []
    model.set_attn_implementation("eager")
    with computing_in_float32(model), torch.no_grad():
        expected = torch.stack([model(torch.tensor([tokens])).logits[0, -1] for tokens in (_FIRST, _SECOND)])
        for executor_type in [*batched, SerialExecutor]:
            try:
                error = (_run(executor_type, model).logits() - expected).abs().max()
            except Exception as failure:
                logger.debug("%s does not fit this model", executor_type.__name__, exc_info=True)
                problem = f"it fails with {failure!r:.200}"
                continue
            if error <= 1e-3 * expected.abs().max():
                return executor_type
            problem = f"its logits change by {error:.2g}"
    raise CannotBePaged(
        f"the state of its layers ({', '.join(_layer_classes(model))}) is not just attention "
        f"keys and values. On a paged cache {problem}"
    )


def measure_block_bytes(executor_type: type[FallbackExecutor], model: Any) -> int:
    return sum(cache.nbytes for cache in _run(executor_type, model).kv_caches()) // _NUM_BLOCKS


def _run(executor_type: type[FallbackExecutor], model: Any) -> FallbackExecutor:
    """Two sequences over two steps."""
    prefill, decode = Batch(), Batch()
    prefill.add_chunk(_FIRST[:4], first_position=0, block_table=[1], num_logits=0)
    prefill.add_chunk(_SECOND[:3], first_position=0, block_table=[0], num_logits=0)
    decode.add_chunk(_FIRST[4:], first_position=4, block_table=[1], num_logits=1)
    decode.add_chunk(_SECOND[3:], first_position=3, block_table=[0], num_logits=1)
    executor = executor_type(model, _NUM_BLOCKS)
    executor.forward(prefill)
    executor.forward(decode)
    return executor


def _layer_classes(model: Any) -> list[str]:
    layer_lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return sorted({type(layer).__name__ for layer in next(layer_lists, [model])})
