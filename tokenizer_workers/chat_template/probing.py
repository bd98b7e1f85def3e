"""Learns a template's traits by rendering sample chats, and seeing what is refused or goes missing."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tokenizer_workers.chat_template.adapting import adapt, with_all_tool_use_as_text
from tokenizer_workers.chat_template.formats import find_tool_format
from tokenizer_workers.chat_template.template import Refusal, Template
from tokenizer_workers.chat_template.traits import THINKING_PART, Message, Position, ToolsPlace, Traits
from tokenline.protocol.request import Chat

_FUNCTION = "sample_function"
_ARGUMENT = "sample_argument"
_PARAMETERS = {
    "type": "object",
    "properties": {_ARGUMENT: {"type": "string", "description": "An argument"}},
    "required": [_ARGUMENT],
}
_TOOL = {
    "type": "function",
    "function": {"name": _FUNCTION, "description": "A function", "parameters": _PARAMETERS},
}
_QUESTION = {"role": "user", "content": "Sample question"}
_VALUES = ("First value", "Second value")
_RESULTS = ("First result", "Second result")
_THOUGHT = "Sample thought"
_REMARK = "Sample remark"

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_ROLES_WITH_PARTS = (frozenset[str](), _ROLES, frozenset({"user", "assistant"}), frozenset({"user"}))
_PLAIN_ORDERS = (("user",), ("user", "assistant", "user"), ("system", "user"))
_ODD_ORDERS = (
    ("user", "user"),
    ("user", "assistant", "assistant", "user"),
    ("assistant", "user"),
)

Change = dict[str, Any]


def probe(template: Template, variables: dict[str, Any], tool_format: str | None) -> Traits:
    """`tool_format` overrides the one that the template shows."""
    prober = _Prober(template, variables)
    prober.learn_content()
    prober.learn_instructions()
    prober.learn_turns()
    prober.learn_tools(tool_format)
    prober.learn_reasoning()
    return prober.traits


class _Prober:
    """Each step builds on the traits learnt so far. Where nothing helps, a trait keeps its default."""

    def __init__(self, template: Template, variables: dict[str, Any]) -> None:
        self.traits = Traits()
        self._template = template
        self._variables = variables

    def learn_content(self) -> None:
        def num_written(change: Change) -> int:
            return sum(self._keeps_all(_conversation(order), **change) for order in _PLAIN_ORDERS)

        changes = [
            {"needs_tool_list": needs_list, "roles_with_parts": roles}
            for needs_list, roles in product((False, True), _ROLES_WITH_PARTS)
        ]
        self._assume(**max(changes, key=num_written))

    def learn_instructions(self) -> None:
        if not self._keeps_all(_conversation(("user", "assistant", "user"))):
            return
        system = self._positions("system")
        # Many templates write any role as it comes, and their models have never seen this one.
        developer = self._positions("developer") if "developer" in self._template.source else frozenset()
        self._assume(system_positions=system, developer_positions=developer)
        answered = _conversation(("system", "user", "assistant"))
        self._choose(answered, [answered.messages[0]["content"]], [{"system_needs_final_user": True}])
        alone = _conversation(("system",))
        self._choose(alone, _texts(alone), [{"system_needs_user": True}])

    def learn_turns(self) -> None:
        empty_answer = Chat((_QUESTION, {"role": "assistant", "content": ""}, _QUESTION))
        for chat in [*map(_conversation, _ODD_ORDERS), empty_answer]:
            if self._render(chat) is None:
                self._assume(refuses_some_turns=True)
            else:
                self._choose(chat, _texts(chat), [{"needs_alternation": True}])

    def learn_tools(self, tool_format: str | None) -> None:
        question = Chat((_QUESTION,), tools=(_TOOL,))
        places = [place for place in ToolsPlace if place is not ToolsPlace.TEXT]
        changes = [
            {"tools_place": place, "tools_need_system": needs_system}
            for place, needs_system in product(places, (False, True))
            if needs_system or place not in (ToolsPlace.SYSTEM_TOOLS, ToolsPlace.SYSTEM_FUNCTIONS)
        ]
        # One that raises here may yet take other conversations with tools.
        raises = self._render(question) is None
        if not self._choose(question, [_FUNCTION], changes) and not raises:
            self.traits = with_all_tool_use_as_text(replace(self.traits, tool_format=tool_format))
            return
        self._learn_calls()
        with_call = self._render(_tool_loop()) if self.traits.writes_calls else None
        shown_format = find_tool_format(self._template.source, with_call or "", _FUNCTION, _ARGUMENT)
        self._assume(tool_format=tool_format or shown_format)
        if self.traits.writes_calls and with_call:
            self._learn_calls_in_company()

    def learn_reasoning(self) -> None:
        answer = {"role": "assistant", "content": _REMARK, "reasoning_content": _THOUGHT}
        # Most templates keep only the reasoning since the user last spoke.
        chats = [
            _tool_loop(reasoning_content=_THOUGHT),
            Chat((_QUESTION, answer), add_generation_prompt=False),
        ]
        keys = [{"reasoning_key": key} for key in ("reasoning", "thinking")]
        if not any(self._choose(chat, [_THOUGHT], keys) for chat in chats):
            self._choose(chats[1], [f"[THINK]{_THOUGHT}"], [{"reasoning_key": THINKING_PART}])

    def _positions(self, role: str) -> frozenset[Position]:
        """Those where it never drops such a message, and does not always refuse one."""
        orders = {
            Position.FIRST: [(role, "user")],
            Position.LEADING: [("system", role, "user")],
            Position.LATER: [("system", "user", "assistant", role, "user"), ("system", "user", role)],
        }
        anywhere = {"system_positions": frozenset(Position), "developer_positions": frozenset(Position)}
        positions = set()
        for position in Position:
            chats = list(map(_conversation, orders[position]))
            taken = [chat for chat in chats if self._render(chat, **anywhere) is not None]
            if taken and all(self._keeps_all(chat, **anywhere) for chat in taken):
                positions.add(position)
                if taken != chats:
                    self._assume(refuses_some_turns=True)
        return frozenset(positions if Position.FIRST in positions else ())

    def _learn_calls(self) -> None:
        """The mildest changes under which both a call and its result are written."""
        call_forms: list[Change] = [{}, {"arguments_as_string": True}, {"writes_calls": False}]
        result_forms: list[Change] = [
            {},
            {"needs_short_ids": True},
            {"needs_result_name": True},
            {"roles_with_parts": self.traits.roles_with_parts ^ {"tool"}},
            *({"result_role": role} for role in ("environment", "ipython", None)),
        ]
        changes = [call_form | result_form for call_form, result_form in product(call_forms, result_forms)]
        self._choose(_tool_loop(), [_VALUES[0], _RESULTS[0]], changes)
        prompt = self._render(_tool_loop()) or ""
        if f"{{'{_ARGUMENT}': '" in prompt:
            # It prints the arguments as they come, and an object comes out as Python.
            as_json = json.dumps({_ARGUMENT: _VALUES[0]})
            self._choose(_tool_loop(), [as_json], [{"arguments_as_string": True}])
        if (self._render(_tool_loop(), needs_result_name=True) or "").count(_FUNCTION) > prompt.count(
            _FUNCTION
        ):
            self._assume(needs_result_name=True)

    def _learn_calls_in_company(self) -> None:
        self._choose(_tool_loop(2), [*_VALUES, *_RESULTS], [{"writes_parallel_calls": False}])
        loop = _tool_loop(content=_REMARK)
        if not self._writes(loop, [_REMARK]):
            answered = replace(loop, messages=(*loop.messages, {"role": "assistant", "content": "Done"}))
            moved = {"writes_text_beside_calls": False}
            self._choose(answered, [_REMARK], [moved, moved | {"takes_one_answer": True}])
        with_both = _tool_loop(content=_REMARK, reasoning_content=_THOUGHT)
        if any(self._render(with_both, reasoning_key=key) is None for key in ("reasoning", "thinking")):
            self._assume(writes_reasoning_and_text_beside_calls=False)
        if self._render(replace(loop, messages=(*loop.messages, _QUESTION))) is None:
            self._assume(refuses_some_turns=True)

    def _choose(self, chat: Chat, texts: Sequence[str], changes: Iterable[Change]) -> bool:
        """Makes the first change, if one is needed, under which the prompt has all the texts."""
        for change in [{}, *changes]:
            if self._writes(chat, texts, **change):
                self._assume(**change)
                return True
        return False

    def _assume(self, **change: Any) -> None:
        self.traits = replace(self.traits, **change)

    def _keeps_all(self, chat: Chat, **change: Any) -> bool:
        return self._writes(chat, _texts(chat), **change)

    def _writes(self, chat: Chat, texts: Sequence[str], **change: Any) -> bool:
        prompt = self._render(chat, **change)
        if prompt is None:
            return False
        # A list of parts that is printed whole has not been read.
        prints_parts = "{'type': 'text', 'text': " in prompt or '{"type": "text", "text": ' in prompt
        return all(text in prompt for text in texts) and not prints_parts

    def _render(self, chat: Chat, **change: Any) -> str | None:
        try:
            return self._template.render(adapt(chat, replace(self.traits, **change), self._variables))
        except Refusal:
            return None


def _conversation(roles: Sequence[str]) -> Chat:
    return Chat(tuple({"role": role, "content": f"Sample {index}"} for index, role in enumerate(roles)))


def _texts(chat: Chat) -> list[str]:
    return [message["content"] for message in chat.messages]


def _tool_loop(num_calls: int = 1, **beside_calls: str) -> Chat:
    """A question, calls and their results, as a client sends them."""
    calls = []
    results: list[Message] = []
    for index in range(num_calls):
        call_id = f"call_of_another_server_{index}"
        function = {"name": _FUNCTION, "arguments": json.dumps({_ARGUMENT: _VALUES[index]})}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": _RESULTS[index], "tool_call_id": call_id})
    calling = {"role": "assistant", "content": "", "tool_calls": calls, **beside_calls}
    return Chat((_QUESTION, calling, *results), tools=(_TOOL,))
