"""Turns one choice's generated tokens into text, reasoning and tool calls, and finds where it stops."""

from detokenizer.incremental_detokenizer import IncrementalDetokenizer
from detokenizer.text_rules_1.output_parser import MARKERS, OutputParser
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.request import Job


class ReplyText:
    def __init__(self, job: Job, vocabulary: Vocabulary, call_id_seed: str) -> None:
        sampling = job.sampling
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._num_tokens = 0
        self._detokenizer = IncrementalDetokenizer(sampling.stop, sampling.include_stop_str_in_output)
        self._parser = OutputParser(job.output_parser, call_id_seed) if job.output_parser else None

    def update(self, token: int, finish_reason: str | None) -> Event:
        """Moves on by one token, and returns the event's fields that depend on the text so far."""
        sampling = self._sampling
        parser = self._parser
        self._num_tokens += 1
        piece = self._vocabulary.piece(token)
        if finish_reason == "stop" and not sampling.include_stop_str_in_output:
            piece = b""
        elif sampling.skip_special_tokens and token in self._vocabulary.special:
            parser_needs_it = parser is not None and piece in MARKERS
            if not parser_needs_it:
                piece = b""

        is_last = finish_reason is not None
        may_stop = self._num_tokens > sampling.min_tokens
        text, stop_string = self._detokenizer.update(piece, is_last, may_stop)
        text_has_ended = is_last or stop_string is not None
        fields: Event = parser.update(text, text_has_ended) if parser else {"text": text}
        if stop_string is not None:
            finish_reason = "stop"
            fields["stop_reason"] = stop_string
        elif finish_reason == "stop" and token in sampling.stop_token_ids:
            fields["stop_reason"] = token
        if parser and parser.num_tool_calls and (finish_reason == "stop" or parser.finished):
            finish_reason = "tool_calls"
        if finish_reason:
            fields["finish_reason"] = finish_reason
        return fields
