"""Follows a job's grammar through each of its sequences, in small pieces of work that any thread can do."""

import time
from array import array
from collections import deque
from collections.abc import Callable
from copy import copy

from tokenline.protocol.request import Grammar
from tokenline.runtime.grammars import Matcher

# Builds a matcher from a grammar and its end-of-sequence token.
CompileGrammar = Callable[[str, int], Matcher]

# llguidance lets go of the GIL to compile and to compute a mask, but not to consume tokens.
_TOKENS_PER_REPLAY = 32


class JobGrammar:
    """One thread at a time may call `compile` and `work`."""

    def __init__(self, grammar: Grammar, on_request: Callable[["JobGrammar"], object]) -> None:
        self.grammar = grammar
        # The states that need a mask, in the order in which they asked.
        self.requests: deque[GrammarState] = deque()
        # CPU time that the last piece of work took. A grammar counts as slow until it has shown otherwise.
        self.last_piece_seconds = 1.0
        self._closed = False
        self._on_request = on_request
        self._initial_matcher: Matcher | None = None

    def request_mask(self, state: "GrammarState") -> None:
        self.requests.append(state)
        self._on_request(self)

    def close(self) -> None:
        """A thread that is working on it stops after its current piece."""
        self._closed = True
        # Waiting states refer back to this object, which would keep the matchers until a full collection.
        self.requests = deque()

    def compile(self, compile_grammar: CompileGrammar) -> None:
        if not self._closed:
            self._initial_matcher = compile_grammar(self.grammar.text, self.grammar.eos)

    def work(self, seconds: float) -> float:
        """Answers requests until this much CPU time is spent. Returns the time that it took."""
        start = now = time.thread_time()
        requests = self.requests
        while self._initial_matcher and requests and now - start < seconds and not self._closed:
            state = requests.popleft()
            if not state.advance(self._initial_matcher):
                requests.appendleft(state)
                # Hands the GIL to the step loop, which would wait 5 ms for it after each of its own calls.
                time.sleep(0)
            before, now = now, time.thread_time()
            self.last_piece_seconds = now - before
        return now - start


class GrammarState:
    """Where one sequence is in the grammar. Its tokens must not change while `bitmask` is None."""

    def __init__(self, job_grammar: JobGrammar, output_ids: "array[int]") -> None:
        # The tokens that may come next.
        self.bitmask: bytes | None = None
        self.error = ""
        self.job_grammar = job_grammar
        self._output_ids = output_ids
        self._num_consumed = 0
        self._matcher: Matcher | None = None
        # A shared matcher is copied before it is used, which for a long sequence is costly too.
        self._owns_matcher = False
        self.request_mask()

    def request_mask(self) -> None:
        self.bitmask = None
        self.job_grammar.request_mask(self)

    def fork(self, output_ids: "array[int]") -> "GrammarState":
        self._owns_matcher = False
        child = copy(self)
        child._output_ids = output_ids
        return child

    def advance(self, initial_matcher: Matcher) -> bool:
        """Does one piece of work. True once the mask is there."""
        if not (self._matcher and self._owns_matcher):
            self._matcher = (self._matcher or initial_matcher).deep_copy()
            self._owns_matcher = True
        if tokens := self._output_ids[self._num_consumed : self._num_consumed + _TOKENS_PER_REPLAY]:
            self._matcher.consume_tokens(tokens.tolist())
            self._num_consumed += len(tokens)
        if self._num_consumed < len(self._output_ids):
            return False
        bitmask = allow_other_eos(self._matcher.compute_bitmask(), self.job_grammar.grammar)
        self.error = self._matcher.get_error()
        # Last, since the step loop may use the sequence from this moment on.
        self.bitmask = bitmask
        return True


def allow_other_eos(bitmask: bytes, grammar: Grammar) -> bytes:
    """llguidance is told of one EOS, so that all jobs share its index of the vocabulary."""
    if not grammar.other_eos or not bitmask[grammar.eos // 8] >> grammar.eos % 8 & 1:
        return bitmask
    widened = bytearray(bitmask)
    for token in grammar.other_eos:
        widened[token // 8] |= 1 << token % 8
    return bytes(widened)
