"""The fields that ask for a reply of a certain form, in OpenAI's spelling and in vLLM's."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Constraint
from tokenline.schemas.reading import JsonObject, Strict

MAX_GRAMMAR_CHARACTERS = 200_000


def _as_schema(value: Any) -> Any:
    # Unlike json.loads, this refuses half a surrogate pair, which nothing downstream could encode.
    return from_json(value) if isinstance(value, str) else value


Schema = Annotated[JsonObject, BeforeValidator(_as_schema)]
Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


def check_size(value: object, param: str) -> None:
    if len(json.dumps(value)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"`{param}` is over the limit of {MAX_GRAMMAR_CHARACTERS} characters.", param)


class NamedSchema(Strict):
    # A schema is always enforced, so `strict` has nothing to add.
    notes: ClassVar = frozenset({"name", "description", "strict"})

    definition: Schema = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Where TGI's clients put a schema.
    value: Schema | None = None


class StructuredOutputs(Strict):
    definition: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None


class ConstraintFields(Strict):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    def constraint(self) -> Constraint | None:
        form, outputs, any_object = self.response_format, self.structured_outputs, {"type": "object"}
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise InvalidRequest(
                "`json_schema` goes with the type `json_schema`, and only that.", "response_format"
            )
        options = [
            Constraint("response_format", form.json_schema.definition if form.json_schema else None),
            Constraint("response_format", form.value or (any_object if form.type == "json_object" else None)),
            Constraint("structured_outputs", outputs.definition),
            Constraint("structured_outputs", any_object if outputs.json_object else None),
            Constraint("structured_outputs", regex=outputs.regex),
            Constraint("structured_outputs", choices=tuple(outputs.choice or ())),
            Constraint("guided_json", self.guided_json),
            Constraint("guided_regex", regex=self.guided_regex),
            Constraint("guided_choice", choices=tuple(self.guided_choice or ())),
        ]
        given = [option for option in options if option != Constraint(option.param)]
        if len(given) > 1:
            raise InvalidRequest(
                f"`{given[1].param}` asks for a second form of reply; give one.", given[1].param
            )
        for constraint in given:
            check_size(vars(constraint), constraint.param)
        return given[0] if given else None
