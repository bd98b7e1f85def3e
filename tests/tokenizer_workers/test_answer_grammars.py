"""Schemas, EBNF and Lark, as requests give them."""

import json

import pytest

from tests.support.grammar_replies import tool
from tokenline.errors import InvalidRequest
from tokenline.protocol.request import Constraint


def of_schema(vocabulary, schema):
    return vocabulary.planner.answer(Constraint("guided_json", schema=schema))


@pytest.mark.parametrize(
    "keywords",
    [
        {"propertyNames": {"type": "string"}},
        {"propertyNames": {"type": "string", "minLength": 0, "title": "Key"}},
        {"propertyNames": True, "unevaluatedProperties": {}, "unevaluatedItems": True},
        {"format": "uri-reference", "contentMediaType": "text/html", "contentEncoding": "base64"},
        {"uniqueItems": False, "minContains": 2},
        {"uniqueItems": True, "type": "object"},
        {"minProperties": 0, "dependentRequired": {"a": []}, "dependencies": {}},
        {"$schema": "http://json-schema.org/draft-04/schema#", "$id": "no URI", "$comment": "Hi"},
        {"x-order": 1, "x-guidance": {"lenient": 7}, "examples": [{"not": {}}], "default": {"if": 1}},
        {"if": {"required": ["a"]}},
        {"then": False, "not": False, "maximum": 1.7976931348623157e308},
        {"$defs": {"unused": {"uniqueItems": True}}},
    ],
)
def test_keywords_that_constrain_nothing_pass(vocabulary, keywords):
    inner = {"properties": {"a": {"type": "integer"}}} | keywords
    for schema, wrap in [(inner, "{}"), ({"type": "array", "items": {"anyOf": [inner]}}, "[{}]")]:
        grammar = of_schema(vocabulary, schema)
        assert vocabulary.allows(grammar, wrap.format('{"a": 1}'))
        assert not vocabulary.allows(grammar, wrap.format('{"a": "x"}'))


def test_the_look_aheads_that_pydantic_and_zod_write_are_enforced(vocabulary):
    pattern = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
    email = {"type": "string", "format": "email", "pattern": pattern}
    for schema, fitting, others in [
        (email, "a.b@c.de", [".a@c.de", "a..b@c.de", "a@c.d"]),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", ["-.", "", "1x"]),
    ]:
        grammar = of_schema(vocabulary, schema)
        assert vocabulary.allows(grammar, json.dumps(fitting))
        assert not any(vocabulary.allows(grammar, json.dumps(other)) for other in others)
        assert (
            vocabulary.plan([tool("f", {"properties": {"a": schema}})], None, "glm").output_parser.tool_format
            == "glm"
        )


def test_an_answer_may_have_to_spell_a_marker(any_vocabulary):
    grammar = any_vocabulary.planner.answer(Constraint("guided_choice", choices=("a <think> b",)))
    assert any_vocabulary.allows(grammar, list(b"a <think> b"))


def test_properties_and_values_may_have_the_names_of_keywords(vocabulary):
    value = dict.fromkeys(["title", "format", "not", "x-a", "$ref", "uniqueItems"], False)
    properties = {name: {"const": False} for name in value}
    for schema in [{"type": "object", "properties": properties, "required": list(value)}, {"const": value}]:
        grammar = of_schema(vocabulary, schema)
        assert vocabulary.allows(grammar, json.dumps(value))
        assert not vocabulary.allows(grammar, json.dumps(value | {"title": True}))


@pytest.mark.parametrize(
    "reference", ["#/definitions/a~1b", "#/components/0", "#count", "count.json", "#/items/prefixItems/0"]
)
def test_a_reference_may_point_anywhere(vocabulary, reference):
    count = {"type": "integer", "format": "int32", "$anchor": "count", "$id": "count.json"}
    schema = {"definitions": {"a/b": count}, "components": [count], "items": {"prefixItems": [count]}}
    grammar = of_schema(vocabulary, schema | {"$ref": reference})
    assert vocabulary.allows(grammar, "3") and not vocabulary.allows(grammar, '"3"')


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"propertyNames": {"maxLength": 3}}, "propertyNames"),
        ({"not": {"type": "null"}}, "not"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "if"),
        ({"contains": {}}, "contains"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 2}]}, "oneOf"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"type": "string", "pattern": "(a"}, "pattern"),
        ({"type": "object", "properties": {"a": {}}, "minProperties": 1}, "minProperties"),
        ({"type": "text"}, "type"),
        ({"$ref": "#/nowhere"}, "$ref"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named(vocabulary, schema, keyword):
    schema = {"properties": {"p": schema}}
    with pytest.raises(InvalidRequest) as as_form:
        of_schema(vocabulary, schema)
    with pytest.raises(InvalidRequest) as as_tool:
        vocabulary.plan([tool("f", schema)], None, "gemma4")
    for error, param in [(as_form.value, "guided_json"), (as_tool.value, "tools")]:
        assert error.param == param and f"`{keyword}`" in error.message
        assert not any(
            internal in error.message for internal in ["%json", "start:", "rule_", "coerce", " | "]
        )
    assert vocabulary.plan([tool("f", schema, strict=False), tool("g", {})], None, "gemma4").grammar


@pytest.mark.parametrize(
    ("text", "fitting", "other"),
    [
        ('\n    root ::= "SELECT " column\n\n    column ::= "a" | "b"  # Two\n    ', "SELECT b", "SELECT c"),
        ('root ::= word "x"\nword ::= [a-z]+', "axbx", "axb"),
        ('root ::= "(" root ")" | [0-9]{1,2}', "((12))", "((1)"),
        ('\n    ?start: "a::=" NUMBER\n    %import common.NUMBER\n    %ignore " "\n', "a::= 12", "a::=b"),
        ('sum: DIGIT ("+" DIGIT)*\nDIGIT: /[0-9]/', "1+2", "1+"),
    ],
)
def test_ebnf_and_lark_are_enforced_alone_and_after_a_thought(vocabulary, text, fitting, other):
    constraint = Constraint("guided_grammar", grammar=text)
    after_thought = vocabulary.plan(form=constraint, reasoning="think").grammar
    for grammar, thought in [
        (vocabulary.planner.answer(constraint), ""),
        (after_thought, "<think>Hm</think>"),
    ]:
        assert vocabulary.allows(grammar, thought + fitting)
        assert not vocabulary.allows(grammar, thought + other)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rule"),
        ('{"grammars": []}', "no rule"),
        ("root ::= missing", "'missing' not found"),
        ('other ::= "a"', "'root'"),
        ('root ::= ("a"', "not valid EBNF"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        ('start: "a"\nnext: missing (', "line 2"),
        ("start: missing", "missing"),
        ('root ::= "c"{40000}', "forces more than"),
    ],
    ids=range(9),
)
def test_a_bad_grammar_is_refused_with_its_cause(vocabulary, text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        vocabulary.planner.answer(Constraint("guided_grammar", grammar=text))
