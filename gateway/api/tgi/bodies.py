"""TGI's request body, translated to the shared fields."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Request
from tokenline.schemas.generation import GenerationBody, TokenCount, TopLogprobs
from tokenline.schemas.reading import Strict, parse_translated

_OUR_NAMES = {"max_new_tokens": "max_tokens", "truncate": "truncate_prompt_tokens", "best_of": "n"}
_PASSED_ON = {
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
    "repetition_penalty",
    "frequency_penalty",
    "stop",
    "seed",
}
_TGI_NAMES = {ours: theirs for theirs, ours in _OUR_NAMES.items()} | {
    "prompt": "inputs",
    "guided_json": "grammar",
    "guided_regex": "grammar",
}


def tgi_name(param: str | None) -> str | None:
    return _TGI_NAMES.get(param or "", param)


class Grammar(Strict):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Any

    def fields(self) -> dict[str, Any]:
        if self.type == "regex":
            return {"guided_regex": self.value}
        named = self.type == "json_schema" and isinstance(self.value, dict) and self.value.get("schema")
        return {"guided_json": named or self.value}


class Parameters(Strict):
    neutral: ClassVar = {"watermark": (False,)}

    do_sample: bool = False
    temperature: Annotated[float, Field(gt=0)] = 1.0
    top_k: Annotated[int, Field(gt=0)] | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float | None = None
    max_new_tokens: TokenCount | None = None
    stop: list[str] | None = None
    truncate: TokenCount | None = None
    return_full_text: bool | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    best_of: int = 1
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopLogprobs = 0
    grammar: Grammar | None = None

    @property
    def samples(self) -> bool:
        """As in TGI, any of these turns sampling on, whatever `do_sample` says."""
        filters = (self.top_k, self.top_p, self.typical_p)
        return self.do_sample or self.temperature != 1 or any(value is not None for value in filters)


class GenerateBody(Strict):
    inputs: Annotated[str, Field(min_length=1)]
    # TGI samples when the key is absent, and is greedy when it is empty.
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False

    def to_request(self, served_model: str, random_seed: int, streamed: bool) -> Request:
        given = self.parameters
        if given.best_of > 1 and (streamed or not given.samples):
            raise InvalidRequest("`best_of` above 1 needs sampling, and cannot be streamed.", "best_of")
        if given.decoder_input_details and streamed:
            raise InvalidRequest("`decoder_input_details` cannot be streamed.", "decoder_input_details")
        fields = {_OUR_NAMES.get(name, name): getattr(given, name) for name in _PASSED_ON | _OUR_NAMES.keys()}
        # TGI takes no defaults from the model's generation_config.json.
        fields |= {"top_k": given.top_k or 0, "top_p": 1 if given.top_p is None else given.top_p, "min_p": 0}
        fields |= {
            "temperature": given.temperature if given.samples else 0,
            "include_stop_str_in_output": True,
        }
        body = parse_translated(
            GenerationBody, fields | (given.grammar.fields() if given.grammar else {}), _TGI_NAMES
        )
        return body.request(
            served_model, random_seed, (self.inputs,), given.top_n_tokens, echo=given.decoder_input_details
        )
