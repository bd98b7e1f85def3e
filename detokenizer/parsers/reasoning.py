"""Reads the reasoning that a reply begins with, between markers."""

from dataclasses import dataclass, field

from detokenizer.parsers.call_finder import CallFinder
from detokenizer.parsers.reader import Reader, Reading


@dataclass(frozen=True)
class ReasoningParser:
    # Each marker that opens a thought, with those that close it.
    delimiters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # May follow the opening marker, and is no part of the thought.
    labels: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    # Markers that may be around the answer.
    answer_wrapper: tuple[str, str] | None = None

    @property
    def closers(self) -> tuple[str, ...]:
        return tuple(closer for closers in self.delimiters.values() for closer in closers)

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.delimiters, *self.closers, *self.inner_markers)


def read_reasoning(
    reader: Reader, parser: ReasoningParser, finder: CallFinder, is_open: bool
) -> Reading[str]:
    """Reads up to the answer. Returns the space that it took of a reply with no reasoning."""
    space = "" if is_open else (yield from reader.take_space())
    # Some models write the marker again though the prompt has it.
    opener = yield from reader.skip(*parser.delimiters)
    if not opener and not is_open:
        return space
    yield from reader.skip(*parser.labels)
    closers = parser.delimiters[opener] if opener else parser.closers
    yield from reader.before(closers, finder.read_thought())
    yield from reader.skip(*closers)
    yield from reader.take_space()
    return ""


def read_wrapped_answer(
    reader: Reader, wrapper: tuple[str, str], finder: CallFinder, space: str
) -> Reading[None]:
    opener, closer = wrapper
    space += yield from reader.take_space()
    if (yield from reader.skip(opener)):
        yield from reader.take_space()
        yield from reader.before((closer,), finder.read_answer())
        yield from reader.skip(closer)
        space = yield from reader.take_space()
        if (yield from reader.at_end()):
            return
    yield from finder.read_answer(space)
