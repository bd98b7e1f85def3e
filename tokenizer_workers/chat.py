"""Renders a conversation with the model's template, and works out how the reply will be marked up."""

import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tokenline.errors import InvalidRequest, StartupError, UnsupportedParameter
from tokenline.protocol.request import Chat, OutputParserConfig

Message = dict[str, Any]

# What a template must contain for the model to call tools in each format.
_TOOL_FORMATS = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]", "llama3": "ipython"}
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n"
    "To call one, reply with its name and arguments in this form:\n"
    '<tool_call>\n{{"name": "...", "arguments": {{...}}}}\n</tool_call>'
)


class ChatRenderer:
    def __init__(self, tokenizer: Any, model_name: str, template_path: Path | None) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name
        # These steer Transformers itself, or would replace the conversation.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        if template_path:
            try:
                tokenizer.chat_template = template_path.read_text(encoding="utf-8-sig")
                self.render(Chat(({"role": "user", "content": "Hello"},)))
            except (OSError, ValueError, InvalidRequest) as error:
                raise StartupError(f"Cannot use --chat-template {template_path}: {error}") from error

    def render(self, chat: Chat) -> str:
        template = self._template(chat)
        for name in sorted(self._reserved & chat.template_options.keys()):
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs")
        knows_tools = _knows_tools(template)
        messages = [_for_template(message, template) for message in chat.messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages if knows_tools else _with_tools_as_text(messages, chat.tools),
                tools=list(chat.tools) if knows_tools and chat.tools else None,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.template_options,
            )
        except Exception as error:
            # A template is the model's code, and may raise anything at a conversation it dislikes.
            raise InvalidRequest(
                f"The chat template refused `messages`: {error}"[:500], "messages"
            ) from error
        return text

    def markup(self, chat: Chat, prompt: str, constrained: bool) -> OutputParserConfig | None:
        names = tuple(tool["function"]["name"] for tool in chat.tools)
        if chat.required_tools:
            return OutputParserConfig(False, "json", names, chat.single_call)
        if constrained:
            return None
        tool_format = self._tool_format(chat) if chat.tools else None
        return OutputParserConfig(prompt.rstrip().endswith("<think>"), tool_format, names, chat.single_call)

    def _template(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest(
                f"{self._model_name} has no chat template. Send a `prompt`, or serve with --chat-template.",
                "messages",
            )
        return str(self._tokenizer.get_chat_template(tools=list(chat.tools) or None))

    def _tool_format(self, chat: Chat) -> str:
        template = self._template(chat)
        if not _knows_tools(template):
            return "hermes"
        for name, sign in _TOOL_FORMATS.items():
            # Some templates use Hermes's tag around XML.
            if sign in template and "<function=" not in template and "<arg_key>" not in template:
                return name
        raise UnsupportedParameter(
            "This model's tool-call format is not one that Tokenline reads. "
            "Set `tool_choice` to `required` or to a function, which works on any model.",
            "tool_choice",
        )


def _knows_tools(template: str) -> bool:
    return re.search(r"\{[{%][^}]*\btools\b", template) is not None


def _for_template(message: Message, template: str) -> Message:
    if message["role"] == "developer" and "developer" not in template:
        return message | {"role": "system"}
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        # The API carries arguments as a string, and templates expect the object.
        arguments = call["function"]["arguments"]
        with suppress(ValueError):
            arguments = from_json(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _with_tools_as_text(messages: list[Message], tools: tuple[dict[str, Any], ...]) -> list[Message]:
    """For a template that would drop tools, calls and results: writes them out in Hermes's form."""
    plain = []
    for message in messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content += f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        plain.append({name: value for name, value in message.items() if name != "tool_calls"})
        plain[-1].update(role=role, content=content)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        # Joined to the first message, since not every template takes a system message.
        first, instructions = plain[0], _TOOL_INSTRUCTIONS.format(tools=listed)
        parts = (
            [first["content"], instructions]
            if first["role"] == "system"
            else [instructions, first["content"]]
        )
        first["content"] = "\n\n".join(parts)
    return plain
