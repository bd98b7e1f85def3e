"""Renders a conversation with the model's template, and works out how to parse the reply."""

import inspect
import json
import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from tokenline.errors import InvalidRequest, StartupError, UnsupportedParameter
from tokenline.protocol.request import Chat, OutputParserConfig
from tokenline.runtime.settings import Settings

Message = dict[str, Any]

# What a template must contain for the model to call tools in each format.
_TOOL_FORMAT_MARKERS = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]", "llama3": "ipython"}
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n"
    "To call one, reply with its name and arguments in this form:\n"
    '<tool_call>\n{{"name": "...", "arguments": {{...}}}}\n</tool_call>'
)
_SAMPLE_MESSAGES = ({"role": "user", "content": "Hello"},)
_SAMPLE_ROLES = [("user",), ("user", "assistant", "user"), ("system", "user")]


class ChatRenderer:
    def __init__(self, tokenizer: Any, model_name: str, settings: Settings) -> None:
        template_path = settings.chat_template
        self._tokenizer = tokenizer
        self._model_name = model_name
        # These steer Transformers itself, or would replace the conversation.
        self._reserved_options = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._templates_that_need_parts: set[str] = set()
        if not template_path:
            self._try_templates()
            return
        try:
            tokenizer.chat_template = template_path.read_text(encoding="utf-8-sig")
            self._try_templates()
            self.render(Chat(_SAMPLE_MESSAGES))
        except (OSError, ValueError, InvalidRequest) as error:
            raise StartupError(f"Cannot use --chat-template {template_path}: {error}") from error

    def render(self, chat: Chat) -> str:
        template = self._template(chat)
        options = {name: value for name, value in chat.template_options.items() if name != "chat_template"}
        if reserved := self._reserved_options & options.keys():
            name = min(reserved)
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs")
        supports_tools = _supports_tools(template)
        messages = [_adapt_message(message, template) for message in chat.messages]
        if not supports_tools:
            messages = _with_tools_as_text(messages, chat.tools)
        if template in self._templates_that_need_parts:
            messages = _with_parts(messages)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tools=list(chat.tools) if supports_tools and chat.tools else None,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **options,
            )
        except MemoryError:
            raise
        except Exception as error:
            # A template is the model's code, and may raise anything at a conversation it dislikes.
            raise InvalidRequest(
                f"The chat template refused `messages`: {error}"[:500], "messages"
            ) from error
        return text

    def output_parser_config(self, chat: Chat, prompt: str) -> OutputParserConfig:
        """For the reply that the model would write by itself, with no grammar."""
        tool_names = tuple(tool["function"]["name"] for tool in chat.tools)
        return OutputParserConfig(
            starts_in_reasoning=prompt.rstrip().endswith("<think>"),
            tool_format=self._tool_format(chat) if chat.tools else None,
            tool_names=tool_names,
            single_call=chat.single_call,
        )

    def _templates(self) -> dict[str, str]:
        templates = self._tokenizer.chat_template or {}
        return templates if isinstance(templates, dict) else {"default": templates}

    def _try_templates(self) -> None:
        """This also compiles them, or each forked process would have to.

        A multimodal model's template may take content only as a list of parts, and silently drop a string.
        """
        for template in self._templates().values():
            for roles in _SAMPLE_ROLES:
                messages = [{"role": role, "content": f"Sample {index}"} for index, role in enumerate(roles)]
                texts = [message["content"] for message in messages]
                if not self._writes(template, messages, texts) and self._writes(
                    template, _with_parts(messages), texts
                ):
                    self._templates_that_need_parts.add(template)

    def _writes(self, template: str, messages: list[Message], texts: list[str]) -> bool:
        try:
            prompt = self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        except Exception:
            return False
        return all(text in prompt and f"'text': '{text}'" not in prompt for text in texts)

    def _template(self, chat: Chat) -> str:
        """Chosen as in Transformers, though a request can only name a template, never bring its own."""
        templates = self._templates()
        if not templates:
            raise InvalidRequest(
                f"{self._model_name} has no chat template. Send a `prompt`, or serve with --chat-template.",
                "messages",
            )
        usual_name = "tool_use" if chat.tools and "tool_use" in templates else "default"
        name = chat.template_options.get("chat_template", usual_name)
        if not isinstance(name, str) or name not in templates:
            raise InvalidRequest(
                f"{self._model_name} has no chat template named {name!r:.60}. `chat_template_kwargs` can set "
                f"`chat_template` to one of: {', '.join(sorted(templates))}.",
                "chat_template_kwargs",
            )
        return templates[name]

    def _tool_format(self, chat: Chat) -> str:
        template = self._template(chat)
        if not _supports_tools(template):
            return "hermes"
        # Some templates use Hermes's tag around XML.
        writes_xml = "<function=" in template or "<arg_key>" in template
        for tool_format, marker in _TOOL_FORMAT_MARKERS.items():
            if marker in template and not writes_xml:
                return tool_format
        raise UnsupportedParameter(
            "This model's tool-call format is not one that Tokenline reads. "
            "Set `tool_choice` to `required` or to a function, which works on any model.",
            "tool_choice",
        )


def _supports_tools(template: str) -> bool:
    return re.search(r"\{[{%][^}]*\btools\b", template) is not None


def _adapt_message(message: Message, template: str) -> Message:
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


def _with_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _with_tools_as_text(messages: list[Message], tools: tuple[dict[str, Any], ...]) -> list[Message]:
    """For a template that would drop tools, calls and results: writes them out in Hermes's form."""
    messages = [_calls_as_text(message) for message in messages]
    if tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = _TOOL_INSTRUCTIONS.format(tools=functions)
        # Joined to the first message, since not every template takes a system message.
        first = messages[0]
        if first["role"] == "system":
            first["content"] = "\n\n".join([first["content"], instructions])
        else:
            first["content"] = "\n\n".join([instructions, first["content"]])
    return messages


def _calls_as_text(message: Message) -> Message:
    message = dict(message)
    functions = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
    if functions:
        message["content"] += "".join(f"<tool_call>\n{function}\n</tool_call>" for function in functions)
    if message["role"] == "tool":
        message["role"] = "user"
        message["content"] = f"<tool_response>\n{message['content']}\n</tool_response>"
    return message
