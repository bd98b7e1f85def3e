"""Gives a conversation the form that a template with certain traits reads."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tokenizer_workers.chat_template import calls, tool_text, turns
from tokenizer_workers.chat_template.template import TemplateInput
from tokenizer_workers.chat_template.traits import THINKING_PART, Message, Position, Tool, ToolsPlace, Traits
from tokenline.protocol.request import Chat

# The one that a model which knows no format is most likely to have seen.
TEXT_TOOL_FORMAT = "hermes"
_TOOL_VARIABLES = {ToolsPlace.XML_TOOLS: "xml_tools", ToolsPlace.AVAILABLE_TOOLS: "available_tools"}
_SYSTEM_MESSAGE_KEYS = {ToolsPlace.SYSTEM_TOOLS: "tools", ToolsPlace.SYSTEM_FUNCTIONS: "functions"}
_SYSTEM_MESSAGE_FOR_TOOLS = {"role": "system", "content": "You are an assistant that can call functions."}


def adapt(chat: Chat, traits: Traits, variables: dict[str, Any]) -> TemplateInput:
    tools = list(map(_complete_tool, chat.tools) if traits.needs_complete_tools else chat.tools)
    messages = turns.place_instructions(_adapt_history(list(chat.messages), traits), traits)
    if tools:
        messages = _with_tools(messages, tools, traits)
        if traits.tools_place in _TOOL_VARIABLES:
            variables = variables | {_TOOL_VARIABLES[traits.tools_place]: tools}
    messages = turns.fold_system_message(messages, traits)
    if traits.needs_alternation:
        messages = turns.alternate(messages, chat.continue_final_message)
    if not traits.writes_text_beside_calls:
        move_text = turns.gather_answers if traits.takes_one_answer else calls.with_text_before_calls
        messages = move_text(messages)
    if traits.tools_place is not ToolsPlace.TOOLS:
        tools = []
    return TemplateInput(
        [_adapt_content(message, traits) for message in messages],
        tools if tools or traits.needs_tool_list else None,
        variables,
        chat.add_generation_prompt,
        chat.continue_final_message,
    )


def with_all_tool_use_as_text(traits: Traits) -> Traits:
    return replace(traits, tools_place=ToolsPlace.TEXT, writes_calls=False, result_role=None)


def ever_stricter(traits: Traits) -> Iterator[Traits]:
    """What to assume, in turn, of a template that refuses a conversation. Each step changes it more."""
    yield traits
    if traits.refuses_some_turns:
        system = traits.system_positions & {Position.FIRST}
        developer = traits.developer_positions & {Position.FIRST}
        yield (traits := replace(traits, system_positions=system, developer_positions=developer))
        yield (traits := replace(traits, needs_alternation=True))
    yield (traits := replace(traits, needs_complete_tools=True))
    yield (traits := replace(traits, tools_place=ToolsPlace.TEXT))
    yield with_all_tool_use_as_text(traits)


def _adapt_history(messages: list[Message], traits: Traits) -> list[Message]:
    """Its calls and results."""
    if traits.needs_result_name:
        messages = calls.with_result_names(messages)
    if traits.writes_calls and traits.arguments_as_string:
        messages = calls.map_arguments(messages, calls.as_string)
    else:
        messages = calls.map_arguments(messages, calls.parse_arguments)
        if traits.needs_complete_tools:
            messages = calls.map_arguments(messages, tool_text.as_object)
    if traits.needs_short_ids:
        messages = calls.with_short_ids(messages)
    if not traits.writes_calls:
        tool_format = traits.tool_format or TEXT_TOOL_FORMAT
        messages = [tool_text.with_calls_as_text(message, tool_format) for message in messages]
    if not traits.writes_parallel_calls:
        messages = calls.with_single_calls(messages)
    if not traits.writes_reasoning_and_text_beside_calls:
        messages = list(map(calls.with_reasoning_in_text, messages))
    return [_adapt_result(message, traits) if message["role"] == "tool" else message for message in messages]


def _adapt_result(result: Message, traits: Traits) -> Message:
    return result | {"role": traits.result_role} if traits.result_role else tool_text.result_as_text(result)


def _complete_tool(tool: Tool) -> Tool:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    description = function.get("description", "")
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def _with_tools(messages: list[Message], tools: list[Tool], traits: Traits) -> list[Message]:
    """For the templates that take them in a message, or only if there is a system message."""
    first = messages[0]
    if traits.tools_place is ToolsPlace.TEXT:
        instructions = tool_text.tool_instructions(tools, traits.tool_format or TEXT_TOOL_FORMAT)
        # Joined to the first message, since not every template takes a system message.
        texts = [first["content"], instructions]
        return [
            first | {"content": "\n\n".join(texts if first["role"] == "system" else texts[::-1])},
            *messages[1:],
        ]
    if traits.tools_need_system and first["role"] != "system":
        messages = [_SYSTEM_MESSAGE_FOR_TOOLS, *messages]
    if key := _SYSTEM_MESSAGE_KEYS.get(traits.tools_place):
        # Phi lists bare functions, and Olmo whole tools.
        listed = [tool["function"] for tool in tools] if key == "tools" else tools
        return [messages[0] | {key: json.dumps(listed, ensure_ascii=False)}, *messages[1:]]
    return messages


def _adapt_content(message: Message, traits: Traits) -> Message:
    parts = [{"type": "text", "text": message["content"]}]
    if reasoning := message.get("reasoning_content"):
        if traits.reasoning_key != THINKING_PART:
            message = message | {traits.reasoning_key: reasoning}
        elif message["role"] == "assistant":
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
    return message | {"content": parts} if message["role"] in traits.roles_with_parts else message
