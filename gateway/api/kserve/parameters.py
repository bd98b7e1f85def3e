"""Translates the inputs of one row of a batch into a request.

Each `_pop_` function removes the inputs that it understands, so that what is left can be judged.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from gateway.api.kserve.models import Model
from gateway.api.kserve.unknown_inputs import check_unknown_inputs
from gateway.request_service import random_seed
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.protocol.request import Request
from tokenline.schemas.free_form import FreeFormBudget
from tokenline.schemas.generation import ANY_MODEL
from tokenline.schemas.limits import MAX_WORD_LIST_TOKENS
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_translated

_DEFAULT_MAX_TOKENS = 16
# No model has a use for a count or a factor beyond this, so such a value is a load tool's junk.
_MAX_PLAUSIBLE_VALUE = 1 << 24
_NO_END_ID = -1

# Inputs that go by two names.
_ALIASES = {
    "request_output_len": "max_tokens",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "len_penalty": "length_penalty",
    "min_length": "min_tokens",
    "random_seed": "seed",
    "num_return_sequences": "n",
    "streaming": "stream",
    "is_return_log_probs": "return_log_probs",
}
# Inputs that are native fields as they are.
_SAMPLING_FIELDS = {
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "n",
    "beam_width",
    "length_penalty",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}
_CHECKED_FOR_JUNK = (_SAMPLING_FIELDS - {"seed"}) | {"end_id"}
# A decoder-only model has no use for these.
_IGNORED_INPUTS = {"start_id", "pad_id"}
# To find the one that a misspelling stands for.
_KNOWN_INPUTS = frozenset(
    {*_ALIASES, *_ALIASES.values(), *_SAMPLING_FIELDS}
    | {"end_id", "input_lengths", "exclude_input_in_output"}
    | {"stop_words", "bad_words", "stop_words_list", "bad_words_list"}
    | {"guided_decoding_guide", "guided_decoding_guide_type"}
)


@dataclass(frozen=True)
class BatchRow:
    request: Request
    stream: bool
    include_prompt: bool
    return_logprobs: bool
    end_id: int | None
    warnings: tuple[str, ...]


def translate_row(model: Model, row_inputs: dict[str, Any], budget: FreeFormBudget) -> BatchRow:
    """`budget` is the whole batch's."""
    client_names = _client_names(model, row_inputs)
    inputs = {
        _ALIASES.get(name, name): value for name, value in row_inputs.items() if name not in _IGNORED_INPUTS
    }
    warnings = _pop_junk_values(inputs, client_names)

    fields = _pop_sampling_fields(inputs)
    fields["prompt"] = _pop_text(inputs) if model.kind == "ensemble" else _pop_token_ids(inputs)
    guided_fields = _pop_guided_decoding(inputs)
    fields |= guided_fields
    fields["stop"] = _pop_words(inputs, "stop_words")
    fields["bad_words"] = _pop_words(inputs, "bad_words")
    fields["include_stop_str_in_output"] = True
    # TensorRT-LLM does not know the model's EOS, and stops only at the `end_id` that it is given.
    end_id = inputs.pop("end_id", _NO_END_ID if model.kind == "tensorrt_llm" else None)
    # A grammar needs the model's EOS in order to end.
    if end_id is not None and not guided_fields:
        fields["ignore_eos"] = True
        fields["stop_token_ids"] = [] if end_id == _NO_END_ID else [end_id]

    stop_sequences = _pop_word_list(inputs, "stop_words_list")
    banned_sequences = _pop_word_list(inputs, "bad_words_list")
    stream = bool(inputs.pop("stream", False))
    include_prompt = not inputs.pop("exclude_input_in_output", False)
    return_logprobs = bool(inputs.pop("return_log_probs", False))
    check_unknown_inputs(inputs, _KNOWN_INPUTS)

    body = parse_translated(NativeBody, fields, client_names, budget)
    request = body.to_request(ANY_MODEL, random_seed())
    if stop_sequences and request.sampling.beam_width > 1:
        raise UnsupportedParameter("`stop_words_list` cannot be combined with beams.", "stop_words_list")
    sampling = replace(request.sampling, stop_sequences=stop_sequences, banned_sequences=banned_sequences)
    return BatchRow(
        request=replace(request, sampling=sampling, cap_max_tokens=True),
        stream=stream,
        include_prompt=include_prompt,
        return_logprobs=return_logprobs,
        end_id=end_id,
        warnings=warnings,
    )


def _client_names(model: Model, row_inputs: dict[str, Any]) -> dict[str, str]:
    """What this client calls each native field, for errors and warnings."""
    names = {name: alias for alias, name in _ALIASES.items() if alias in row_inputs}
    return names | {"prompt": model.prompt_input, "stop": "stop_words", "stop_token_ids": "end_id"}


def _pop_junk_values(inputs: dict[str, Any], client_names: dict[str, str]) -> tuple[str, ...]:
    """Gives a warning for each."""
    warnings = []
    for name in sorted(_CHECKED_FOR_JUNK & inputs.keys()):
        value = inputs[name]
        if isinstance(value, int | float) and abs(value) > _MAX_PLAUSIBLE_VALUE:
            del inputs[name]
            warnings.append(f"`{client_names.get(name, name)}` is {value}, so its default is used.")
    return tuple(warnings)


def _pop_sampling_fields(inputs: dict[str, Any]) -> dict[str, Any]:
    """Sets all that the model's generation_config.json could, since Triton takes no defaults from it."""
    fields: dict[str, Any] = {"max_tokens": _DEFAULT_MAX_TOKENS, "repetition_penalty": 1, "min_p": 0}
    for name in _SAMPLING_FIELDS & inputs.keys():
        fields[name] = inputs.pop(name)

    uses_beams = fields.get("beam_width", 1) not in (0, 1)
    if uses_beams:
        fields.setdefault("n", fields["beam_width"])
        return fields | {"temperature": 0, "top_k": 0, "top_p": 1}

    # Only top-k or top-p turns sampling on, and 0 means that either is off.
    top_k = fields.get("top_k")
    top_p = fields.get("top_p")
    if top_k or top_p:
        fields.setdefault("temperature", 1)
    else:
        fields["temperature"] = 0
    return fields | {"top_k": top_k or 0, "top_p": top_p or 1, "beam_width": None, "length_penalty": None}


def _pop_text(inputs: dict[str, Any]) -> str:
    text = inputs.pop("text_input")
    if not isinstance(text, str):
        raise InvalidRequest("`text_input` must be BYTES.", "text_input")
    return text


def _pop_token_ids(inputs: dict[str, Any]) -> list[list[Any]]:
    """A list of one prompt, without the row's padding."""
    token_ids = inputs.pop("input_ids", [])
    length = inputs.pop("input_lengths", len(token_ids))
    if length is not None and not (type(length) is int and 0 <= length <= len(token_ids)):
        raise InvalidRequest("`input_lengths` must be a count within `input_ids`.", "input_lengths")
    return [token_ids[:length]]


def _pop_guided_decoding(inputs: dict[str, Any]) -> dict[str, Any]:
    guide = inputs.pop("guided_decoding_guide", "")
    match inputs.pop("guided_decoding_guide_type", ""):
        case "":
            return {}
        case "json":
            return {"guided_json": {"type": "object"}}
        case "json_schema":
            return {"guided_json": guide}
        case "regex":
            return {"guided_regex": guide}
    raise UnsupportedParameter(
        "A guide's type must be json, json_schema or regex.", "guided_decoding_guide_type"
    )


def _pop_words(inputs: dict[str, Any], name: str) -> list[Any]:
    """Clients send an empty string for no word."""
    return [word for word in inputs.pop(name, ()) if word != ""]


def _pop_word_list(inputs: dict[str, Any], name: str) -> tuple[tuple[int, ...], ...]:
    """The input has two rows: all words' token ids joined, then where each word ends, padded with -1."""
    values = inputs.pop(name, [])
    row_length, remainder = divmod(len(values), 2)
    all_integers = all(type(value) is int for value in values)
    if remainder or row_length > MAX_WORD_LIST_TOKENS or not all_integers:
        raise InvalidRequest(f"`{name}` must be two rows of up to {MAX_WORD_LIST_TOKENS} integers.", name)
    token_ids = values[:row_length]
    word_ends = [end for end in values[row_length:] if end > 0]
    words = tuple(tuple(token_ids[start:end]) for start, end in pairwise([0, *word_ends]))
    for word in words:
        if not word or min(word) < 0 or max(word) >= 2**31:
            raise InvalidRequest(f"`{name}` has offsets that do not rise, or ids out of range.", name)
    return words
