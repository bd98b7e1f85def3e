"""Decides which grammar a request needs, and how the reply to it is then parsed."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tokenizer_workers.progress import UNKNOWN_SIZE, OnStep
from tokenizer_workers.structured_output.answers import answer_grammar
from tokenizer_workers.structured_output.json_schema import NotEnforceable
from tokenizer_workers.structured_output.replies import ReplyForm, reply_grammar
from tokenizer_workers.structured_output.schema_cases import NotWritable
from tokenizer_workers.structured_output.tool_calls import ARGUMENT_SYNTAXES, Tool
from tokenline.errors import InvalidRequest
from tokenline.protocol.reply_formats import JSON_TOOL_FORMAT, OutputParserConfig
from tokenline.protocol.request import Chat, Constraint

# For a schema that a format cannot express. These open a call with the same tag, and others get bare JSON.
_FALLBACK_FORMATS = {"qwen3_xml": "hermes", "glm": "hermes"}


class Checker(Protocol):
    @property
    def special_tokens(self) -> Mapping[str, int]: ...

    def has_passed(self, grammar: str) -> bool: ...

    def find_problem(self, grammar: str) -> str | None: ...


@dataclass(frozen=True)
class Plan:
    grammar: str
    output_parser: OutputParserConfig


def grammar_param(constraint: Constraint | None, chat: Chat | None) -> str | None:
    """The request field that calls for a grammar, if any does."""
    if chat and chat.required_tools:
        return "tools"
    if constraint:
        return constraint.param
    if not chat or not chat.enforces_strict_tools:
        return None
    return "tools" if any(function.get("strict") for function in _callable(chat)) else None


def _callable(chat: Chat) -> list[dict[str, Any]]:
    names = set(chat.required_tools or chat.allowed_tools)
    return [tool["function"] for tool in chat.tools if not names or tool["function"]["name"] in names]


class GrammarPlanner:
    """For one request. Every grammar that it returns has passed the checker."""

    def __init__(self, checker: Checker, on_step: OnStep) -> None:
        self._checker = checker
        self._on_step = on_step

    def answer(self, constraint: Constraint) -> str:
        if constraint.grammar is not None:
            self._on_step(constraint.param, UNKNOWN_SIZE)
        try:
            return self._checked_answer(answer_grammar(constraint), constraint.param)
        except NotEnforceable as problem:
            raise _refusal(constraint.param, problem) from None

    def chat_reply(
        self, chat: Chat, constraint: Constraint | None, config: OutputParserConfig, may_reason: bool
    ) -> Plan:
        """`config` is for the reply that the model would write with no grammar."""
        is_required = bool(chat.required_tools)
        answer = self.answer(constraint) if constraint and not is_required else None
        allows_text = not constraint and not is_required
        functions = _callable(chat) if is_required or config.tool_format else []
        if config.tool_format == "harmony" or config.reasoning_format == "harmony":
            config = replace(config, reasoning_format="harmony", tool_format="harmony" if functions else None)
        else:
            config = replace(
                config,
                reasoning_format=config.reasoning_format if may_reason or allows_text else None,
                tool_format=config.tool_format or (JSON_TOOL_FORMAT if is_required else None),
            )
        config = replace(
            config,
            tool_names=tuple(function["name"] for function in functions),
            single_call=chat.single_call,
            has_constrained_answer=answer is not None,
            is_call_forced=is_required,
        )
        param = constraint.param if constraint and not functions else "tools"
        try:
            tools = [Tool.of(function, is_required or bool(function.get("strict"))) for function in functions]
            return self._plan(ReplyForm(config, tools, answer, allows_text), param)
        except NotEnforceable as problem:
            raise _refusal(param, problem) from None

    def _plan(self, form: ReplyForm, param: str) -> Plan:
        tool_format = form.config.tool_format or ""
        if tool_format not in ARGUMENT_SYNTAXES:
            return self._plan_as_given(form, param)
        # First, so that llguidance judges the schemas, which the other syntaxes take to be sound.
        as_json = replace(
            form.config, tool_format=_FALLBACK_FORMATS.get(tool_format, JSON_TOOL_FORMAT), tool_parameters={}
        )
        self._on_step(param, UNKNOWN_SIZE)
        fallback = self._plan_as_given(replace(form, config=as_json), param)
        with suppress(NotWritable, NotEnforceable, RecursionError):
            return self._plan_as_given(form, param)
        return fallback

    def _plan_as_given(self, form: ReplyForm, param: str) -> Plan:
        return Plan(self._checked(reply_grammar(form, self._checker.special_tokens), param), form.config)

    def _checked_answer(self, grammar: str, param: str) -> str:
        """llguidance tokenizes forced text, and then refuses a marker's token that it found there itself."""
        try:
            return self._checked(grammar, param)
        except NotEnforceable as problem:
            if "forced bytes" not in str(problem):
                raise
        return self._checked(f'{grammar}\n%llguidance {{"no_forcing": true}}', param)

    def _checked(self, grammar: str, param: str) -> str:
        if not self._checker.has_passed(grammar):
            self._on_step(param, UNKNOWN_SIZE)
            if problem := self._checker.find_problem(grammar):
                raise NotEnforceable(problem)
        return grammar


def _refusal(param: str, problem: NotEnforceable) -> InvalidRequest:
    return InvalidRequest(f"`{param}` cannot be enforced: {problem}", param)
