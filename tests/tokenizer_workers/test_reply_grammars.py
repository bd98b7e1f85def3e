"""What a reply may be, in every format for reasoning and for tool calls."""

import json

import jsonschema
import pytest

from tests.support.grammar_replies import tool
from tests.support.parsed_replies import Parsed, parse
from tokenline.protocol.reply_formats import REASONING_FORMATS, TOOL_FORMATS
from tokenline.protocol.request import Constraint


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def as_json(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def as_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def tagged(template, arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    return "".join(template.format(key, text) for key, text in texts.items())


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


XML_PARAMETER = "<parameter={}>\n{}\n</parameter>\n"
GLM_ARGUMENT = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
# For each format: what comes first, one call, what is between two, and what comes last.
SYNTAXES = {
    "hermes": ("", lambda *call: f"<tool_call>\n{as_json(*call)}\n</tool_call>", "\n", ""),
    "llama3": ("", lambda *call: as_json(*call, key="parameters"), "; ", ""),
    "pythonic": ("[", as_python, ", ", "]"),
    "mistral": ("", lambda name, values: f"[TOOL_CALLS]{name}[ARGS]{dumps(values)}", "", ""),
    "granite": ("<|tool_call|>[", as_json, ", ", "]"),
    "qwen3_xml": (
        "",
        lambda name, values: (
            f"<tool_call>\n<function={name}>\n{tagged(XML_PARAMETER, values)}</function>\n</tool_call>"
        ),
        "\n",
        "",
    ),
    "harmony": (
        "",
        lambda name, values: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(values)}"
        ),
        None,
        "",
    ),
    "gemma4": ("", lambda name, values: f"<|tool_call>call:{name}{as_gemma(values)}<tool_call|>", "", ""),
    "glm": (
        "",
        lambda name, values: f"<tool_call>{name}\n{tagged(GLM_ARGUMENT, values)}</tool_call>",
        "\n",
        "",
    ),
    "olmo3": ("<function_calls>", as_python, "\n", "</function_calls>"),
    "lfm2": ("<|tool_call_start|>[", as_python, ", ", "]<|tool_call_end|>"),
    "phi4_mini": ("<|tool_call|>[", as_json, ", ", "]<|/tool_call|>"),
}
THOUGHTS = {
    "think": ("<think>", "</think>\n\n"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "granite": ("Here is my thought process:", "Here is my response: "),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}
WEATHER = closed(city={"type": "string"}, days={"type": "integer", "maximum": 9}, unit={"enum": ["c", "f"]})
WEATHER["required"].remove("unit")
TOOLS = [tool("get", WEATHER), tool("get_any", closed(a={"type": "integer"}), strict=False), tool("now", {})]
GOOD = {"city": "Zü <b> x", "days": 3, "unit": "c"}
FORM = Constraint("response_format", schema=closed(n={"type": "integer"}))


def written(tool_format, *calls):
    first, write, between, last = SYNTAXES[tool_format]
    return first + (between or "").join(write(*call) for call in calls) + last


def as_content(tool_format, text):
    return f"<|channel|>final<|message|>{text}" if tool_format == "harmony" else text


def test_every_format_is_covered():
    assert SYNTAXES.keys() == TOOL_FORMATS.keys() and THOUGHTS.keys() == REASONING_FORMATS.keys()


@pytest.mark.parametrize("form", [None, FORM], ids=["text", "form"])
@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_a_strict_call_must_fit(any_vocabulary, tool_format, form):
    plan = any_vocabulary.plan(TOOLS, form, tool_format)
    assert (plan.output_parser.tool_format, plan.output_parser.has_constrained_answer) == (
        tool_format,
        bool(form),
    )

    def allows(*calls):
        return any_vocabulary.allows(plan.grammar, written(tool_format, *calls))

    assert allows(("get", GOOD)) and allows(("get", {"city": "", "days": -1})) and allows(("now", {}))
    assert allows(("get_any", {"b": "loose", "c": [1, 2]}))
    assert tool_format == "harmony" or allows(("get", GOOD), ("now", {}), ("get", GOOD))
    for wrong in [{"days": 10}, {"days": "x"}, {"unit": "k"}, {"zone": 1}]:
        assert not allows(("get", GOOD | wrong))
    assert not allows(("get", {"city": "a"})) and not allows(("now", {"a": 1}))
    # To Llama's parser, an object that names no tool is text.
    assert allows(("other", {})) == (tool_format == "llama3" and not form)
    assert any_vocabulary.allows(plan.grammar, as_content(tool_format, '{"n": 1}'))
    for text in ["It is <b>warm</b> [1].\n", '{"n": "x"}', "[1] see", ""]:
        assert any_vocabulary.allows(plan.grammar, as_content(tool_format, text)) == (not form)


@pytest.mark.parametrize("tool_format", sorted(TOOL_FORMATS.keys() - {"harmony", "llama3"}))
def test_allowed_tools_and_a_single_call_hold(vocabulary, tool_format):
    plan = vocabulary.plan(TOOLS, None, tool_format, allowed_tools=("now",), single_call=True)
    assert plan.output_parser.tool_names == ("now",) and plan.output_parser.single_call
    assert vocabulary.allows(plan.grammar, written(tool_format, ("now", {})))
    assert not vocabulary.allows(plan.grammar, written(tool_format, ("now", {}), ("now", {})))
    assert not vocabulary.allows(plan.grammar, written(tool_format, ("get", GOOD)))


@pytest.mark.parametrize(
    ("tool_format", "reply"),
    [
        ("hermes", 'Let me see.\n<tool_call>{"name":"get","arguments":{"city":"a","days":1}}</tool_call>'),
        ("llama3", '<|python_tag|>{"name": "now", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "now", "arguments": {}}, {"name": "now", "arguments": {}}]'),
        ("phi4_mini", 'functools[{"name": "now", "arguments": {}}]'),
        ("pythonic", '[get(city="a",days=1)]'),
        ("glm", "<tool_call>get_any<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
        ("qwen3_xml", "<function=now>\n</function>\n</tool_call>"),
        ("harmony", " to=functions.now<|channel|>commentary json<|message|>{}"),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now<|message|>{}",
        ),
    ],
)
def test_other_spellings_of_a_call_are_enforced_too(any_vocabulary, tool_format, reply):
    grammar = any_vocabulary.plan(TOOLS, None, tool_format, "think").grammar
    assert any_vocabulary.allows(grammar, reply)
    assert not any_vocabulary.allows(grammar, reply.replace("now", "then").replace("get", "put"))


@pytest.mark.parametrize("form", [None, FORM], ids=["text", "form"])
@pytest.mark.parametrize(
    ("tool_format", "reply"),
    [
        ("mistral", "[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{}"),
        ("mistral", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a1B2c3D4e"}]'),
        ("hermes", f"\n{written('hermes', ('now', {}))}"),
        ("hermes", f"{written('hermes', ('now', {}))}\n"),
        ("qwen3_xml", f"{written('qwen3_xml', ('now', {}))}\n"),
        ("llama3", f"{written('llama3', ('now', {}))}\n"),
    ],
)
def test_the_ids_and_space_that_a_model_is_used_to_are_allowed(any_vocabulary, tool_format, reply, form):
    plan = any_vocabulary.plan(TOOLS, form, tool_format, "think")
    assert any_vocabulary.allows(plan.grammar, reply)
    assert parse([reply], plan.output_parser) == Parsed(calls=[("now", "{}")], finish_reason="tool_calls")


@pytest.mark.parametrize(
    ("schema", "value", "wrong"),
    [
        ({"type": "boolean"}, True, None),
        ({"const": False}, False, True),
        ({"type": ["integer", "null"]}, None, True),
        ({"enum": ["a", None]}, None, False),
        ({"type": ["string", "boolean"], "maxLength": 2}, True, None),
    ],
)
def test_qwens_constants_may_be_pythons(any_vocabulary, schema, value, wrong):
    plan = any_vocabulary.plan([tool("f", closed(a=schema))], None, "qwen3_xml")
    reply = written("qwen3_xml", ("f", {"a": repr(value)}))
    assert any_vocabulary.allows(plan.grammar, reply)
    assert parse([reply], plan.output_parser).calls == [("f", dumps({"a": value}))]
    assert not any_vocabulary.allows(plan.grammar, written("qwen3_xml", ("f", {"a": repr(wrong)})))


def test_spelling_a_marker_out_is_no_way_around(vocabulary):
    grammar = vocabulary.plan(TOOLS, None, "hermes").grammar
    assert vocabulary.allows(grammar, list(b"<tool_calls>"))
    assert not vocabulary.allows(grammar, list(b'<tool_call>{"name": "get", "arguments": {}}'))


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("reasoning", REASONING_FORMATS)
def test_a_form_starts_after_the_reasoning(any_vocabulary, reasoning, is_open):
    opening, closing = THOUGHTS[reasoning]
    plan = any_vocabulary.plan(form=FORM, reasoning=reasoning, is_open=is_open)
    thought = ("" if is_open else opening) + " Perhaps {four} <\n"
    assert plan.output_parser.reasoning_format == reasoning
    assert any_vocabulary.allows(plan.grammar, thought + closing + '{"n": 4}')
    for wrong in [thought, thought + closing, thought + closing + "four", thought + closing + '{"n": 4}.']:
        assert not any_vocabulary.allows(plan.grammar, wrong)
    assert any_vocabulary.allows(plan.grammar, as_content(reasoning, '{"n": 4}')) == (not is_open)


@pytest.mark.parametrize("form", [None, FORM], ids=["text", "form"])
@pytest.mark.parametrize("closing", ["</think>\n\n", ""])
def test_a_call_is_enforced_after_a_thought_or_inside_it(any_vocabulary, form, closing):
    grammar = any_vocabulary.plan(TOOLS, form, "hermes", "think").grammar
    for arguments, fits in [(GOOD, True), ({}, False)]:
        reply = f"\n<think>Hm.{closing}{written('hermes', ('get', arguments))}"
        assert any_vocabulary.allows(grammar, reply) == fits
    draft = f"<think>Maybe {written('hermes', ('now', {}))}, or not.</think>"
    assert any_vocabulary.allows(grammar, draft + '{"n": 1}')


def test_a_required_call_follows_the_reasoning_and_leaves_no_room_for_an_answer(any_vocabulary):
    plan = any_vocabulary.plan(TOOLS, FORM, "glm", "think", is_open=True, required_tools=("get_any",))
    assert (plan.output_parser.tool_format, plan.output_parser.has_constrained_answer) == ("glm", False)
    assert any_vocabulary.allows(plan.grammar, "Hm</think>" + as_json("get_any", {"a": 1}))
    for wrong in ['{"n": 1}', as_json("get_any", {"a": "x"}), as_json("now", {})]:
        assert not any_vocabulary.allows(plan.grammar, "Hm</think>" + wrong)

    plan = any_vocabulary.plan(TOOLS, None, "harmony", required_tools=("now",))
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    assert any_vocabulary.allows(plan.grammar, thought + written("harmony", ("now", {})))
    assert not any_vocabulary.allows(plan.grammar, thought + as_content("harmony", "No."))


@pytest.mark.parametrize("tool_format", sorted(TOOL_FORMATS.keys() - {"harmony"}))
def test_a_required_call_is_in_the_models_own_format_or_in_json(any_vocabulary, tool_format):
    plan = any_vocabulary.plan(TOOLS, None, tool_format, "think", required_tools=("get", "now"))
    calls = [("get", GOOD), ("now", {})]
    replies = {
        written(tool_format, *calls): calls,
        f"<think>Hm</think>\n{written(tool_format, *calls)}": calls,
    }
    if tool_format not in ("llama3", "pythonic"):
        replies[as_json(*calls[0])] = calls[:1]
        replies[f"<think>Hm</think>[{as_json(*calls[0])}, {as_json(*calls[1])}]"] = calls
        replies[f"<think>Hm{written(tool_format, *calls)}"] = calls
    for reply, expected in replies.items():
        assert any_vocabulary.allows(plan.grammar, reply), reply
        parsed = parse(list(reply), plan.output_parser)
        assert [(name, json.loads(arguments)) for name, arguments in parsed.calls] == expected
        assert (parsed.content, parsed.finish_reason) == ("", "tool_calls")
    for wrong in [
        "",
        " ",
        "No.",
        written(tool_format, ("get", {})),
        written(tool_format, ("get_any", {"a": 1})),
    ]:
        assert not any_vocabulary.allows(plan.grammar, wrong)


@pytest.mark.parametrize(
    ("tool_format", "fallback"), [("qwen3_xml", "hermes"), ("gemma4", "json"), ("lfm2", "json")]
)
def test_a_schema_that_a_syntax_cannot_express_is_enforced_as_json(vocabulary, tool_format, fallback):
    schema = {"patternProperties": {"^a": {"type": "integer"}}, "additionalProperties": False}
    plan = vocabulary.plan([tool("f", schema)], None, tool_format)
    assert plan.output_parser.tool_format == fallback
    write = SYNTAXES["hermes"][1] if fallback == "hermes" else as_json
    assert vocabulary.allows(plan.grammar, write("f", {"ab": 1})) and vocabulary.allows(plan.grammar, "Hello")
    assert not vocabulary.allows(plan.grammar, write("f", {"ab": "x"}))


@pytest.mark.parametrize(
    ("tool_format", "schema", "fallback"),
    [
        ("qwen3_xml", closed(**{f"p{index}": {"type": "null"} for index in range(3000)}), "hermes"),
        ("gemma4", closed(a={"type": "array", "prefixItems": [{"type": "null"}] * 3000}), "json"),
    ],
    ids=["keys", "items"],
)
def test_a_schema_too_long_for_llguidances_stack_is_enforced_as_json(
    vocabulary, tool_format, schema, fallback
):
    assert vocabulary.plan([tool("f", schema)], None, tool_format).output_parser.tool_format == fallback


NODE = closed(
    label={"type": "string", "maxLength": 3}, next={"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}
)
AGENT_SCHEMA = closed(
    at={"type": "string", "format": "date-time", "title": "At"},
    code={"type": "string", "pattern": r"^[A-Z]{2}\d$|^x/y$"},
    colour={"$ref": "#/$defs/Colour", "description": "A colour"},
    flag={"type": ["boolean", "null"], "default": None},
    key={"type": ["string", "integer"]},
    mixed={"enum": ["a", "b c", None]},
    node={"allOf": [{"$ref": "#/$defs/Node"}]},
    note={"anyOf": [{"type": "string", "minLength": 2, "format": "path"}, {"type": "null"}]},
    pair={
        "type": "array",
        "prefixItems": [{"type": "integer"}, {"const": "x"}],
        "minItems": 2,
        "maxItems": 2,
    },
    ratio={"type": "number", "minimum": 0, "maximum": 1},
    scores={
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": {"type": "integer"},
    },
    tags={"anyOf": [{"type": "array", "items": {"type": "string"}, "minItems": 1}, {"const": "all"}]},
    **{name: {"type": "string", "format": name} for name in ["date", "ipv4", "ipv6", "uuid"]},
) | {"$defs": {"Node": NODE, "Colour": {"type": "string", "enum": ["red", "redder"]}}, "title": "Arguments"}


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", ["hermes", "qwen3_xml", "glm", "gemma4", "pythonic"])
def test_dozens_of_an_agents_tools_keep_the_models_own_format(vocabulary, tool_format):
    schemas = [AGENT_SCHEMA | {"required": [key]} for key in AGENT_SCHEMA["properties"]] * 3
    tools = [tool(f"tool_{index}", schema) for index, schema in enumerate(schemas)]
    assert vocabulary.plan(tools, FORM, tool_format, "think").output_parser.tool_format == tool_format


@pytest.mark.parametrize("marker_kind", ["special", "text"])
@pytest.mark.parametrize("tool_format", TOOL_FORMATS)
def test_whatever_the_grammar_allows_is_parsed_into_arguments_that_fit(
    vocabularies, marker_kind, tool_format
):
    vocabulary = vocabularies[marker_kind]
    plan = vocabulary.plan([tool("act", AGENT_SCHEMA)], None, tool_format, single_call=True)
    assert plan.output_parser.tool_format == tool_format
    beginning = written(tool_format, ("act", {"at": ""})).partition("act")[0] + "act"
    if tool_format in ("llama3", "pythonic"):
        # Up to here it could still be text.
        beginning += '"' if tool_format == "llama3" else "("
    validator = jsonschema.Draft202012Validator(
        AGENT_SCHEMA, format_checker=jsonschema.FormatChecker(["ipv4", "uuid"])
    )
    replies = list(
        filter(None, (vocabulary.random_reply(plan.grammar, beginning, seed) for seed in range(4)))
    )
    assert replies
    for reply in replies:
        ((name, arguments),) = parse([reply], plan.output_parser).calls
        assert name == "act"
        validator.validate(json.loads(arguments))
