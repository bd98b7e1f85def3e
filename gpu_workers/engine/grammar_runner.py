"""Decides where grammars' work is done: quick masks on the step loop, and all else on other threads.

A sequence whose mask is not ready sits out the step, so a slow grammar slows only its own request.
"""

from collections.abc import Mapping
from concurrent import futures
from itertools import count
from queue import PriorityQueue

from gpu_workers.engine.grammar import CompileGrammar, JobGrammar
from tokenline.protocol.request import Grammar

# On the loop, masks may take half as long as the model's last step did, within these bounds.
_MIN_LOOP_SECONDS = 0.002
_MAX_LOOP_SECONDS = 0.05
# Masks that are counted on in advance may take this many times as long as the last did.
_MARGIN = 2
# How long one job keeps a thread before the next has its turn.
_TURN_SECONDS = 0.02
# A message that arrives while the loop waits for a thread is read this much later at most.
_WAIT_SECONDS = 0.005
# So that one slow grammar leaves a thread for the others.
_NUM_THREADS = 2


class GrammarRunner:
    def __init__(self, compile_grammar: CompileGrammar) -> None:
        self._compile_grammar = compile_grammar
        # Apart, so that no running stream's mask waits for a compilation. Threads start on first use.
        self._compile_threads = futures.ThreadPoolExecutor(_NUM_THREADS, "grammar-compile")
        self._mask_threads = futures.ThreadPoolExecutor(_NUM_THREADS, "grammar-mask")
        # Shortest text first.
        self._uncompiled: PriorityQueue[tuple[int, int, JobGrammar, futures.Future[float]]] = PriorityQueue()
        self._arrivals = count()
        # The grammars with work to do, and for each that a thread has, that thread's task.
        self._busy: dict[JobGrammar, futures.Future[float] | None] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def add(self, grammar: Grammar) -> JobGrammar:
        job_grammar = JobGrammar(grammar, on_request=lambda asked: self._busy.setdefault(asked, None))
        task = self._busy[job_grammar] = futures.Future[float]()
        self._uncompiled.put((len(grammar.text), next(self._arrivals), job_grammar, task))
        self._compile_threads.submit(self._compile_next)
        return job_grammar

    def remove(self, job_grammar: JobGrammar) -> None:
        job_grammar.close()
        self._busy.pop(job_grammar, None)

    def prepare_masks(self, last_step_seconds: float) -> None:
        seconds_left = _loop_seconds(last_step_seconds)
        for grammar in sorted(self._busy, key=lambda busy: busy.last_piece_seconds * len(busy.requests)):
            if task := self._busy[grammar]:
                if not task.done():
                    continue
                # Raises what the thread did.
                task.result()
            if grammar.last_piece_seconds < seconds_left:
                seconds_left -= grammar.work(seconds_left)
            if grammar.requests:
                self._busy[grammar] = self._mask_threads.submit(grammar.work, _TURN_SECONDS)
            else:
                del self._busy[grammar]

    def quick_grammars(
        self, num_masks: Mapping[JobGrammar, int], last_step_seconds: float
    ) -> set[JobGrammar]:
        """Those for which the next `prepare_masks` is likely to give this many masks."""
        seconds_left, quick = _loop_seconds(last_step_seconds) / _MARGIN, set()
        for grammar in sorted(num_masks, key=lambda one: one.last_piece_seconds * num_masks[one]):
            seconds_left -= grammar.last_piece_seconds * num_masks[grammar]
            if seconds_left > 0 and grammar not in self._busy:
                quick.add(grammar)
        return quick

    def wait(self) -> None:
        """For a moment, or until a thread has finished a task."""
        if tasks := [task for task in self._busy.values() if task]:
            futures.wait(tasks, _WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _compile_next(self) -> None:
        *_, grammar, task = self._uncompiled.get()
        try:
            grammar.compile(self._compile_grammar)
            task.set_result(grammar.work(_TURN_SECONDS))
        except BaseException as error:
            # A panic in Rust is no Exception.
            task.set_exception(error)


def _loop_seconds(last_step_seconds: float) -> float:
    return min(_MAX_LOOP_SECONDS, max(_MIN_LOOP_SECONDS, last_step_seconds / 2))
