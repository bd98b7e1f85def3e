"""The fields that ask for a reply of a certain form, in OpenAI's spelling and in vLLM's."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json, to_json

from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Constraint
from tokenline.schemas.free_form import JsonObject
from tokenline.schemas.limits import MAX_GRAMMAR_CHARACTERS, MAX_GUIDED_CHOICES
from tokenline.schemas.reading import StrictModel


def _as_schema(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # Indentation is not held against a schema that comes as an object either.
    if len(value) - sum(map(value.count, " \t\r\n")) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"Input is over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    # Unlike json.loads, this refuses half a surrogate pair, which nothing downstream could encode.
    return from_json(value)


Schema = Annotated[JsonObject, BeforeValidator(_as_schema)]
Choices = Annotated[
    list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=MAX_GUIDED_CHOICES)
]


def check_grammar_size(value: object, param: str) -> None:
    # The compact form is the shorter of the two, and many times faster to write.
    if len(to_json(value)) > MAX_GRAMMAR_CHARACTERS or len(json.dumps(value)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"`{param}` is over the limit of {MAX_GRAMMAR_CHARACTERS} characters.", param)


class NamedSchema(StrictModel):
    # A schema is always enforced, so `strict` has nothing to add.
    ignored_fields: ClassVar = frozenset({"name", "description", "strict"})

    definition: Schema = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Where TGI's clients put a schema.
    value: Schema | None = None

    def constraints(self) -> list[Constraint]:
        param = "response_format"
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest("`json_schema` goes with the type `json_schema`, and only that.", param)
        constraints = []
        if self.json_schema:
            constraints.append(Constraint(param, schema=self.json_schema.definition))
        if self.value:
            constraints.append(Constraint(param, schema=self.value))
        elif self.type == "json_object":
            constraints.append(Constraint(param, schema={"type": "object"}))
        return constraints


class StructuredOutputs(StrictModel):
    # JSON has one fixed spacing anyway, and there is one back end.
    hints: ClassVar = frozenset({"disable_any_whitespace", "disable_fallback", "backend"})
    no_op_values: ClassVar = {"disable_additional_properties": (False,)}
    unsupported_fields: ClassVar = frozenset({"whitespace_pattern", "structural_tag"})

    definition: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        param = "structured_outputs"
        constraints = []
        if self.definition is not None:
            constraints.append(Constraint(param, schema=self.definition))
        if self.json_object:
            constraints.append(Constraint(param, schema={"type": "object"}))
        if self.regex is not None:
            constraints.append(Constraint(param, regex=self.regex))
        if self.choice:
            constraints.append(Constraint(param, choices=tuple(self.choice)))
        if self.grammar is not None:
            constraints.append(Constraint(param, grammar=self.grammar))
        return constraints


class ConstraintFields(StrictModel):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        constraints = self._requested_constraints()
        if not constraints:
            return None
        if len(constraints) > 1:
            param = constraints[1].param
            raise InvalidRequest(f"`{param}` asks for a second form of reply; give one.", param)
        (constraint,) = constraints
        check_grammar_size(vars(constraint), constraint.param)
        return constraint

    def _requested_constraints(self) -> list[Constraint]:
        constraints = self.response_format.constraints() + self.structured_outputs.constraints()
        if self.guided_json is not None:
            constraints.append(Constraint("guided_json", schema=self.guided_json))
        if self.guided_regex is not None:
            constraints.append(Constraint("guided_regex", regex=self.guided_regex))
        if self.guided_choice:
            constraints.append(Constraint("guided_choice", choices=tuple(self.guided_choice)))
        if self.guided_grammar is not None:
            constraints.append(Constraint("guided_grammar", grammar=self.guided_grammar))
        return constraints
