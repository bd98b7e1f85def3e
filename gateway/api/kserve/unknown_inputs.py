"""Decides on the inputs and request parameters that Tokenline does not implement.

Over gRPC there is no field policy, so an unknown input is refused, as Triton refuses it.
"""

from typing import Any

from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.field_policy import FieldPolicy, current_field_policy
from tokenline.schemas.foreign_fields import HINTS, NO_OP_VALUES
from tokenline.schemas.native import NativeBody
from tokenline.schemas.near_miss import near_miss, synonym

# The inputs of TensorRT-LLM, FasterTransformer and Triton's vLLM back end that change the result, by how
# their names begin.
_UNSUPPORTED_PREFIXES = (
    "beam_search_",
    "decoder_",
    "draft_",
    "early_stopping",
    "embedding_bias",
    "encoder_",
    "guided_",
    "image",
    "is_return_",
    "lora_",
    "mrope_",
    "multimodal_",
    "num_virtual_tokens",
    "prompt_",
    "request_prompt_",
    "return_",
    "runtime_top_p_",
    "sampling_parameters",
    "session_len",
    "top_p_",
    "video",
)
_UNSUPPORTED_NAMES = frozenset({*NativeBody.model_fields, *NO_OP_VALUES, "input_ids", "text_input"})
_BINARY_OUTPUT_PARAMETER = "binary_data_output"
# These steer Triton's own schedulers.
_PARAMETER_HINTS = frozenset({"priority", "timeout", "sequence_id", "sequence_start", "sequence_end"})


def check_unknown_inputs(inputs: dict[str, Any], known_names: frozenset[str]) -> None:
    """An input that we lack matters only if its value asks for something."""
    policy = current_field_policy.get()
    for name in sorted(name for name, value in inputs.items() if value not in (0, "")):
        # An earlier row had it.
        if policy and name in policy.ignored:
            continue
        is_hint = name in HINTS
        meant = None if is_hint else synonym(name, known_names) or near_miss(name, known_names)
        changes_result = name in _UNSUPPORTED_NAMES or name.startswith(_UNSUPPORTED_PREFIXES)
        if policy is None or meant or not (is_hint or (policy.accepts_unknown and not changes_result)):
            advice = f" Did you mean `{meant}`?" if meant and meant != name else ""
            raise UnsupportedParameter(f"`{name[:100]}` is not supported.{advice}", name[:100])
        _ignore(policy, name)


def check_request_parameters(parameters: dict[str, Any]) -> None:
    """Those of an HTTP inference. Sampling options are inputs, and are not read from here."""
    policy = current_field_policy.get()
    if policy is None:
        return
    for name in parameters:
        if name == _BINARY_OUTPUT_PARAMETER:
            continue
        path = f"parameters.{name[:100]}"
        if name not in _PARAMETER_HINTS and not policy.accepts_unknown:
            raise UnsupportedParameter(f"`{path}` is not supported.", path)
        _ignore(policy, path)


def _ignore(policy: FieldPolicy, path: str) -> None:
    try:
        policy.ignore(path)
    except ValueError as error:
        raise InvalidRequest(f"{error}.") from None
