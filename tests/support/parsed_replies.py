"""Runs a reply through the detokenizer's `ReplyText`, as tokens with any text."""

import re
from dataclasses import dataclass, field

from detokenizer.reply_text import ReplyText
from tokenline.protocol.events import Choice
from tokenline.protocol.request import TEXT_RULES, Job, SamplingParams


class Special(str):
    """The text of a special token."""


class PieceVocabulary:
    """Token n is the reply's nth piece."""

    strips_first_space = False

    def __init__(self, pieces):
        self._pieces = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
        self.special = {token for token, piece in enumerate(pieces) if isinstance(piece, Special)}

    def piece(self, token):
        return self._pieces[token]


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    finish_reason: str = "stop"
    stop_string: str | None = None


def with_special_tokens(text, special_tokens):
    """The text's special tokens, and the runs between them."""
    if not special_tokens:
        return [text]
    parts = re.split(f"({'|'.join(map(re.escape, special_tokens))})", text)
    return [Special(part) if part in special_tokens else part for part in parts if part]


def cut(pieces, next_length):
    """Cuts all but special tokens into runs of bytes."""
    tokens = []
    for piece in pieces:
        if isinstance(piece, Special):
            tokens.append(piece)
            continue
        raw, start = piece.encode(), 0
        while start < len(raw):
            end = start + next_length()
            tokens.append(raw[start:end])
            start = end
    return tokens


def reply_events(pieces, config, ending="stop", text_rules=TEXT_RULES, **sampling):
    """With the ending `stop`, the model's last token is its EOS."""
    pieces = [*pieces, Special("<eos>")] if ending == "stop" else pieces
    job = Job(((0,),), (len(pieces),), SamplingParams(**sampling), None, config, text_rules=text_rules)
    reply = ReplyText(job, PieceVocabulary(pieces), "seed")
    events = []
    for token in range(len(pieces)):
        events.append(reply.update(token, ending if token == len(pieces) - 1 else None))
        if "finish_reason" in events[-1]:
            break
    return events


def parse(pieces, config, ending="stop", **sampling):
    events = reply_events(pieces, config, ending, **sampling)
    deltas = [delta for event in events for delta in event.get("tool_calls", ())]
    indices = [delta["index"] for delta in deltas]
    assert indices == sorted(indices), "a call ends before the next begins"
    choice = Choice(events)
    assert len({call["id"] for call in choice.tool_calls}) == sum("name" in delta for delta in deltas)
    calls = [(call["name"], call["arguments"]) for call in choice.tool_calls]
    # No stand-in for a special token is left: those cannot be encoded.
    "".join([choice.reasoning, choice.text, *map("".join, calls)]).encode()
    last = events[-1]
    return Parsed(choice.reasoning, choice.text, calls, last["finish_reason"], last.get("stop_reason"))
