"""Turns a call's input tensors into one request for each row of its batch."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from gateway.api.kserve.models import MAX_BATCH, Model
from gateway.api.kserve.tensors import Tensor
from gateway.request_service import random_seed
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.protocol.request import Request
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import parse_translated

# No model has a use for a count or a factor beyond this, so such a value is taken for junk.
_ABSURD = 1 << 24
_DEFAULT_MAX_TOKENS = 16
_MOST_WORD_TOKENS = 4096

_OUR_NAMES = {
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
_PASSED_ON = {
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "n",
    "beam_width",
    "length_penalty",
}
_PASSED_ON |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_LISTS = {"input_ids", "stop_words", "bad_words", "stop_words_list", "bad_words_list"}
# A decoder-only model has no use for these.
_MEANINGLESS = {"start_id", "pad_id"}
_GUIDES = {"json_schema": "guided_json", "regex": "guided_regex"}


@dataclass(frozen=True)
class Call:
    model: Model
    id: str
    inputs: list[Tensor]
    wanted_outputs: list[str] = field(default_factory=list)

    @property
    def asks_to_stop(self) -> bool:
        stops = (tensor.values[:1] == [True] for tensor in self.inputs if tensor.name == "stop")
        return self.model.kind == "tensorrt_llm" and any(stops)


@dataclass(frozen=True)
class Row:
    request: Request
    streams: bool
    with_prompt: bool
    with_logprobs: bool
    end_id: int | None
    warnings: tuple[str, ...]


def rows_of(call: Call, served_model: str) -> list[Row]:
    prompt_name = call.model.required[0][0]
    prompt = next((tensor for tensor in call.inputs if tensor.name == prompt_name), None)
    if prompt is None:
        raise InvalidRequest(f"`{prompt_name}` is required.", prompt_name)
    batch = (
        len(prompt.values)
        if call.model.kind == "ensemble"
        else prompt.shape[0]
        if len(prompt.shape) > 1
        else 1
    )
    if not 1 <= batch <= MAX_BATCH:
        raise InvalidRequest(
            f"A batch has 1 to {MAX_BATCH} rows, and `{prompt_name}` has {batch}.", prompt_name
        )
    for name in set(call.wanted_outputs) - {name for name, _, _ in call.model.outputs}:
        raise UnsupportedParameter(f"`{name[:100]}` is not an output of {call.model.name}.", name[:100])
    return [_row(call.model, _values(call.inputs, index, batch), served_model) for index in range(batch)]


def _values(inputs: list[Tensor], index: int, batch: int) -> dict[str, Any]:
    row = {}
    for tensor in inputs:
        values = tensor.values
        if len(values) > 1 and batch > 1:
            if tensor.shape[0] != batch:
                raise InvalidRequest(f"`{tensor.name}` does not have the batch's {batch} rows.", tensor.name)
            values = values[index * len(values) // batch : (index + 1) * len(values) // batch]
        if values:
            row[tensor.name] = values if tensor.name in _LISTS or len(values) > 1 else values[0]
    return row


def _row(model: Model, given: dict[str, Any], served_model: str) -> Row:
    their_names = {ours: theirs for theirs, ours in _OUR_NAMES.items() if theirs in given}
    their_names |= {"prompt": model.required[0][0], "stop": "stop_words", "stop_token_ids": "end_id"}
    values = {_OUR_NAMES.get(name, name): value for name, value in given.items() if name not in _MEANINGLESS}
    warnings = []
    for name in sorted((_PASSED_ON - {"seed"} | {"end_id"}) & values.keys()):
        if isinstance(values[name], int | float) and abs(values[name]) > _ABSURD:
            warnings.append(f"`{their_names.get(name, name)}` is {values.pop(name)}, so its default is used.")

    fields = {name: values.pop(name) for name in _PASSED_ON & values.keys()}
    fields = {"max_tokens": _DEFAULT_MAX_TOKENS, "repetition_penalty": 1, "min_p": 0} | _decoding(fields)
    fields |= {"prompt": _prompt(model, values), "include_stop_str_in_output": True} | _guide(values)
    for theirs, ours in [("stop_words", "stop"), ("bad_words", "bad_words")]:
        fields[ours] = [word for word in values.pop(theirs, ()) if word != ""]
    end_id = values.pop("end_id", -1 if model.kind == "tensorrt_llm" else None)
    if end_id is not None and not fields.keys() & {*_GUIDES.values()}:
        fields |= {"ignore_eos": True, "stop_token_ids": [] if end_id == -1 else [end_id]}
    stops, banned = (_word_list(name, values.pop(name, [])) for name in ("stop_words_list", "bad_words_list"))
    streams, excluded, logprobs = (
        bool(values.pop(name, False)) for name in ("stream", "exclude_input_in_output", "return_log_probs")
    )
    # What is left is an option that we lack, which matters only if it asks for something.
    for name in sorted(name for name, value in values.items() if value not in (0, "")):
        raise UnsupportedParameter(f"`{name[:100]}` is not supported.", name[:100])

    request = parse_translated(NativeBody, fields, their_names).to_request(served_model, random_seed())
    if stops and request.sampling.beam_width > 1:
        raise UnsupportedParameter("`stop_words_list` cannot be combined with beams.", "stop_words_list")
    sampling = replace(request.sampling, stop_sequences=stops, banned_sequences=banned)
    request = replace(request, sampling=sampling, cap_max_tokens=True)
    return Row(request, streams, not excluded, logprobs, end_id, tuple(warnings))


def _decoding(fields: dict[str, Any]) -> dict[str, Any]:
    """Only top-k or top-p turns sampling on, and a top-p of 0 means none."""
    top_k, top_p = fields.get("top_k") or 0, fields.get("top_p") or 0
    if fields.get("beam_width", 1) not in (0, 1):
        return {"n": fields["beam_width"]} | fields | {"temperature": 0, "top_k": 0, "top_p": 1}
    fields |= {"beam_width": None, "length_penalty": None, "top_k": top_k, "top_p": top_p or 1}
    return {"temperature": 1} | fields if top_k or top_p else fields | {"temperature": 0}


def _prompt(model: Model, values: dict[str, Any]) -> Any:
    if model.kind == "ensemble":
        if not isinstance(text := values.pop("text_input"), str):
            raise InvalidRequest("`text_input` must be BYTES.", "text_input")
        return text
    ids, length = values.pop("input_ids", []), values.pop("input_lengths", None)
    if length is not None and not (type(length) is int and 0 <= length <= len(ids)):
        raise InvalidRequest("`input_lengths` must be a count within `input_ids`.", "input_lengths")
    return [ids[:length]]


def _guide(values: dict[str, Any]) -> dict[str, Any]:
    kind, guide = values.pop("guided_decoding_guide_type", ""), values.pop("guided_decoding_guide", "")
    if kind in ("", "json"):
        return {"guided_json": {"type": "object"}} if kind else {}
    if not isinstance(kind, str) or kind not in _GUIDES:
        raise UnsupportedParameter(
            "A guide's type must be json, json_schema or regex.", "guided_decoding_guide_type"
        )
    return {_GUIDES[kind]: guide}


def _word_list(name: str, flat: list[Any]) -> tuple[tuple[int, ...], ...]:
    """Two rows: all words' ids joined, then where each word ends, padded with -1."""
    ids, ends = flat[: len(flat) // 2], flat[len(flat) // 2 :]
    if len(ids) != len(ends) or len(ids) > _MOST_WORD_TOKENS or set(map(type, flat)) - {int}:
        raise InvalidRequest(f"`{name}` must be two rows of up to {_MOST_WORD_TOKENS} integers.", name)
    words = tuple(tuple(ids[start:end]) for start, end in pairwise([0, *(end for end in ends if end > 0)]))
    if not all(word and min(word) >= 0 and max(word) < 2**31 for word in words):
        raise InvalidRequest(f"`{name}` has offsets that do not rise, or ids out of range.", name)
    return words
