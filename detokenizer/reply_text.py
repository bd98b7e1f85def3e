"""Turns one choice's generated tokens into text, reasoning and tool calls, and finds where it stops."""

import codecs

from detokenizer.output_parser import OutputParser
from detokenizer.reply_delta import ReplyDelta
from detokenizer.stop_strings import StopStrings
from detokenizer.text_rules_1.reply_text import ReplyText as ReplyTextUnderRules1
from detokenizer.vocabulary import Vocabulary
from tokenline.protocol.events import Event
from tokenline.protocol.reply_formats import OutputParserConfig
from tokenline.protocol.request import Job


class ReplyText:
    """Follows the rules that the job began under. Its state depends on the tokens alone."""

    def __init__(self, job: Job, vocabulary: Vocabulary, call_id_seed: str) -> None:
        rules = ReplyTextUnderRules1 if job.text_rules == 1 else _ReplyTextUnderCurrentRules
        self._reply = rules(job, vocabulary, call_id_seed)

    def update(self, token: int, finish_reason: str | None) -> Event:
        """Moves on by one token, and returns the event's fields that depend on the text so far."""
        return self._reply.update(token, finish_reason)


class _ReplyTextUnderCurrentRules:
    def __init__(self, job: Job, vocabulary: Vocabulary, call_id_seed: str) -> None:
        config = job.output_parser
        self._sampling = job.sampling
        self._vocabulary = vocabulary
        # An EOS that is ordinary text would make the answer break its grammar.
        self._never_included = job.grammar.other_eos if job.grammar else ()
        self._num_tokens = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_strings = StopStrings(job.sampling)
        self._delta = ReplyDelta(config or OutputParserConfig(), self._stop_strings, call_id_seed)
        self._parser = OutputParser(config, self._delta) if config else None
        # Text that goes on from the prompt's, or that must match a grammar, keeps the space it begins with.
        is_new_text = (
            config is not None and not config.continues_message and not config.has_constrained_answer
        )
        self._strips_space = is_new_text and vocabulary.strips_first_space

    def update(self, token: int, finish_reason: str | None) -> Event:
        delta = self._delta
        self._num_tokens += 1
        delta.may_stop = self._num_tokens > self._sampling.min_tokens
        self._read_token(token, finish_reason)
        if finish_reason:
            self._feed(self._decoder.decode(b"", final=True))
            if self._parser:
                self._parser.end(is_cut=finish_reason != "stop")
        if finish_reason or delta.finished:
            delta.end_reply()

        fields = delta.take()
        if delta.stop_string is not None:
            fields["stop_reason"] = delta.stop_string
        elif finish_reason == "stop" and token in self._sampling.stop_token_ids:
            fields["stop_reason"] = token
        if delta.finished or finish_reason == "stop":
            finish_reason = "tool_calls" if delta.has_whole_calls else "stop"
        if finish_reason:
            fields["finish_reason"] = finish_reason
        return fields

    def _read_token(self, token: int, finish_reason: str | None) -> None:
        sampling = self._sampling
        parser = self._parser
        piece = self._vocabulary.piece(token)
        is_included = sampling.include_stop_str_in_output and token not in self._never_included
        is_stop_token = finish_reason == "stop" and not is_included
        if not is_stop_token and not (sampling.skip_special_tokens and token in self._vocabulary.special):
            if self._strips_space and piece:
                self._strips_space = False
                piece = piece.removeprefix(b" ")
            self._feed(self._decoder.decode(piece))
            return

        left_out = piece.decode(errors="replace")
        if parser and (left_out in parser.markers or (parser.is_in_call and not finish_reason)):
            self._feed(self._decoder.decode(b"", final=True))
            parser.feed(left_out, is_hidden=True)
        elif left_out and not is_stop_token and (stand_in := self._stop_strings.stand_in(left_out)):
            self._feed(self._decoder.decode(b"", final=True) + stand_in)

    def _feed(self, text: str) -> None:
        if not text:
            return
        if self._parser:
            self._parser.feed(text)
        else:
            self._delta.add_content(text)
