"""The grammar of a whole chat reply: maybe a thought, and then calls or an answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenizer_workers.structured_output.lark_builder import (
    ANY_TEXT,
    SPACE,
    LarkBuilder,
    Terminal,
    not_starting_with,
    regex,
    without,
)
from tokenizer_workers.structured_output.reasoning import THOUGHTS
from tokenizer_workers.structured_output.tool_calls import Calls, CallWriter, Tool
from tokenline.protocol.reply_formats import JSON_TOOL_FORMAT, OutputParserConfig

_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
# A grammar of its own, so that its rule names and its `%ignore` stay inside it.
_ANSWER = "@answer"


@dataclass(frozen=True)
class ReplyForm:
    """A reply is calls to `tools`, or an `answer` in that grammar, or else text if that is allowed."""

    config: OutputParserConfig
    tools: Sequence[Tool] = ()
    answer: str | None = None
    allows_text: bool = False


def reply_grammar(form: ReplyForm, special_tokens: Mapping[str, int]) -> str:
    """Raises NotWritable if the tool format cannot express a schema."""
    if form.answer is not None and not form.tools and form.config.reasoning_format is None:
        return form.answer
    builder = LarkBuilder(special_tokens)
    config = form.config
    writer = None
    if form.tools and config.tool_format:
        writer = CallWriter(builder, form.tools, config.tool_format, config.single_call, form.allows_text)
    if config.reasoning_format == "harmony":
        start = _harmony_reply(builder, form, writer)
    else:
        calls = writer.calls() if writer else Calls({})
        if config.is_call_forced and not calls.bare:
            # A model that was not about to call may never find its own marker likely.
            as_json = CallWriter(builder, form.tools, JSON_TOOL_FORMAT, config.single_call, in_text=False)
            calls = replace(calls, bare=as_json.calls().bare)
        start = _MarkedReply(builder, form, calls).expression()
    if form.answer is None:
        return builder.text(start)
    grammars = {"reply": builder.text(start), "answer": form.answer}
    return json.dumps({"grammars": [{"name": name, "lark_grammar": text} for name, text in grammars.items()]})


class _MarkedReply:
    def __init__(self, builder: LarkBuilder, form: ReplyForm, calls: Calls) -> None:
        self._builder = builder
        self._form = form
        self._calls = calls

    def expression(self) -> str:
        config = self._form.config
        if config.reasoning_format is None:
            return self._content([])
        thoughts = THOUGHTS[config.reasoning_format]
        # Some models write the opening again though the prompt has it.
        alternatives = [
            f"{self._builder.sequence(SPACE, each.opening, each.label)} {self._thought(each.closings)}"
            for each in thoughts
        ]
        if config.starts_in_reasoning:
            closings = dict.fromkeys(closing for each in thoughts for closing in each.closings)
            return self._builder.rule(*alternatives, self._thought(list(closings)))
        return self._builder.rule(*alternatives, self._content([each.opening for each in thoughts]))

    def _thought(self, closings: Sequence[str]) -> str:
        """From just after its opening to the end of the reply."""
        builder = self._builder
        text = builder.terminal(without(ANY_TEXT, [*closings, *self._calls.after_marker]))
        closed = builder.rule(*(builder.sequence(text, closing) for closing in closings))
        if self._form.allows_text:
            ending = builder.rule(f"{closed} {self._content([])}", builder.sequence(text))
        else:
            ending = f"{closed} {builder.sequence(SPACE)} {self._content([])}"
        if not self._calls.after_marker:
            return ending
        # Calls within a thought count if the reply ends with them, and are otherwise drafts.
        calls = builder.rule(*self._marked_calls(text))
        return f"{calls}* {builder.rule(ending, calls)}"

    def _content(self, other_markers: list[str]) -> str:
        form, calls = self._form, self._calls
        alternatives = [self._with_space_after(calls.bare)] if calls.bare else []
        if form.answer is not None:
            alternatives.append(_ANSWER)
        if not form.allows_text:
            # Some templates put space before a call. Only a line break is unlikely to begin an answer.
            space = SPACE if form.answer is None else regex(r"\n?")
            return self._builder.rule(*alternatives, *self._marked_calls(space))
        text = without(ANY_TEXT, [*calls.after_marker, *other_markers])
        text = self._builder.terminal(not_starting_with(text, [calls.bare_start] if calls.bare_start else []))
        return self._builder.rule(*alternatives, self._builder.sequence(text), *self._marked_calls(text))

    def _marked_calls(self, text_before: Terminal) -> list[str]:
        return [
            f"{self._builder.sequence(text_before, marker)} {self._with_space_after(calls)}"
            for marker, calls in self._calls.after_marker.items()
        ]

    def _with_space_after(self, calls: str) -> str:
        """Space may set off the next call, so a model that wrote some would otherwise have to make one."""
        if self._form.config.tool_format == JSON_TOOL_FORMAT:
            return calls
        return f"{calls} {self._builder.sequence(SPACE)}"


def _harmony_reply(builder: LarkBuilder, form: ReplyForm, writer: CallWriter | None) -> str:
    """`<|call|>` and `<|return|>` are EOS tokens, so the grammar ends just before them."""
    text = builder.terminal(without(ANY_TEXT, _HARMONY_MARKERS))
    rest_of_message = builder.sequence(text, "<|end|>", "<|start|>", "assistant")
    # A comment to the user would be content, which a form has no room for.
    channels = ["analysis", "commentary"] if form.allows_text else ["analysis"]
    header = builder.rule(*(builder.sequence("<|channel|>", channel, "<|message|>") for channel in channels))
    final = builder.sequence("<|channel|>", "final", "<|message|>")
    endings = [writer.harmony_call()] if writer else []
    if form.answer is not None:
        typed_final = builder.sequence("<|channel|>", "final ", "<|constrain|>", "json", "<|message|>")
        endings.append(f"({final} | {typed_final}) {_ANSWER}")
    if form.allows_text:
        endings.append(f"({final} | {header}) {builder.sequence(text)}")
    opened = rest_of_message if form.config.starts_in_reasoning else ""
    return f"{opened} ({header} {rest_of_message})* {builder.rule(*endings)}"
