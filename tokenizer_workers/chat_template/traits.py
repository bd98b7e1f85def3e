"""What a template can be given. The defaults describe one that takes any conversation as it comes."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]


class Position(Enum):
    """Of a system or developer message."""

    FIRST = "first"
    # After only others of its kind.
    LEADING = "leading"
    LATER = "later"


class ToolsPlace(Enum):
    """Where a template looks for the tools. The values are for the log."""

    TOOLS = "in `tools`"
    XML_TOOLS = "in `xml_tools`"
    AVAILABLE_TOOLS = "in `available_tools`"
    SYSTEM_TOOLS = "in the system message's `tools`"
    SYSTEM_FUNCTIONS = "in the system message's `functions`"
    TEXT = "as text"


# In place of a key: the reasoning is the first part of the content, as Mistral's templates have it.
THINKING_PART = "content"


@dataclass(frozen=True)
class Traits:
    # The roles whose content must be a list of parts.
    roles_with_parts: frozenset[str] = frozenset()
    # It loops over `tools` even when there are none.
    needs_tool_list: bool = False

    system_positions: frozenset[Position] = frozenset(Position)
    developer_positions: frozenset[Position] = frozenset()
    # It writes the system message into a user's turn; for the second, only one that ends the conversation.
    system_needs_user: bool = False
    system_needs_final_user: bool = False
    # It raises at some orders of turns. Which ones varies, so turns are only rearranged after it has.
    refuses_some_turns: bool = False
    needs_alternation: bool = False

    # None if we have no parser for the form in which it writes calls.
    tool_format: str | None = None
    tools_place: ToolsPlace = ToolsPlace.TOOLS
    tools_need_system: bool = False
    # It cannot do without a tool's description and parameters, or with arguments that are not an object.
    needs_complete_tools: bool = False

    writes_calls: bool = True
    writes_parallel_calls: bool = True
    writes_text_beside_calls: bool = True
    # Between two of the user's messages, only one of the assistant's may be without calls.
    takes_one_answer: bool = False
    writes_reasoning_and_text_beside_calls: bool = True
    arguments_as_string: bool = False
    needs_short_ids: bool = False
    # None if results must be a user's text.
    result_role: str | None = "tool"
    needs_result_name: bool = False

    reasoning_key: str = "reasoning_content"
