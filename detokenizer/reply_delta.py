"""Gathers what a parser finds into the fields of the next token event, until the reply is finished."""

import hashlib
from typing import Any

from detokenizer.stop_strings import StopStrings
from tokenline.protocol.events import Event
from tokenline.protocol.reply_formats import OutputParserConfig


class ReplyDelta:
    """Stop strings apply to the content alone. Space that only sets off a thought or a call is left out."""

    def __init__(self, config: OutputParserConfig, stop_strings: StopStrings, call_id_seed: str) -> None:
        self.may_stop = True
        self.stop_string: str | None = None
        # A stop string was met, or the one call that was allowed is whole.
        self.finished = False
        self._config = config
        self._stop_strings = stop_strings
        self._call_id_seed = call_id_seed
        self._fields: Event = {"text": ""}
        self._num_calls = 0
        self._num_whole_calls = 0
        self._content = _Trimmer(None, trims_start=False)
        # Granite's markers are sentences, with a space after or before them.
        self._reasoning = _Trimmer(None if config.reasoning_format == "granite" else "\n", trims_start=True)

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, and none of them broke off."""
        return self._num_whole_calls == self._num_calls > 0

    def take(self) -> Event:
        fields, self._fields = self._fields, {"text": ""}
        return fields

    def add_reasoning(self, text: str) -> None:
        if not self.finished and (text := self._reasoning.trim(self._stop_strings.without_stand_ins(text))):
            self._fields["reasoning"] = self._fields.get("reasoning", "") + text

    def add_content(self, text: str, is_last: bool = False) -> None:
        if self.finished:
            return
        text, self.stop_string = self._stop_strings.update(text, is_last, self.may_stop)
        self.finished = self.stop_string is not None
        self._fields["text"] += self._content.trim(text) if self._config.tool_format else text

    def begin_call(self, name: str) -> None:
        # No stop string reaches across a call.
        self.add_content("", is_last=True)
        if self.finished:
            return
        self._content.trims_start = True
        self._num_calls += 1
        # Nine letters and digits, as Mistral's template demands when the call is sent back.
        call_id = hashlib.sha256(f"{self._call_id_seed} {self._num_calls}".encode()).hexdigest()[:9]
        self._call_delta().update(id=call_id, name=self._stop_strings.without_stand_ins(name))

    def add_arguments(self, text: str) -> None:
        if text and not self.finished:
            self._call_delta()["arguments"] += self._stop_strings.without_stand_ins(text)

    def end_call(self) -> None:
        if not self.finished:
            self._num_whole_calls += 1
            self.finished = self._config.single_call

    def end_reply(self) -> None:
        self.add_content("", is_last=True)
        if not self._num_calls:
            self._fields["text"] += self._content.take_held()

    def _call_delta(self) -> dict[str, Any]:
        """The current call's entry in this event's `tool_calls`."""
        index = self._num_calls - 1
        call_deltas: list[dict[str, Any]] = self._fields.setdefault("tool_calls", [])
        if not call_deltas or call_deltas[-1]["index"] != index:
            call_deltas.append({"index": index, "arguments": ""})
        return call_deltas[-1]


class _Trimmer:
    """`str.strip` for a stream: holds back space until something else follows it."""

    def __init__(self, characters: str | None, trims_start: bool) -> None:
        self.trims_start = trims_start
        self._characters = characters
        self._has_begun = False
        self._held: list[str] = []

    def trim(self, text: str) -> str:
        if self.trims_start and not self._has_begun:
            self._held = []
            text = text.lstrip(self._characters)
        certain = text.rstrip(self._characters)
        ending = text[len(certain) :]
        if certain:
            self._has_begun = True
            certain = self.take_held() + certain
        if ending:
            self._held.append(ending)
        return certain

    def take_held(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
