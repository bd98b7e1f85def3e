"""A grammar either runs in a worker or is refused first."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
import pytest

from tests.support.hashed_models import EOS, VOCABULARY
from tokenizer_workers.grammar_checker import MAX_FORCED_BYTES, GrammarChecker
from tokenizer_workers.progress import ignore_step
from tokenizer_workers.structured_output.answers import answer_grammar
from tokenizer_workers.structured_output.planner import GrammarPlanner
from tokenline.protocol.reply_formats import OutputParserConfig
from tokenline.protocol.request import Chat, Constraint
from tokenline.runtime.grammars import Grammars
from tokenline.runtime.model_files import ModelFiles

STRING = {"type": "string"}


@pytest.fixture(scope="module")
def grammars(hashed_model):
    return Grammars(ModelFiles(str(hashed_model)), VOCABULARY)


@pytest.fixture
def checker(grammars):
    return GrammarChecker(grammars, EOS, {chr(byte): byte for byte in range(128)})


def closed_object(properties, required=True):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(properties) if required else []}


def any_of(count):
    return {"anyOf": [closed_object({f"k{index}": STRING}, required=False) for index in range(count)]}


def grammar_of(schema):
    return answer_grammar(Constraint("guided_json", schema=schema))


def test_an_any_of_of_a_thousand_runs(checker, grammars):
    grammar = grammar_of(any_of(1000))
    assert checker.find_problem(grammar) is None
    matcher = grammars.matcher(grammar, EOS)
    for token in b'{"k999": "a"}':
        assert matcher.compute_bitmask()[token // 8] >> token % 8 & 1
        matcher.consume_tokens([token])
    assert not matcher.get_error()


@pytest.mark.parametrize("num_before", [1, 100])
def test_a_limit_that_only_a_later_mask_passes_is_found(checker, grammars, num_before):
    properties = {f"before{index}": STRING for index in range(num_before)}
    grammar = grammar_of(closed_object(properties | {"heavy": any_of(2000)}))
    matcher = grammars.trial_matcher(grammar, EOS)
    matcher.compute_bitmask()
    assert not matcher.get_error()
    assert "max is 5000" in checker.find_problem(grammar)
    assert not checker.has_passed(grammar)


def test_forced_text_has_a_limit(checker):
    def problem(length):
        return checker.find_problem(answer_grammar(Constraint("guided_regex", regex=f"[ab]c{{{length}}}")))

    assert problem(MAX_FORCED_BYTES) is None
    assert str(MAX_FORCED_BYTES) in problem(MAX_FORCED_BYTES + 1)


def test_schemas_at_openais_limits_pass(checker):
    tools = tuple(
        {"function": {"name": f"tool{index}", "parameters": closed_object({f"a{index}": STRING})}}
        for index in range(512)
    )
    names = tuple(tool["function"]["name"] for tool in tools)
    chat = Chat((), tools=tools, required_tools=names)
    calls = GrammarPlanner(checker, ignore_step).chat_reply(chat, None, OutputParserConfig(), False)
    for grammar in [
        grammar_of(closed_object({f"p{index}": STRING for index in range(5000)})),
        grammar_of({"enum": [str(random.Random(seed).random()) for seed in range(1000)]}),
        grammar_of({"type": "object"}),
        calls.grammar,
    ]:
        assert checker.find_problem(grammar) is None
        assert checker.has_passed(grammar)


def test_a_dead_end_that_a_model_may_never_reach_is_no_problem(checker):
    assert checker.find_problem('start: "a" | "b" dead\ndead: "c" dead_end\ndead_end: dead_end "d"') is None


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_grammars(hashed_model, monkeypatch):
    def unreadable(*arguments, **options):
        raise ValueError("can't determine decoder type")

    monkeypatch.setattr(llguidance, "LLTokenizer", unreadable)
    checker = GrammarChecker(Grammars(ModelFiles(str(hashed_model)), VOCABULARY), EOS, {})
    assert "decoder type" in checker.find_problem('start: "a"')


def test_threads_share_one_vocabulary(hashed_model, monkeypatch):
    grammars = Grammars(ModelFiles(str(hashed_model)), VOCABULARY)
    all_started = threading.Barrier(8)
    loads = []
    load = llguidance.LLTokenizer
    monkeypatch.setattr(llguidance, "LLTokenizer", lambda *a, **k: loads.append(1) or load(*a, **k))

    def first_mask(_):
        all_started.wait()
        return grammars.matcher('start: "a"', EOS).compute_bitmask()

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(first_mask, range(8)))) == 1
    assert len(loads) == 1
