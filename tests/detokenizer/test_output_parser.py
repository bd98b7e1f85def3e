import json
import random
import sys
from functools import partial

import pytest

from detokenizer.parsers.calls import MAX_HELD_ARGUMENTS
from detokenizer.parsers.registry import REASONING_PARSERS, TOOL_PARSERS
from tests.support.parsed_replies import Parsed, Special, cut, parse, reply_events, with_special_tokens
from tokenline.protocol.reply_formats import (
    JSON_TOOL_FORMAT,
    REASONING_FORMATS,
    TOOL_FORMATS,
    OutputParserConfig,
)

F = '{"name": "f", "arguments": {"s": "TEXT", "n": 7}}'
G = '{"name": "g", "arguments": {}}'
PYTHON_F = "f(s='TEXT', n=7)"
# Two calls in each format. Names after a colon are other ways to write it.
REPLIES = {
    "json": f"[{F}, {G}]",
    "hermes": f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
    "llama3": f"{F}; {G}".replace("arguments", "parameters"),
    "llama3:tagged": f"<|python_tag|>{F}\n{G}",
    "pythonic": f"[{PYTHON_F}, g()]",
    "pythonic:tagged": f"<|python_start|>[{PYTHON_F},g()]<|python_end|>",
    "mistral": '[TOOL_CALLS]f[ARGS]{"s": "TEXT", "n": 7}[TOOL_CALLS]g[CALL_ID]abc123456[ARGS]{}',
    "mistral:list": f"[TOOL_CALLS] [{F}, {G}]",
    "mistral:no_args_marker": '[TOOL_CALLS]f{"s": "TEXT", "n": 7}[TOOL_CALLS]g{}',
    "granite": f"<|tool_call|>[{F}, {G}]",
    "granite:3.1": f"<tool_call>[{F}, {G}]",
    "qwen3_xml": "<tool_call>\n<function=f>\n<parameter=s>\nTEXT\n</parameter>\n<parameter=n>\n7\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "harmony": '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "TEXT", "n": 7}'
    "<|call|><|start|>assistant to=functions.g<|channel|>commentary<|message|>{}",
    "gemma4": '<|tool_call>call:f{s:<|"|>TEXT<|"|>,n:7}<tool_call|><|tool_call>call:g{}<tool_call|>',
    "glm": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>TEXT</arg_value><arg_key>n</arg_key>"
    "<arg_value>7</arg_value>\n</tool_call>\n<tool_call>g</tool_call>",
    "olmo3": f"<function_calls>{PYTHON_F}\ng()</function_calls>",
    "lfm2": f"<|tool_call_start|>[{PYTHON_F}, g()]<|tool_call_end|>",
    "lfm2:json": f"<|tool_call_start|>[{F}, {G}]<|tool_call_end|>",
    "phi4_mini": f"<|tool_call|>[{F}, {G}]<|/tool_call|>",
    "phi4_mini:functools": f"functools[{F}, {G}]",
}
UNMARKED = ("json", "llama3", "pythonic")
CALLS = [("f", '{"s": "TEXT", "n": 7}'), ("g", "{}")]
# What opens the thought, and what closes it.
THOUGHTS = {
    "think": ("<think>\n", "\n</think>\n\n"),
    "mistral": ("[THINK]", "[/THINK]"),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "granite": ("Here is my thought process:\n", " Here's my response:\n"),
}
MARKERS = sorted(
    {marker for parser in [*TOOL_PARSERS.values(), *REASONING_PARSERS.values()] for marker in parser.markers}
)
LONG_TEXT = "long é " * MAX_HELD_ARGUMENTS


def config_for(name, reasoning_format="think", schema=None, **options):
    properties = {"s": {"type": "string"}, "n": {"type": "integer"} if schema is None else schema}
    return OutputParserConfig(
        tool_format=name and name.partition(":")[0],
        tool_names=("f", "g"),
        reasoning_format=reasoning_format,
        tool_parameters={"f": {"properties": properties, "$defs": {"loop": {"$ref": "#/$defs/loop"}}}},
        **options,
    )


def parse_text(text, config, ending="stop", **sampling):
    """The result, having checked that it is the same byte by byte."""
    whole = parse([text], config, ending, **sampling)
    assert parse(cut([text], lambda: 1), config, ending, **sampling) == whole
    return whole


def parse_with_special_markers(text, config, **options):
    markers = [marker for marker in MARKERS if marker[0] in "<[" and "=" not in marker]
    parsed = parse(with_special_tokens(text, markers), config, **options)
    assert parsed == parse_text(text, config, **options)
    return parsed


def test_every_format_has_a_parser_and_a_sample():
    tool_formats = {*TOOL_FORMATS, JSON_TOOL_FORMAT}
    assert TOOL_PARSERS.keys() - {None} == tool_formats == {name.partition(":")[0] for name in REPLIES}
    assert REASONING_PARSERS.keys() - {None} == REASONING_FORMATS.keys() == THOUGHTS.keys()


@pytest.mark.parametrize("name", REPLIES)
def test_calls_follow_reasoning_of_any_format_or_none(name):
    called = partial(Parsed, calls=CALLS, finish_reason="tool_calls")
    assert parse_with_special_markers(REPLIES[name], config_for(name, None)) == called()
    for reasoning_format, (opening, closing) in THOUGHTS.items():
        if name == reasoning_format == "harmony":
            closing = "<|end|><|start|>assistant"
        rest = f"So,\nthen{closing}{REPLIES[name]}"
        config = config_for(name, reasoning_format)
        assert parse_with_special_markers(REPLIES[name], config) == called()
        assert parse_with_special_markers(opening + rest, config) == called("So,\nthen")
        config = config_for(name, reasoning_format, starts_in_reasoning=True)
        assert parse_with_special_markers(rest, config) == called("So,\nthen")


@pytest.mark.parametrize("reasoning_format", THOUGHTS)
def test_stop_strings_spare_the_reasoning(reasoning_format):
    opening, closing = THOUGHTS[reasoning_format]
    text = f"{opening}Perhaps four{closing}Yes, four."
    parsed = parse_with_special_markers(text, config_for(None, reasoning_format), stop=("four", "\n"))
    assert parsed == Parsed("Perhaps four", "Yes, ", stop_string="four")
    assert parse_text(text, config_for(None, None)) == Parsed(content=text)


@pytest.mark.parametrize("name", REPLIES)
def test_stop_strings_spare_calls(name):
    parsed = parse_text(REPLIES[name], config_for(name), stop=("TEXT", "\n", "}", "f"))
    assert parsed == Parsed(calls=CALLS, finish_reason="tool_calls")


@pytest.mark.parametrize("name", REPLIES)
def test_a_single_call_ends_the_reply(name):
    parsed = parse_text(REPLIES[name], config_for(name, single_call=True), "length")
    assert parsed == Parsed(calls=CALLS[:1], finish_reason="tool_calls")


@pytest.mark.parametrize(("name", "opener"), [("json", ""), ("hermes", ""), ("hermes", "<tool_call>")])
def test_a_forced_call_streams_at_once(name, opener):
    parsed = parse_text(opener + F[: F.index("XT")], config_for(name, is_call_forced=True), "length")
    assert parsed == Parsed(calls=[("f", '{"s": "TE')], finish_reason="length")


@pytest.mark.parametrize("name", [name for name in REPLIES if name != "json"])
def test_the_token_limit_leaves_only_whole_calls(name):
    reply = REPLIES[name]
    for end in range(reply.index("TEXT"), len(reply)):
        parsed = parse([reply[:end]], config_for(name), "length")
        assert parsed.calls == CALLS[: len(parsed.calls)] and parsed.finish_reason == "length"
    assert parse_text(reply[: reply.index("XT")], config_for(name), "length") == Parsed(
        finish_reason="length"
    )


@pytest.mark.parametrize("name", REPLIES)
def test_long_arguments_stream_and_are_not_called_whole_if_they_break_off(name):
    before, after = REPLIES[name].split("TEXT")
    events = reply_events([before, LONG_TEXT, "a", "b", after], config_for(name))
    streamed = [event["tool_calls"][0]["arguments"] for event in events[1:4]]
    assert streamed[0].endswith(LONG_TEXT) and streamed[1:] == ["a", "b"]
    for ending in ("length", "stop"):
        parsed = parse([before, LONG_TEXT], config_for(name), ending)
        assert parsed == Parsed(calls=[("f", '{"s": "' + LONG_TEXT)], finish_reason=ending)


@pytest.mark.parametrize("name", [name for name in REPLIES if name not in UNMARKED])
def test_a_call_may_end_a_thought_that_was_never_closed(name):
    config = config_for(name, "harmony" if name == "harmony" else "think", starts_in_reasoning=True)
    parsed = parse_with_special_markers(f"Let me see.\n{REPLIES[name]}\n", config)
    assert parsed == Parsed("Let me see.", "", CALLS, "tool_calls")


@pytest.mark.parametrize(
    ("rest", "ending"), [("</think>", "stop"), (" or not", "stop"), ("", "length"), ("<tool_call>{", "stop")]
)
def test_a_call_that_a_thought_goes_on_from_is_a_draft(rest, ending):
    thought = f"Maybe {REPLIES['hermes']}{rest}"
    parsed = parse_text(f"<think>{thought}", config_for("hermes"), ending)
    assert parsed == Parsed(thought.removesuffix("</think>"), finish_reason=ending)


TRICKY = '{"a": ["}", "\\"</tool_call>", {"b": "\\\\"}]}'


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>{G}</tool_call>\n[1] see", "[1] see", [("g", "{}")]),
        ("hermes", f"One.\n<tool_call>{G}</tool_call>Two. ", "One.\nTwo.", [("g", "{}")]),
        ("hermes", f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}', "", [("f", TRICKY)]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\":7}"}', "", [("f", '{"n":7}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a\nb"}}', "", [("f", '{"s": "a\\nb"}')]),
        ("hermes", '<tool_call>{"name": "other", "id": [1], "arguments": null}', "", [("other", "{}")]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"n" 1}}',
            '{"name": "f", "arguments": {"n" 1}}',
            [],
        ),
        ("hermes", '<tool_call>{"x": 1}</tool_call>', '{"x": 1}', []),
        ("hermes", " a <tool_c ", " a <tool_c ", []),
        ("llama3", "<|python_tag|>print(1)", "print(1)", []),
        ("llama3", ' {"name": "Ada", "age": 3}', ' {"name": "Ada", "age": 3}', []),
        ("llama3", f"Like {G}", f"Like {G}", []),
        ("pythonic", "<|python_tag|>print(1)", "print(1)", []),
        ("pythonic", "[see(a=1)] and [1]", "[see(a=1)] and [1]", []),
        ("pythonic", "[g()] [1] see", "[1] see", [("g", "{}")]),
        ("mistral", f"[TOOL_CALLS][{G}]\n[1] see", "[1] see", [("g", "{}")]),
        ("phi4_mini", "Use functools[0]", "Use functools[0]", []),
        ("qwen3_xml", "<function=other></function>", "<function=other></function>", []),
        ("granite", "<response>\nYes</response>\n", "Yes", []),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}", []),
        ("harmony", "<|channel|>final Yes", "Yes", []),
        ("harmony", "to be", "to be", []),
        (None, " <thin", " <thin", []),
    ],
)
def test_text_around_calls_and_text_that_is_no_call(name, text, content, calls):
    parsed = parse_with_special_markers(text, config_for(name))
    assert parsed == Parsed("", content, calls, "tool_calls" if calls else "stop")


def test_granite_wraps_the_answer_after_its_thought():
    text = "<think>So</think><response>Yes</response>"
    assert parse_with_special_markers(text, config_for(None, "granite")) == Parsed("So", "Yes")


def test_a_stray_marker_is_left_out_only_if_it_is_a_special_token():
    pieces = ["<think>a", Special("[ARGS]"), "</think>b", Special("[THINK]"), "<think>"]
    config = config_for("mistral", "mistral")
    assert parse(pieces, config) == Parsed("a", "b<think>")
    assert parse(pieces, config, skip_special_tokens=False) == Parsed("a[ARGS]", "b[THINK]<think>")


def test_arguments_keep_special_tokens():
    before, after = REPLIES["llama3"].split("TEXT")
    pieces = [before, Special("<|python_tag|>"), Special("<s>"), after]
    arguments = parse(pieces, config_for("llama3"), stop=("<s>",)).calls[0][1]
    assert json.loads(arguments)["s"] == "<|python_tag|><s>"


@pytest.mark.parametrize("name", REPLIES)
def test_a_constrained_answer_is_only_text(name):
    config = config_for(name, has_constrained_answer=True)
    for answer in (json.dumps({"example": REPLIES[name]}), '{"name": "f"}', '{"name": "f", "age": 3}', "[]"):
        assert parse_text(f"<think>So</think>{answer}", config) == Parsed("So", answer)
    assert parse_text(REPLIES[name], config).calls == CALLS


def test_a_constrained_answer_keeps_tags_that_would_wrap_a_free_one():
    answer = "<response>4</response>"
    assert parse([answer], config_for("granite", has_constrained_answer=True)) == Parsed(content=answer)


def test_an_answer_in_json_streams_from_its_first_key():
    events = reply_events(['{"city"', ": ", "1}"], config_for("json", has_constrained_answer=True))
    assert events[0]["text"] == '{"city"'


@pytest.mark.parametrize("config", [None, config_for("hermes")])
@pytest.mark.parametrize(
    ("stop", "content", "is_met"),
    [
        ("<|im_start|>", "a\n", True),
        ("\n<|im_start|>user", "a", True),
        ("<|im_start|>user<｜end｜>", "a\n", True),
        ("<|im_start|>system", "a\nuserb", False),
        (">", "a\nuserb", False),
        ("rb", "a\nuse", True),
    ],
)
def test_a_stop_string_may_spell_special_tokens(config, stop, content, is_met):
    pieces = ["a\n", Special("<|im_start|>"), "user", Special("<｜end｜>"), "b"]
    assert parse(pieces, config, stop=(stop,)) == Parsed(
        content=content, stop_string=stop if is_met else None
    )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "number"]}, "007", "007"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/s"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": "object"}, "{'a': (1, None)}", {"a": [1, None]}),
        ({"type": "array"}, json.dumps([LONG_TEXT]), [LONG_TEXT]),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": [{}], "anyOf": 1, "enum": None}, "a", "a"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("name", ["qwen3_xml", "glm"])
def test_the_schema_types_a_value(name, schema, text, value):
    parsed = parse_text(REPLIES[name].replace("7", text), config_for(name, schema=schema))
    assert repr(json.loads(parsed.calls[0][1])["n"]) == repr(value)


def random_value(rng, depth=0):
    def string():
        return "".join(rng.choices("a'\"\\\n\t\x00é🙂\u2028\U000e0001 ,)]}", k=rng.randrange(5)))

    size = rng.randrange(3)
    if depth < 3 and rng.random() < 0.25:
        return [random_value(rng, depth + 1) for _ in range(size)]
    if depth < 3 and rng.random() < 0.3:
        return {string(): random_value(rng, depth + 1) for _ in range(size)}
    return rng.choice([string(), string(), None, True, False, -3, 10**30, 1.5e-7])


def test_python_values_become_the_same_json():
    rng = random.Random(0)
    for _ in range(300):
        value = random_value(rng)
        parsed = parse_text(f"[f(n={rng.choice([repr, ascii])(value)})]", config_for("pythonic"))
        assert repr(json.loads(parsed.calls[0][1])) == repr({"n": value})


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_parses_the_same_wherever_its_tokens_are_cut(name):
    rng = random.Random(name)
    junk = [*"{}[]()\"'\\,:=<é \n", "\n\n", "four", "null", "x" * 130, " " * 300, Special("<s>"), *MARKERS]
    for _ in range(60):
        reasoning_format = rng.choice([None, *THOUGHTS])
        opening, closing = THOUGHTS.get(reasoning_format, ("", ""))
        parts = [opening, "So four", closing, "Yes ", REPLIES[name], "\n", REPLIES[name], " four"]
        text = "".join(part for part in parts if rng.random() < 0.75)
        pieces = with_special_tokens(text, rng.choice([[], MARKERS]))
        for _ in range(rng.choice([0, 1, 2, 10]) if pieces else 0):
            index = rng.randrange(len(pieces))
            start = rng.randrange(len(pieces[index]) + 1)
            end = start + rng.choice([0, 0, 1, 9])
            pieces[index : index + 1] = [pieces[index][:start], rng.choice(junk), pieces[index][end:]]
        pieces = [piece for piece in pieces[: rng.choice([None, rng.randint(1, 20)])] if piece] or ["a"]
        flags = ("starts_in_reasoning", "single_call", "has_constrained_answer")
        config = config_for(name, reasoning_format, **{flag: rng.random() < 0.2 for flag in flags})
        run = partial(
            parse,
            config=config,
            ending=rng.choice(["stop", "length"]),
            stop=tuple(rng.sample(["four", "\n", " <", "s <s>", "<s>", '"}', "our!"], rng.randrange(3))),
            include_stop_str_in_output=rng.random() < 0.3,
            skip_special_tokens=rng.random() < 0.8,
        )
        expected = run(pieces)
        assert run(cut(pieces, lambda: 1)) == expected, pieces
        assert run(cut(pieces, partial(rng.randint, 1, 12))) == expected, pieces


def count_calls(function):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("hermes", "<think>", '<tool_call>{"name": "f", "arguments": {"a": "'),
        ("hermes", "", "<tool_call>{"),
        ("hermes", '<tool_call>{"arguments": {"a": ', "["),
        ("hermes", "", " "),
        ("pythonic", "[f(a=", "["),
        ("gemma4", "<|tool_call>call:f{", "a:{"),
        ("qwen3_xml", "<function=f><parameter=n>[", "</parameter> "),
        ("harmony", "", "<|channel|>"),
    ],
)
def test_work_grows_only_as_the_reply_does(name, start, piece):
    short, long = (count_calls(partial(parse, [start, *[piece] * n], config_for(name))) for n in (300, 1200))
    assert long < 5 * short
