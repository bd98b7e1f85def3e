"""TGI's request body, translated to the shared fields."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Request
from tokenline.schemas.foreign_fields import NO_OP_VALUES
from tokenline.schemas.free_form import JsonValue
from tokenline.schemas.generation import ANY_MODEL, GenerationBody, TokenCount, TopLogprobs
from tokenline.schemas.limits import MAX_STOPS
from tokenline.schemas.reading import StrictModel, parse_translated

# By the native name of each field.
TGI_NAMES = {
    "max_tokens": "max_new_tokens",
    "truncate_prompt_tokens": "truncate",
    "n": "best_of",
    "prompt": "inputs",
    "guided_json": "grammar",
    "guided_regex": "grammar",
}


class Grammar(StrictModel):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: JsonValue

    def native_fields(self) -> dict[str, Any]:
        if self.type == "regex":
            return {"guided_regex": self.value}
        if self.type == "json_schema" and isinstance(self.value, dict) and self.value.get("schema"):
            return {"guided_json": self.value["schema"]}
        return {"guided_json": self.value}


class Parameters(StrictModel):
    no_op_values: ClassVar = {
        "watermark": (False,),
        "min_p": (0,),
        "presence_penalty": (0,),
        "ignore_eos": (False,),
    }
    # The shared fields that TGI lacks.
    unsupported_fields: ClassVar = frozenset(
        {*GenerationBody.model_fields, *NO_OP_VALUES, "min_new_tokens", "num_beams"} - {"model"}
    )

    do_sample: bool = False
    temperature: Annotated[float, Field(gt=0)] = 1.0
    top_k: Annotated[int, Field(gt=0)] | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float | None = None
    max_new_tokens: TokenCount | None = None
    stop: Annotated[list[str], Field(max_length=MAX_STOPS)] | None = None
    truncate: TokenCount | None = None
    return_full_text: bool | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    best_of: int = 1
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopLogprobs = 0
    grammar: Grammar | None = None
    # The name of an adapter, or of a model.
    adapter_id: str | None = None

    @property
    def uses_sampling(self) -> bool:
        """As in TGI, any of these turns sampling on, whatever `do_sample` says."""
        filters = (self.top_k, self.top_p, self.typical_p)
        return self.do_sample or self.temperature != 1 or any(value is not None for value in filters)

    def native_fields(self) -> dict[str, Any]:
        fields = {
            "max_tokens": self.max_new_tokens,
            "truncate_prompt_tokens": self.truncate,
            "n": self.best_of,
            "seed": self.seed,
            "stop": self.stop,
            "include_stop_str_in_output": True,
            "typical_p": self.typical_p,
            "frequency_penalty": self.frequency_penalty,
            # These are always set, since TGI takes no defaults from the model's generation_config.json.
            "temperature": self.temperature if self.uses_sampling else 0,
            "top_k": self.top_k or 0,
            "top_p": 1 if self.top_p is None else self.top_p,
            "min_p": 0,
            "repetition_penalty": self.repetition_penalty,
        }
        if self.grammar:
            fields |= self.grammar.native_fields()
        return fields


class GenerateBody(StrictModel):
    # These belong in `parameters`.
    unsupported_fields: ClassVar = Parameters.unsupported_fields.union(Parameters.model_fields)

    inputs: Annotated[str, Field(min_length=1)]
    # TGI samples when the key is absent, and is greedy when it is empty.
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False

    def to_request(self, random_seed: int, streamed: bool) -> Request:
        parameters = self.parameters
        if parameters.best_of > 1 and (streamed or not parameters.uses_sampling):
            raise InvalidRequest("`best_of` above 1 needs sampling, and cannot be streamed.", "best_of")
        if parameters.decoder_input_details and streamed:
            raise InvalidRequest("`decoder_input_details` cannot be streamed.", "decoder_input_details")
        native = parse_translated(GenerationBody, parameters.native_fields(), TGI_NAMES)
        return native.build_request(
            ANY_MODEL,
            random_seed,
            prompts=(self.inputs,),
            top_logprobs=parameters.top_n_tokens,
            echo=parameters.decoder_input_details,
        )
