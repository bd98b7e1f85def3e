"""The grammar of an answer that must have a given form."""

import json
import re

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenizer_workers.structured_output.json_schema import NotEnforceable, ReducedSchema
from tokenizer_workers.structured_output.lark_builder import FIXED_SPACING, json_expression, literal
from tokenline.protocol.request import Constraint

_EBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_LARK_RULE = re.compile(r"^[ \t]*[?!]?([a-z_][\w-]*)(?:\.\d+)?[ \t]*[:\[]", re.MULTILINE)


def answer_grammar(constraint: Constraint) -> str:
    """In Lark's syntax."""
    if constraint.grammar is not None:
        is_ebnf = _EBNF_RULE.search(constraint.grammar)
        return _from_ebnf(constraint.grammar) if is_ebnf else _from_lark(constraint.grammar)
    if constraint.regex is not None:
        (grammar,) = json.loads(LLMatcher.grammar_from_regex(constraint.regex))["grammars"]
        return str(grammar["lark_grammar"])
    if constraint.choices:
        return "start: " + " | ".join(map(literal, constraint.choices))
    schema = ReducedSchema(constraint.schema or {})
    return f"start: {json_expression(schema.standalone(schema.root), FIXED_SPACING)}"


def _from_ebnf(text: str) -> str:
    try:
        grammar: str = gbnf_to_lark(text)
    except RecursionError:
        raise NotEnforceable("it is nested too deeply.") from None
    except MemoryError:
        raise
    except Exception as error:
        # The converter raises plain Exceptions.
        raise NotEnforceable(f"it is not valid EBNF: {' '.join(str(error).split())[:300]}") from None
    # The converter makes a terminal of each rule with no recursion, but for the root. Terminals in a row are
    # matched greedily, so `[a-z]+ "x"` could never end unless it is all one.
    unquoted = re.sub(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\\n])+/|//.*', "", grammar)
    if re.findall(r"\b[a-z]\w*", unquoted) == ["llguidance", "start"]:
        return re.sub(r"(?m)^start:", "start: ROOT__\nROOT__:", grammar, count=1)
    return grammar


def _from_lark(text: str) -> str:
    rules = _LARK_RULE.findall(text)
    if not rules:
        raise NotEnforceable("it has no rule, such as `root ::= ...` in EBNF or `start: ...` in Lark.")
    if text.lstrip().startswith("{"):
        raise NotEnforceable("it is JSON, and not EBNF or Lark.")
    return text if "start" in rules else f"{text}\nstart: {rules[0]}"
