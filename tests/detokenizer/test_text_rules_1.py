"""A job stored under the first text rules goes on with exactly the events that it would have had."""

import hashlib
import json
import random

import pytest

from detokenizer.text_rules_1.output_parser import OutputParser
from tests.support.parsed_replies import Special, reply_events
from tokenline.protocol.events import Choice
from tokenline.protocol.request import OutputParserConfig

N, EMPTY = ("f", '{"n":7}'), ("g", "{}")
TRICKY = '{"a": ["}", "\\"</tool_call>", {"b": "\\\\"}]}'
CASES = [
    (
        "hermes",
        'Sure.<tool_call>\n{"name": "f", "arguments": {"n":7}}\n</tool_call>\n'
        '<tool_call>{"name":"g"}</tool_call>',
        "",
        "Sure.",
        [N, EMPTY],
    ),
    (
        "hermes",
        f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}</tool_call> Done',
        "",
        "Done",
        [("f", TRICKY)],
    ),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\":7}"}', "", "", [N]),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"n"', "", "", [("f", '{"n"')]),
    ("hermes", "a <tool_call> b <tool_c", "", "a <tool_call> b <tool_c", []),
    ("hermes", '<tool_call>{"x": 1}</tool_call>', "", '<tool_call>{"x": 1}</tool_call>', []),
    (
        "hermes",
        '<think>a <tool_call></think>\n\n<tool_call>{"name": "g", "arguments": {}}',
        "a <tool_call>",
        "",
        [EMPTY],
    ),
    ("llama3", '{"name": "f", "parameters": {"n":7}}; {"name": "g", "parameters": {}}', "", "", [N, EMPTY]),
    ("llama3", '<|python_tag|>{"name": "f", "parameters": {"n":7}}', "", "", [N]),
    ("llama3", '{"name": "Ada", "age": 3}', "", '{"name": "Ada", "age": 3}', []),
    (
        "mistral",
        '[TOOL_CALLS] [{"name": "f", "arguments": {"n":7}}, {"name": "g", "arguments": {}}]',
        "",
        "",
        [N, EMPTY],
    ),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"n":7}[TOOL_CALLS]g[ARGS]{}', "", "", [N, EMPTY]),
    ("json", '[{"name": "f", "arguments": {"n":7}}, {"name": "g", "arguments": {}}]', "", "", [N, EMPTY]),
    (None, "<think>so</think> yes <think>", "so", "yes <think>", []),
    (None, "<think>cut </thi", "cut </thi", "", []),
    (None, " <thin", "", " <thin", []),
]


def parse(pieces, tool_format, **options):
    parser = OutputParser(
        OutputParserConfig(tool_format=tool_format, tool_names=("f", "g"), **options), "seed"
    )
    choice = Choice([parser.update(piece, index == len(pieces) - 1) for index, piece in enumerate(pieces)])
    assert len({call["id"] for call in choice.tool_calls}) == len(choice.tool_calls)
    return choice.reasoning, choice.text, [(call["name"], call["arguments"]) for call in choice.tool_calls]


@pytest.mark.parametrize(("tool_format", "text", "reasoning", "content", "calls"), CASES)
def test_a_reply_parses_the_same_cut_anywhere(tool_format, text, reasoning, content, calls):
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert parse(pieces, tool_format) == (reasoning, content, calls)


def test_random_text_parses_the_same_whole_and_by_character():
    rng = random.Random(0)
    parts = [
        *'{}[]",: \\f',
        '"name"',
        '"f"',
        '"arguments"',
        "<tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<think>",
        "</think>",
    ]
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=12))
        tool_format = rng.choice(["hermes", "llama3", "mistral", "json"])
        assert parse(list(text), tool_format) == parse([text], tool_format)


def test_the_prompt_may_open_the_reasoning_and_calls_may_be_limited_to_one():
    assert parse(["so</think>yes"], None, starts_in_reasoning=True) == ("so", "yes", [])
    assert parse(['{"name": "g"}; {"name": "g"}'], "llama3", single_call=True) == ("", "", [EMPTY])


def test_random_replies_have_the_events_that_they_always_had():
    """The digest was taken while these were the only rules. It is never recorded again."""
    rng = random.Random(0)
    markers = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<|python_tag|>",
    ]
    parts = [
        *"{}[]f \n",
        '{"name": "f", "arguments": {"a',
        '": 1}}',
        b"\xc3",
        b"\xa9",
        Special("<s>"),
        *markers,
    ]
    parts += map(Special, markers)
    digest = hashlib.sha256()
    for _ in range(2000):
        config = OutputParserConfig(
            starts_in_reasoning=rng.random() < 0.2,
            tool_format=rng.choice([None, "hermes", "llama3", "mistral", "json"]),
            tool_names=("f",),
            single_call=rng.random() < 0.3,
        )
        events = reply_events(
            rng.choices(parts, k=12),
            rng.choice([None, config, config]),
            rng.choice(["stop", "length"]),
            text_rules=1,
            stop=rng.choice([(), ("f ", "<s>"), ('a"',)]),
            include_stop_str_in_output=rng.random() < 0.3,
            skip_special_tokens=rng.random() < 0.7,
            min_tokens=rng.choice([0, 5]),
        )
        digest.update(json.dumps(events).encode())
    assert digest.hexdigest()[:16] == "a54bb3929a11e970"
