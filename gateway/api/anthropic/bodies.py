"""The bodies of /v1/messages and /v1/messages/count_tokens, translated to a chat."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from gateway.api.anthropic.blocks import InputMessages, TextContent
from gateway.api.anthropic.conversation import chat_messages
from gateway.api.anthropic.tools import ToolDefinition, ToolUseChoice, chat_tool_fields
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.protocol.request import Request
from tokenline.schemas.constraints import check_grammar_size
from tokenline.schemas.free_form import JsonObject
from tokenline.schemas.generation import ModelNames
from tokenline.schemas.limits import MAX_TOOLS
from tokenline.schemas.native import NativeBody
from tokenline.schemas.reading import StrictModel, parse_translated

_FORMAT_PARAM = "output_config.format"
# By the native name of each field.
_DIALECT_NAMES = {
    "stop": "stop_sequences",
    "max_completion_tokens": "max_tokens",
    "response_format": _FORMAT_PARAM,
    "enable_thinking": "thinking",
    "reasoning_effort": "output_config.effort",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}
# A message has no place for what these ask for, or `messages` already decides it.
# Each has the values that ask for nothing.
_UNSUPPORTED_NATIVE_FIELDS: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (),
    "background": (False,),
    "continue_final_message": (),
    "echo": (False,),
    "logprobs": (False,),
    "n": (1,),
    "prompt": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "top_logprobs": (0,),
}


class ThinkingConfig(StrictModel):
    hints: ClassVar = frozenset({"block_binding", "budget_tokens", "display"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(StrictModel):
    hints: ClassVar = frozenset({"task_budget"})

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensBody(StrictModel):
    """Fields that mean the same as in a chat are left for the chat's body to check."""

    model_config = ConfigDict(extra="allow")
    no_op_values: ClassVar = {"mcp_servers": ([],)}
    hints: ClassVar = frozenset(
        {
            "billing_policy",
            "context_management",
            "diagnostics",
            "fallback_credit_token",
            "fallbacks",
            "inference_geo",
            "server_timeout_minutes",
            "speed",
        }
    )
    # Each needs something that Anthropic keeps or runs.
    unsupported_fields: ClassVar = frozenset(
        {"compaction", "container", "mcp_servers", "resumption", "thread"}
    )

    messages: InputMessages
    system: TextContent = Field(default_factory=list)
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolUseChoice = ToolUseChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    # Where older clients put `output_config.format`.
    output_format: OutputFormat | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    # Checked as the chat's `stop`.
    stop_sequences: Any = None
    stream: bool = False

    @property
    def model(self) -> str | None:
        """`to_request` checks its type."""
        return (self.model_extra or {}).get("model")

    def to_request(self, served_model: ModelNames, random_seed: int) -> Request:
        native = parse_translated(NativeBody, self._passed_through() | self._translated(), _DIALECT_NAMES)
        request = native.to_request(served_model, random_seed)
        constraint = request.constraint
        if constraint and constraint.param == "response_format":
            constraint = replace(constraint, param=_FORMAT_PARAM)
        # `max_tokens` is required, so clients send a large one whatever room is left.
        return replace(request, constraint=constraint, cap_max_tokens=True)

    def _passed_through(self) -> dict[str, Any]:
        fields = self.model_extra or {}
        for name, value in fields.items():
            is_refused = name in _UNSUPPORTED_NATIVE_FIELDS and value not in _UNSUPPORTED_NATIVE_FIELDS[name]
            if is_refused or name in self.unsupported_fields:
                raise UnsupportedParameter(f"`{name}` is not supported.", name)
            if name in _DIALECT_NAMES:
                raise UnsupportedParameter(f"`{name}` is called `{_DIALECT_NAMES[name]}` here.", name)
        return fields

    def _translated(self) -> dict[str, Any]:
        messages = chat_messages(self.system, self.messages)
        return chat_tool_fields(self.tools, self.tool_choice) | {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "chat_template_kwargs": self._template_options(),
            "response_format": self._response_format(),
            # 0 asks only to cache the prompt. The one token is not shown.
            "max_tokens": self.max_tokens or 1,
            "stop": self.stop_sequences,
        }

    def _template_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"enable_thinking": self.thinking.type != "disabled"}
        if effort := self.output_config.effort:
            options["reasoning_effort"] = effort
        return options | self.chat_template_kwargs

    def _response_format(self) -> dict[str, Any] | None:
        if self.output_format and self.output_config.format:
            raise InvalidRequest(f"Give either `{_FORMAT_PARAM}` or `output_format`.", "output_format")
        output_format = self.output_config.format or self.output_format
        if output_format is None:
            return None
        check_grammar_size(output_format.definition, _FORMAT_PARAM)
        return {"type": "json_schema", "json_schema": {"schema": output_format.definition}}


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=0)]
