"""The messages of a request, and their content blocks."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from tokenline.schemas.free_form import arguments_text
from tokenline.schemas.limits import MAX_INPUT_ITEMS, MAX_MESSAGES
from tokenline.schemas.reading import StrictModel

_MEDIA_BLOCKS = {"image": "Images", "document": "Documents"}


def _one_of(**block_types: type[StrictModel]) -> PlainValidator:
    """Unlike a tagged union, this keeps the tag out of an error's path, and says why media are refused."""

    def validate(block: Any, info: ValidationInfo) -> StrictModel:
        block_type = block.get("type") if isinstance(block, dict) else None
        if not isinstance(block_type, str):
            raise ValueError("Input should be a content block: an object with a `type`")
        if block_type in _MEDIA_BLOCKS:
            raise ValueError(
                f"{_MEDIA_BLOCKS[block_type]} are not supported. "
                "Tokenline takes only text, even for a multimodal model"
            )
        if block_type not in block_types:
            raise ValueError(
                f"A block of type `{block_type[:60]}` is not supported here, only {', '.join(block_types)}"
            )
        return block_types[block_type].model_validate(block, context=info.context)

    return PlainValidator(validate, json_schema_input_type=dict[str, Any])


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be text or a list of content blocks")
    _check_num_blocks(_count_blocks(content))
    return content


def _count_blocks(content: Any) -> int:
    """With those inside other blocks. It stops soon after the limit."""
    count = 0
    lists = [content]
    while lists and count <= MAX_INPUT_ITEMS:
        blocks = lists.pop()
        if isinstance(blocks, list):
            count += len(blocks)
            lists += [block.get("content") for block in blocks[:MAX_INPUT_ITEMS] if isinstance(block, dict)]
    return count


def _check_num_blocks(count: int) -> None:
    if count > MAX_INPUT_ITEMS:
        raise ValueError(f"Input is over the limit of {MAX_INPUT_ITEMS} messages and content blocks in all")


_TEXT_OR_BLOCKS = BeforeValidator(_as_blocks, json_schema_input_type=str | list[dict[str, Any]])


class TextBlock(StrictModel):
    hints: ClassVar = frozenset({"citations"})
    # The SDK adds this to replies that it has parsed.
    ignored_fields: ClassVar = frozenset({"parsed_output"})

    type: Literal["text"]
    text: str


TextContent = Annotated[list[Annotated[TextBlock, _one_of(text=TextBlock)]], _TEXT_OR_BLOCKS]


class SearchResultBlock(StrictModel):
    hints: ClassVar = frozenset({"citations"})

    type: Literal["search_result"]
    title: str
    source: str
    content: TextContent

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(block.text for block in self.content)])


class ToolReferenceBlock(StrictModel):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        """Every tool is in the prompt from the start, so its name is enough."""
        return self.tool_name


class ThinkingBlock(StrictModel):
    type: Literal["thinking"]
    thinking: str
    # Not checked: a client may write any other part of the prompt too.
    signature: str = ""


class RedactedThinkingBlock(StrictModel):
    type: Literal["redacted_thinking"]
    data: str


def _as_arguments(tool_input: Any, info: ValidationInfo) -> str:
    if not isinstance(tool_input, dict):
        raise ValueError("Input should be an object")
    return arguments_text(tool_input, info)


class ToolUseBlock(StrictModel):
    hints: ClassVar = frozenset({"caller", "toolset_name"})

    type: Literal["tool_use"]
    id: str
    name: str
    # As JSON text.
    input: Annotated[str, PlainValidator(_as_arguments, json_schema_input_type=dict[str, Any])]


_ResultPart = Annotated[
    TextBlock | SearchResultBlock | ToolReferenceBlock,
    _one_of(text=TextBlock, search_result=SearchResultBlock, tool_reference=ToolReferenceBlock),
]


class ToolResultBlock(StrictModel):
    hints: ClassVar = frozenset({"toolset_name"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultPart], _TEXT_OR_BLOCKS] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


Block = Annotated[
    TextBlock | SearchResultBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock,
    _one_of(
        text=TextBlock,
        search_result=SearchResultBlock,
        thinking=ThinkingBlock,
        redacted_thinking=RedactedThinkingBlock,
        tool_use=ToolUseBlock,
        tool_result=ToolResultBlock,
    ),
]


class InputMessage(StrictModel):
    hints: ClassVar = frozenset({"output_config"})

    role: Literal["user", "assistant", "system"]
    # Only a system message may have none.
    content: Annotated[list[Block], _TEXT_OR_BLOCKS] | None = None
    clear_at: Literal["never", "next_user_message"] = "never"


def _check_counts(messages: Any) -> Any:
    """Before any message is validated."""
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        raise ValueError(f"Input has {len(messages)} messages, over the limit of {MAX_MESSAGES}")
    _check_num_blocks(_count_blocks(messages))
    return messages


InputMessages = Annotated[list[InputMessage], Field(min_length=1), BeforeValidator(_check_counts)]
