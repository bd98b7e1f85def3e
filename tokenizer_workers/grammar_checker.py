"""Decides whether a grammar can be enforced, by generating from it at random.

llguidance builds its automata as it goes, so a grammar that compiles may still pass a limit at any mask.
"""

import hashlib
import mmap
import random
import re
import time
from collections.abc import Mapping

import numpy

from tokenline.runtime.grammars import Grammars, TrialMatcher

# While text is forced, every mask tokenizes all that is left of it.
MAX_FORCED_BYTES = 32_768
_MAX_WALKS = 8
# Masks in all the walks together. A longer grammar has more to visit.
_MIN_STEPS = 128
_MAX_STEPS = 4096
_CHARACTERS_PER_STEP = 16
# These leave a string or open a value, which a token drawn from the whole vocabulary seldom does.
_JSON_PUNCTUATION = '",:[{'
# CPU time, for what llguidance does not count: the most for one mask, and after how much the walks end.
_MAX_MASK_SECONDS = 0.5
_MAX_WALKING_SECONDS = 2.0
_CACHE_SLOTS = 16_384
_DIGEST_BYTES = 16
# llguidance's messages that do not name the keyword at fault, or that name its own options.
_SCHEMA_PROBLEMS = {
    r"oneOf constraints": "a value might fit two alternatives of a `oneOf`. Use `anyOf`.",
    r"look-?around": "a `pattern` has a look-around or a word boundary, which is not supported.",
    r"regex parse error: .*error: (.*)": r"a `pattern` is not valid: \1.",
    r"min/maxProperties": "`minProperties` and `maxProperties` need all of `properties` to be required.",
    r"regex for \w+ range": "a `minimum` or `maximum` is out of range.",
    r"Invalid type: (.*)": r"`type` cannot be \1.",
}


class _NotEnforceable(Exception):
    pass


class GrammarChecker:
    def __init__(self, grammars: Grammars, eos: int, vocabulary: Mapping[str, int]) -> None:
        self._grammars = grammars
        self._eos = eos
        self._punctuation = [vocabulary[mark] for mark in _JSON_PUNCTUATION if mark in vocabulary]
        # Digests of grammars that passed, each in the slot that it hashes to. Forked processes share it.
        self._passed = mmap.mmap(-1, _CACHE_SLOTS * _DIGEST_BYTES)
        self._vocabulary_error = ""
        self.special_tokens: Mapping[str, int] = {}
        try:
            self.special_tokens = grammars.special_tokens(eos, vocabulary)
        except ValueError as error:
            self._vocabulary_error = f"llguidance cannot read this model's tokenizer: {error}"

    def has_passed(self, grammar: str) -> bool:
        slot, digest = _cache_entry(grammar)
        return self._passed[slot] == digest

    def find_problem(self, grammar: str) -> str | None:
        """This may take seconds, and a grammar can overflow llguidance's stack."""
        if self._vocabulary_error:
            return self._vocabulary_error
        try:
            self._check(grammar)
        except _NotEnforceable as problem:
            return _in_the_requests_terms(str(problem))[:400]
        slot, digest = _cache_entry(grammar)
        self._passed[slot] = digest
        return None

    def _check(self, grammar: str) -> None:
        start = self._grammars.trial_matcher(grammar, self._eos)
        _allowed_tokens(start)
        if error := start.get_error():
            raise _NotEnforceable(error)
        steps_left = min(_MIN_STEPS + len(grammar) // _CHARACTERS_PER_STEP, _MAX_STEPS)
        # One walk that is caught in a recursion must not use up the steps of all.
        max_walk_steps = steps_left * 3 // 4
        deadline = time.thread_time() + _MAX_WALKING_SECONDS
        for seed in range(_MAX_WALKS):
            matcher = start.deep_copy()
            generator = random.Random(seed)
            for _ in range(max_walk_steps):
                if steps_left == 0 or time.thread_time() > deadline:
                    return
                steps_left -= 1
                self._step(matcher, generator)
                if matcher.is_stopped():
                    break
            error = matcher.get_error()
            # A dead end is no limit: a model may never go that way.
            if error and "NoExtension" not in error:
                raise _NotEnforceable(error)

    def _step(self, matcher: TrialMatcher, generator: random.Random) -> None:
        is_allowed = _allowed_tokens(matcher)
        if matcher.is_stopped():
            return
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise _NotEnforceable(f"it forces more than {MAX_FORCED_BYTES} bytes in a row.")
        # These may have a marker's token where the grammar wants its text. The mask then decides.
        if matcher.try_consume_tokens(matcher.compute_ff_tokens()):
            return
        punctuation = [token for token in self._punctuation if is_allowed[token]]
        if punctuation and generator.random() < 0.5:
            token = generator.choice(punctuation)
        else:
            allowed = numpy.flatnonzero(is_allowed)
            token = int(allowed[generator.randrange(len(allowed))])
        matcher.consume_tokens([token])


def _allowed_tokens(matcher: TrialMatcher) -> "numpy.typing.NDArray[numpy.bool_]":
    started_at = time.thread_time()
    bitmask = matcher.compute_bitmask()
    if time.thread_time() - started_at > _MAX_MASK_SECONDS and not matcher.get_error():
        raise _NotEnforceable(f"it takes more than {_MAX_MASK_SECONDS} s to find which tokens it allows.")
    return numpy.unpackbits(numpy.frombuffer(bitmask, numpy.uint8), bitorder="little").view(numpy.bool_)


def _in_the_requests_terms(error: str) -> str:
    """Leaves out llguidance's quotations of the grammar, which may be one that we wrote."""
    error = re.sub(r"(?m)^ *(\d+ \|.*|\^+)$", "", error.partition("<state>")[0])
    error = " ".join(error.split())
    _, is_about_schema, problem = error.partition("failed to compile JSON schema: ")
    if not is_about_schema:
        return re.sub(r"^(?:at )?(\d+)\(\d+\):", r"in line \1,", error)
    problem = re.split(r" while processing | Enable '", problem)[0]
    for pattern, explanation in _SCHEMA_PROBLEMS.items():
        if match := re.search(pattern, problem):
            return match.expand(explanation)
    return problem


def _cache_entry(grammar: str) -> tuple[slice, bytes]:
    digest = hashlib.blake2b(grammar.encode(), digest_size=_DIGEST_BYTES).digest()
    offset = int.from_bytes(digest) % _CACHE_SLOTS * _DIGEST_BYTES
    return slice(offset, offset + _DIGEST_BYTES), digest
