"""Runs the broker's store operations off its loop, so that Redis cannot hold that up."""

import logging
import os
import queue
import threading
from typing import Any

from tokenline.errors import TokenlineError
from tokenline.store.connection import Store
from tokenline.store.operations import Operation

logger = logging.getLogger(__name__)

_MAX_RESULTS_PER_TURN = 4096


class StoreThread:
    """Runs operations in order. `results_fd` becomes readable when there are results."""

    def __init__(self, store: Store) -> None:
        self._operations: queue.SimpleQueue[Operation[Any]] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[tuple[Operation[Any], Any]] = queue.SimpleQueue()
        # The pipe has one byte for each result.
        self.results_fd, self._notify_fd = os.pipe()
        self._store = store
        self._last_logged_error = ""
        threading.Thread(target=self._run, name="store", daemon=True).start()

    def submit(self, operation: Operation[Any]) -> None:
        self._operations.put(operation)

    def take_results(self) -> list[tuple[Operation[Any], Any]]:
        num_results = len(os.read(self.results_fd, _MAX_RESULTS_PER_TURN))
        return [self._results.get() for _ in range(num_results)]

    def _run(self) -> None:
        try:
            while True:
                self._execute(self._operations.get())
        except Exception:
            logger.exception("Crashed")
            os._exit(1)

    def _execute(self, operation: Operation[Any]) -> None:
        try:
            self._put_result(operation, self._store.run(operation))
        except TokenlineError as error:
            if error.message != self._last_logged_error:
                self._last_logged_error = error.message
                logger.warning("%s", error)
            self._put_result(operation, error)
            timed_out = "Timeout" in type(error.__cause__).__name__
            if timed_out:
                # Fail those behind it too, or each would wait out another timeout.
                for _ in range(self._operations.qsize()):
                    self._put_result(self._operations.get(), error)

    def _put_result(self, operation: Operation[Any], result: Any) -> None:
        self._results.put((operation, result))
        os.write(self._notify_fd, b".")
