"""Runs each task where it holds up no smaller one.

A small task is answered at once. Any other gets a process: a few short ones run side by side, and long ones
take turns, one at a time. A task that proves larger than it looked starts again in the next class up.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenizer_workers import tasks
from tokenizer_workers.fair_queue import FairQueue
from tokenizer_workers.input_processor import InputProcessor
from tokenizer_workers.progress import OnStep
from tokenizer_workers.task_process import ProcessLimits, TaskProcess
from tokenizer_workers.tasks import Task, TaskMessage
from tokenline.errors import Unavailable
from tokenline.protocol import codec
from tokenline.protocol.messages import Tokenize, TokenizerCall, TokenizerResult

logger = logging.getLogger(__name__)

# Sizes are in bytes of plain text, of which a core tokenizes about a million a second.
_MAX_INLINE_SIZE = 32 << 10
_MAX_SHORT_SIZE = 256 << 10
_MAX_SHORT_PROCESSES = 4
_SHORT_LIMITS = ProcessLimits(cpu_seconds=0.5, is_cpu_per_step=False, wall_seconds=10, memory_bytes=48 << 20)
_LONG_WALL_SECONDS = 600
_LONG_MEMORY_BYTES = 256 << 20
# Well inside the time after which a gateway asks again.
_PENDING_SECONDS = 0.5


class _TooLargeForInline(Exception):
    pass


@dataclass(eq=False)
class _TaskClass:
    queue: FairQueue[Task]
    limits: ProcessLimits


class TaskRunner:
    def __init__(self, processor_for: Callable[[str], InputProcessor | None], stall_timeout: float) -> None:
        """It takes the id of a TextModel."""
        # Addresses and encoded messages, for the caller to send.
        self.outbox: list[tuple[str, bytes | bytearray]] = []
        self._processor_for = processor_for
        # One tenant cannot take every process.
        self._short = _TaskClass(FairQueue(_MAX_SHORT_PROCESSES, _MAX_SHORT_PROCESSES - 1), _SHORT_LIMITS)
        long_limits = ProcessLimits(
            cpu_seconds=stall_timeout,
            is_cpu_per_step=True,
            wall_seconds=_LONG_WALL_SECONDS,
            memory_bytes=_LONG_MEMORY_BYTES,
        )
        self._long = _TaskClass(FairQueue(1, 1), long_limits)
        # Those that are waiting or running, by id.
        self._tasks: dict[str, Task] = {}
        self._running: dict[Task, tuple[TaskProcess, _TaskClass]] = {}
        self._next_pending_at = 0.0

    def held_attempts(self) -> list[str]:
        return [task.id for task in self._tasks.values() if task.is_attempt]

    def output_fds(self) -> list[int]:
        """When one of these is readable, `advance` has something to do."""
        return [process.output_fd for process, _ in self._running.values()]

    def submit(self, message: TaskMessage) -> None:
        if tasks.task_id(message) in self._tasks:
            return
        size = tasks.estimate_size(message)
        if size <= _MAX_INLINE_SIZE and not tasks.may_drive_a_loop(message) and self._answer_inline(message):
            return
        task = Task(message)
        self._tasks[task.id] = task
        task_class = self._short if size <= _MAX_SHORT_SIZE else self._long
        task_class.queue.add(task.tenant, task)

    def abort(self, attempt: str) -> None:
        task = self._tasks.pop(attempt, None)
        if task is None:
            return
        if task in self._running:
            # It keeps its place until it has gone, and its memory with it.
            process, _ = self._running[task]
            process.kill()
        self._short.queue.discard(task.tenant, task)
        self._long.queue.discard(task.tenant, task)

    def advance(self) -> None:
        """Call after each batch of messages, and at least once in each heartbeat."""
        now = time.monotonic()
        for task, (process, task_class) in list(self._running.items()):
            if process.poll():
                self._on_exit(task, process, task_class)
            elif now > process.deadline:
                process.kill()
        for task_class in (self._short, self._long):
            while next_task := task_class.queue.start_next():
                self._start(next_task, task_class)
        if now >= self._next_pending_at:
            self._next_pending_at = now + _PENDING_SECONDS
            self._report_pending_calls()

    def _answer_inline(self, message: TaskMessage) -> bool:
        # A template adds text of its own.
        size_left: float = 2 * _MAX_INLINE_SIZE

        def on_step(param: str, size: float) -> None:
            nonlocal size_left
            size_left -= size
            if size_left < 0:
                raise _TooLargeForInline

        try:
            reply = tasks.answer(self._processor_for(message.text_model), message, on_step)
        except _TooLargeForInline:
            return False
        self.outbox.append((tasks.reply_address(message), codec.encode(reply)))
        return True

    def _start(self, task: Task, task_class: _TaskClass) -> None:
        try:
            process = TaskProcess(partial(self._answer_packed, task.payload), task_class.limits)
        except OSError as error:
            logger.warning("Cannot start a process: %s", error)
            task_class.queue.finish(task.tenant)
            failure = task.failure(Unavailable(f"The tokenizer cannot start a process: {error.strerror}."))
            self._reply(task, codec.encode(failure))
            return
        self._running[task] = (process, task_class)

    def _answer_packed(self, payload: bytes, on_step: OnStep) -> bytes:
        """Runs in the task's process."""
        message = codec.decode(payload)
        assert isinstance(message, Tokenize | TokenizerCall)
        return codec.encode(tasks.answer(self._processor_for(message.text_model), message, on_step))

    def _on_exit(self, task: Task, process: TaskProcess, task_class: _TaskClass) -> None:
        del self._running[task]
        task_class.queue.finish(task.tenant)
        was_aborted = self._tasks.get(task.id) is not task
        if was_aborted:
            return
        if process.exit_code == 0:
            self._reply(task, process.output)
        elif task_class is self._short:
            self._long.queue.add(task.tenant, task)
        else:
            self._reply(task, codec.encode(task.failure(process.error())))

    def _reply(self, task: Task, payload: bytes | bytearray) -> None:
        del self._tasks[task.id]
        self.outbox.append((task.reply_to, payload))

    def _report_pending_calls(self) -> None:
        for task in self._tasks.values():
            if not task.is_attempt:
                self.outbox.append((task.reply_to, codec.encode(TokenizerResult(task.id, pending=True))))
