"""Puts system messages and turns in an order that a template takes. Messages are copied, never changed."""

from collections.abc import Iterable
from itertools import groupby

from tokenizer_workers.chat_template.traits import Message, Position, Traits

_INSTRUCTION_ROLES = ("system", "developer")
# The content of a turn that is only there for the template's sake. Some refuse an empty one.
_FILLER = " "


def join_texts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def place_instructions(messages: list[Message], traits: Traits) -> list[Message]:
    """They stay put if the template writes each where it is. If not, they become one, at the start."""
    placed = []
    position = Position.FIRST
    for message in messages:
        if message["role"] not in _INSTRUCTION_ROLES:
            placed.append(message)
            position = Position.LATER
            continue
        if message["role"] == "developer" and position in traits.developer_positions:
            placed.append(message)
        elif position in traits.system_positions:
            placed.append(message | {"role": "system"})
        else:
            return _with_one_system_message(messages)
        if position is Position.FIRST:
            position = Position.LEADING
    return placed


def fold_system_message(messages: list[Message], traits: Traits) -> list[Message]:
    """Joins it to a user's message, if the template would not write it."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if Position.FIRST not in traits.system_positions or (traits.system_needs_user and not users):
        target = users[:1]
    elif traits.system_needs_final_user and messages[-1]["role"] != "user":
        target = users[-1:]
    else:
        return messages
    if not target:
        return [{"role": "user", "content": system["content"]}, *rest]
    user = rest[target[0]]
    rest[target[0]] = user | {"content": join_texts([system["content"], user["content"]])}
    return rest


def alternate(messages: list[Message], continue_final_message: bool) -> list[Message]:
    """A user speaks first, and then only after an answer. Calls and their results are not an answer."""
    turns = []
    user_is_next = True
    merged = _merge_neighbours(messages)
    for message in merged:
        role = message["role"]
        if role == "user":
            if not user_is_next:
                turns.append({"role": "assistant", "content": _FILLER})
            user_is_next = False
        elif role == "assistant":
            if user_is_next:
                turns.append({"role": "user", "content": _FILLER})
            user_is_next = not message.get("tool_calls")
            is_continued = continue_final_message and message is merged[-1]
            if user_is_next and not message["content"] and not is_continued:
                message = message | {"content": _FILLER}
        turns.append(message)
    return turns


def gather_answers(messages: list[Message]) -> list[Message]:
    """What the assistant said beside its calls joins its answer, or until it has one, comes before them."""
    gathered = []
    for _, group in groupby(messages, lambda message: message["role"] in ("assistant", "tool")):
        run = list(group)
        if not any(message.get("tool_calls") and message["content"].strip() for message in run):
            gathered += run
            continue
        said = [message["content"] for message in run if message["role"] == "assistant"]
        text = join_texts(filter(str.strip, said))
        tool_use = [
            message if message["role"] == "tool" else message | {"content": ""}
            for message in run
            if message["role"] == "tool" or message.get("tool_calls")
        ]
        if run[-1]["role"] == "tool" or run[-1].get("tool_calls"):
            gathered += [{"role": "assistant", "content": text}, *tool_use]
        else:
            gathered += [*tool_use, run[-1] | {"content": text}]
    return gathered


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    text = join_texts(message["content"] for message in messages if message["role"] in _INSTRUCTION_ROLES)
    rest = [message for message in messages if message["role"] not in _INSTRUCTION_ROLES]
    return [{"role": "system", "content": text}, *rest]


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role not in ("user", "assistant") or len(run) == 1:
            merged += run
            continue
        turn = run[0] | {"content": join_texts(message["content"] for message in run)}
        if reasoning := join_texts(message.get("reasoning_content", "") for message in run):
            turn["reasoning_content"] = reasoning
        if calls := [call for message in run for call in message.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        merged.append(turn)
    return merged
