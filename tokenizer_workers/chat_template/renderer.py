"""Chooses among a model's templates, renders a chat, and says how to parse the reply."""

import inspect
import json
import logging
from dataclasses import dataclass
from typing import Any

from tokenizer_workers.chat_template import formats
from tokenizer_workers.chat_template.adapting import (
    TEXT_TOOL_FORMAT,
    adapt,
    ever_stricter,
    with_all_tool_use_as_text,
)
from tokenizer_workers.chat_template.probing import probe
from tokenizer_workers.chat_template.template import Refusal, Template
from tokenizer_workers.chat_template.thinking import ThinkingControls, probe_thinking
from tokenizer_workers.chat_template.traits import ToolsPlace, Traits
from tokenline.errors import InvalidRequest, StartupError
from tokenline.protocol.reply_formats import UNTYPED_TOOL_FORMATS, OutputParserConfig
from tokenline.protocol.request import Chat
from tokenline.runtime.settings import Settings

logger = logging.getLogger(__name__)

_SAMPLE = Chat(({"role": "user", "content": "Hello"},))


@dataclass(frozen=True)
class _ProbedTemplate:
    template: Template
    traits: Traits
    reasoning_format: str
    thinking: ThinkingControls

    @property
    def tool_format(self) -> str:
        return self.traits.tool_format or TEXT_TOOL_FORMAT


class ChatRenderer:
    """All probing is done here, at start-up. It also compiles the templates, or each forked process would."""

    def __init__(self, tokenizer: Any, model_name: str, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._model_name = model_name
        self._settings = settings
        # These steer Transformers itself, or would replace the conversation.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_options = {"messages", *parameters} - {"chat_template", "documents"}
        self._default_options: dict[str, Any] = json.loads(settings.default_chat_template_kwargs or "{}")
        path = settings.chat_template
        culprits = [f"--chat-template {path}"] if path else []
        culprits += ["--default-chat-template-kwargs"] if self._default_options else []
        try:
            sources = path.read_text(encoding="utf-8-sig") if path else tokenizer.chat_template or {}
            sources = sources if isinstance(sources, dict) else {"default": sources}
            self._templates = {name: self._probe(source) for name, source in sources.items() if source}
            if culprits:
                self.render(_SAMPLE)
        except (OSError, ValueError, InvalidRequest) as error:
            raise StartupError(f"Cannot use {' with '.join(culprits)}: {error}") from error

    def log_choices(self) -> None:
        for name, probed in self._templates.items():
            self._log_choices(name, probed)

    def render(self, chat: Chat) -> str:
        probed = self._choose(chat)
        variables = probed.thinking.translate(self._variables(chat.template_options))
        traits = probed.traits
        # With no parser for the model's own calls, it is asked for ours, unless a grammar will force them.
        if traits.tool_format is None and chat.tools and not chat.required_tools:
            traits = with_all_tool_use_as_text(traits)
        reasons = []
        refused = None
        for assumed in ever_stricter(traits):
            given = adapt(chat, assumed, variables)
            if given == refused:
                continue
            try:
                return probed.template.render(given)
            except Refusal as refusal:
                reasons.append(str(refusal))
                refused = given
        # The earlier reasons may be ones that a later form got past.
        raise InvalidRequest(f"The chat template refused `messages`: {reasons[-1]}"[:500], "messages")

    def output_parser_config(self, chat: Chat, prompt: str) -> OutputParserConfig:
        """For the reply that the model would write by itself, with no grammar."""
        probed = self._choose(chat)
        is_open = formats.starts_in_reasoning(probed.reasoning_format, chat, prompt)
        is_past = not is_open and formats.is_past_reasoning(probed.reasoning_format, chat, prompt)
        allowed = set(chat.allowed_tools)
        functions = [tool["function"] for tool in chat.tools]
        functions = [function for function in functions if not allowed or function["name"] in allowed]
        # No call can follow once Harmony's final message has begun.
        can_call = bool(functions) and not (is_past and probed.tool_format == "harmony")
        parameters = {function["name"]: function.get("parameters", {}) for function in functions}
        return OutputParserConfig(
            starts_in_reasoning=is_open,
            reasoning_format=None if is_past else probed.reasoning_format,
            tool_format=probed.tool_format if can_call else None,
            tool_names=tuple(function["name"] for function in functions),
            tool_parameters=parameters if probed.tool_format in UNTYPED_TOOL_FORMATS else {},
            single_call=chat.single_call,
            continues_message=chat.continue_final_message,
        )

    def _probe(self, source: str) -> _ProbedTemplate:
        settings = self._settings
        template = Template(self._tokenizer, source, settings.template_date)
        variables = self._variables({})
        # Which efforts it takes is not known yet.
        variables.pop("reasoning_effort", None)
        traits = probe(template, variables, settings.tool_call_parser)
        reasoning_format = settings.reasoning_parser or formats.find_reasoning_format(
            source, traits.tool_format, self._tokenizer.get_added_vocab()
        )
        thinking = probe_thinking(template, traits, reasoning_format)
        return _ProbedTemplate(template, traits, reasoning_format, thinking)

    def _log_choices(self, name: str, probed: _ProbedTemplate) -> None:
        place = probed.traits.tools_place if probed.traits.tool_format else ToolsPlace.TEXT
        shows_today = probed.template.reads_clock and not self._settings.template_date
        logger.info(
            "The %s chat template is given tools %s. Tool calls are read as %s, and reasoning as %s.%s",
            name,
            place.value,
            probed.tool_format,
            probed.reasoning_format,
            " It reads today's date, which --template-date pins." if shows_today else "",
        )

    def _variables(self, options: dict[str, Any]) -> dict[str, Any]:
        variables = self._default_options | options
        variables.pop("chat_template", None)
        if reserved := self._reserved_options & variables.keys():
            name = min(reserved)
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{name}`.", "chat_template_kwargs")
        documents = variables.get("documents")
        is_list = isinstance(documents, list) and all(isinstance(document, dict) for document in documents)
        if documents is not None and not is_list:
            raise InvalidRequest(
                "`documents` in `chat_template_kwargs` must be a list of objects.", "chat_template_kwargs"
            )
        return variables

    def _choose(self, chat: Chat) -> _ProbedTemplate:
        """As in Transformers, though a request can only name a template, never bring its own."""
        templates = self._templates
        if not templates:
            raise InvalidRequest(
                f"{self._model_name} has no chat template. Send a `prompt`, or serve with --chat-template.",
                "messages",
            )
        usual_name = "tool_use" if chat.tools and "tool_use" in templates else "default"
        name = (self._default_options | chat.template_options).get("chat_template", usual_name)
        if not isinstance(name, str) or name not in templates:
            raise InvalidRequest(
                f"{self._model_name} has no chat template named {name!r:.60}. `chat_template_kwargs` can set "
                f"`chat_template` to one of: {', '.join(sorted(templates))}.",
                "chat_template_kwargs",
            )
        return templates[name]
