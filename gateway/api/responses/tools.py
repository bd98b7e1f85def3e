"""Turns the tools of the Responses API into a chat's, which are all functions with one flat name."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from gateway.api.responses.nested_fields import parse_at
from tokenline.errors import InvalidRequest, UnsupportedParameter
from tokenline.schemas.field_policy import report_ignored
from tokenline.schemas.limits import MAX_TOOLS
from tokenline.schemas.reading import StrictModel

Tool = dict[str, Any]
Function = dict[str, Any]

# The one argument of the function that stands for a custom tool.
CUSTOM_TOOL_ARGUMENT = "input"
_DEFAULT_NAMESPACE = "functions"
# OpenAI's models are trained on these, and its servers run most. The model is not told of them.
_BUILT_IN_TYPES = (
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
)

_Name = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class _DescribedTool(StrictModel):
    hints: ClassVar = frozenset({"allowed_callers", "async", "defer_loading", "output_schema"})

    name: _Name
    description: str | None = None


class _FunctionTool(_DescribedTool):
    type: Literal["function"] = "function"
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _InputFormat(StrictModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(_DescribedTool):
    type: Literal["custom"]
    format: _InputFormat = _InputFormat(type="text")


class _Namespace(_DescribedTool):
    type: Literal["namespace"]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


class _AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


class CalledTool(NamedTuple):
    """What the client calls one of the chat's functions."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: Any, namespace: Any) -> Any:
    """A value that is no name is left for the chat's body to refuse."""
    if isinstance(name, str) and isinstance(namespace, str) and namespace not in ("", _DEFAULT_NAMESPACE):
        return f"{namespace}__{name}"
    return name


def called_tools(tools: list[Tool]) -> dict[str, CalledTool]:
    """By function name, those of a checked request's tools that are more than a plain function."""
    called = {}
    for tool in tools:
        namespace = tool["name"] if tool.get("type") == "namespace" else None
        for member in tool["tools"] if namespace else [tool]:
            is_custom = member.get("type") == "custom"
            if is_custom or namespace:
                name = member["name"]
                called[function_name(name, namespace)] = CalledTool(name, namespace, is_custom)
    return called


def chat_tools(tools: list[Tool]) -> list[Tool]:
    """A tool that is declared again, as `additional_tools` may, takes the place of the earlier one."""
    functions: dict[str, Function] = {}
    identities: dict[str, CalledTool] = {}
    num_tools = 0
    for index, tool in enumerate(tools):
        for identity, function in _functions_of(tool, f"tools[{index}]"):
            num_tools += 1
            if num_tools > MAX_TOOLS:
                raise InvalidRequest(
                    f"`tools` has more than {MAX_TOOLS} tools, with those in namespaces.", "tools"
                )
            name = function_name(identity.name, identity.namespace)
            if identities.setdefault(name, identity) != identity:
                raise InvalidRequest(f"`tools` has two tools that the model would know as {name}.", "tools")
            functions[name] = function | {"name": name}
    return [{"type": "function", "function": function} for function in functions.values()]


def chat_tool_choice(choice: Any, tools: list[Tool]) -> Any:
    """`tools` must have been checked."""
    if not isinstance(choice, dict):
        return choice
    if _is_built_in(choice):
        raise UnsupportedParameter(
            f"`tool_choice` asks for the built-in tool {choice['type'][:60]}, which is not supported.",
            "tool_choice",
        )
    if choice.get("type") != "allowed_tools":
        return _chat_choice_of(function_name(choice.get("name"), choice.get("namespace")))
    allowed = parse_at("tool_choice", _AllowedTools, choice)
    called = called_tools(tools)
    names = []
    for tool in allowed.tools:
        if tool.get("type") == "namespace":
            names += [name for name, member in called.items() if member.namespace == tool.get("name")]
        elif not _is_built_in(tool):
            names.append(function_name(tool.get("name"), tool.get("namespace")))
    functions = [_chat_choice_of(name) for name in names[: MAX_TOOLS + 1]]
    return {"type": "allowed_tools", "allowed_tools": {"mode": allowed.mode, "tools": functions}}


def _chat_choice_of(name: Any) -> Tool:
    if not isinstance(name, str):
        raise InvalidRequest("`tool_choice` must give each tool's `name`.", "tool_choice")
    return {"type": "function", "function": {"name": name}}


def _is_built_in(tool: Tool) -> bool:
    """Some have a suffix, as in `web_search_preview`."""
    tool_type = tool.get("type")
    return isinstance(tool_type, str) and tool_type.startswith(_BUILT_IN_TYPES)


def _functions_of(tool: Tool, path: str) -> Iterator[tuple[CalledTool, Function]]:
    if _is_built_in(tool):
        report_ignored(f"tools.{next(filter(tool['type'].startswith, _BUILT_IN_TYPES))}")
    elif tool.get("type") == "namespace":
        namespace = parse_at(path, _Namespace, tool)
        for index, member in enumerate(namespace.tools):
            identity, function = _function_of(member, f"{path}.tools[{index}]")
            # Once, since it may be long and the members many.
            if index == 0 and namespace.description:
                function["description"] = _paragraphs(namespace.description, function["description"])
            yield identity._replace(namespace=namespace.name), function
    else:
        yield _function_of(tool, path)


def _function_of(tool: Tool, path: str) -> tuple[CalledTool, Function]:
    if tool.get("type") != "custom":
        function = parse_at(path, _FunctionTool, tool)
        return CalledTool(function.name), {
            name: getattr(function, name) for name in ("description", "parameters", "strict")
        }
    custom = parse_at(path, _CustomTool, tool)
    description = "The tool's whole input, as plain text."
    if custom.format.type == "grammar":
        # The input is written inside a JSON string, where the grammar cannot be enforced.
        report_ignored("tools.format")
        description += f" It must match this {custom.format.syntax} grammar:\n{custom.format.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_TOOL_ARGUMENT: {"type": "string", "description": description}},
        "required": [CUSTOM_TOOL_ARGUMENT],
        "additionalProperties": False,
    }
    return CalledTool(custom.name, is_custom=True), {
        "description": custom.description,
        "parameters": parameters,
    }


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
