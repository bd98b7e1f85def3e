"""Replays the fixtures of the package canitoolcall, and lets its own checks judge."""

import random
from functools import cache, partial

import pytest
from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_family, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from detokenizer.parsers.registry import REASONING_PARSERS, TOOL_PARSERS
from tests.support.parsed_replies import cut, parse, with_special_tokens
from tokenline.protocol.reply_formats import OutputParserConfig

# Each family's tool format and reasoning format.
FORMATS = {
    "qwen3-hermes": ("hermes", "think"),
    "qwen3-xml": ("qwen3_xml", "think"),
    "llama": ("llama3", None),
    "mistral": ("mistral", "mistral"),
    "gpt-oss": ("harmony", "harmony"),
    "gemma4": ("gemma4", "gemma4"),
    "glm": ("glm", "think"),
}
KNOWN_FAILURES = {
    # The limit cuts the second call of a list, and we keep the first, which is whole. The fixture wants
    # neither, though those of the other families want the first.
    "llama/l4-truncated-missing-close-bracket",
}


def config_for(fixture, family):
    """What the tokenizer would learn from the model's template and the prompt."""
    tool_format, reasoning_format = FORMATS[fixture.family]
    model = next(model for model in family.reference_models if model.repo == fixture.models[0])
    prompt = fixture.generation_prompt or model.default_generation_prompt or ""
    functions = [tool["function"] for tool in fixture.tools]
    return OutputParserConfig(
        starts_in_reasoning=prompt.rstrip().endswith(tuple(REASONING_PARSERS[reasoning_format].delimiters)),
        tool_format="pythonic" if "Llama-4" in model.repo else tool_format,
        tool_names=tuple(function["name"] for function in functions),
        reasoning_format=reasoning_format,
        tool_parameters={function["name"]: function.get("parameters", {}) for function in functions},
    )


def judge(fixture, family):
    """The fixtures' token ids need tokenizers from the hub, so the text is cut here instead."""
    config = config_for(fixture, family)
    ending = "length" if "truncated" in fixture.tags else "stop"

    def result(pieces):
        parsed = parse(pieces, config, ending)
        calls = tuple(ParsedToolCall(*call) for call in parsed.calls)
        return ParseResult(parsed.content, parsed.reasoning, calls)

    # A marker that the reply's prose quotes is spelled with ordinary tokens.
    expected = fixture.expected
    prose = f"{expected.reasoning_content} {expected.content}" if expected else ""
    markers = {*family.markers} & {
        *TOOL_PARSERS[config.tool_format].markers,
        *REASONING_PARSERS[config.reasoning_format].markers,
    }
    whole = [fixture.raw_output]
    special = with_special_tokens(fixture.raw_output, [marker for marker in markers if marker not in prose])
    streams = {"special": result(special), "token": result(cut(whole, lambda: 1))}
    for seed, pieces in enumerate([whole, special]):
        streams[f"rand:{seed}:8"] = result(cut(pieces, partial(random.Random(seed).randint, 1, 8)))
    return run_checks(fixture, family, Observation(nonstream=result(whole), streams=streams))


@cache
def verdicts(slug):
    family = load_family(slug)
    return {fixture.id: judge(fixture, family) for fixture in load_fixtures(families=[slug])}


def passes(rows):
    return case_status(rows) in (Status.PASS, Status.SOFT_PASS)


@pytest.mark.parametrize("slug", FORMATS)
def test_only_the_known_fixtures_fail(slug):
    failures = {
        fixture_id: next(row.detail for row in rows if not passes([row]))
        for fixture_id, rows in verdicts(slug).items()
        if not passes(rows)
    }
    assert failures.keys() == KNOWN_FAILURES & verdicts(slug).keys(), failures


def test_at_least_98_percent_pass_even_in_their_spaces():
    statuses = [case_status(rows) for slug in FORMATS for rows in verdicts(slug).values()]
    assert statuses.count(Status.PASS) >= 0.98 * len(statuses) > 300
