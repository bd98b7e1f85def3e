"""Brings adapters into the memory of every rank, on threads beside the step loop.

Only rank 0 reads files. It tells the others in line with its batches that an adapter is coming, and the
content then travels between their packing threads, which take adapters in the same order.
"""

import struct
from collections import deque
from concurrent import futures
from itertools import count
from typing import Any

import torch

from gpu_workers.backends.interface import LoraExecutor
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.lora.content import AdapterContent
from gpu_workers.lora.library import AdapterLibrary, naming_errors
from gpu_workers.lora.matching import match_modules
from gpu_workers.lora.peft_files import require_memory_for
from tokenline.errors import ModelLoadFailed, TokenlineError
from tokenline.protocol.models import Adapter

# A batch starts with a length, which is never negative. Then the handle, and the content's bytes.
_COMMAND = struct.Struct("=iiq")
_LOAD, _UNLOAD = -1, -2
# So that a slow download leaves threads for the others.
_NUM_READERS = 4
# A message that arrives while the loop waits for a thread is read this much later at most.
_WAIT_SECONDS = 0.005


class ThreadedAdapterLoader:
    """The engine's AdapterLoader. Threads start on first use."""

    def __init__(
        self, library: AdapterLibrary, executor: LoraExecutor, tp_group: TensorParallelGroup
    ) -> None:
        self.library = library
        self._executor = executor
        self._tp_group = tp_group
        self._handles = count(1)
        self._readers = futures.ThreadPoolExecutor(_NUM_READERS, "adapter-read")
        self._packer = futures.ThreadPoolExecutor(1, "adapter-pack")
        self._reading: dict[int, tuple[Adapter, futures.Future[AdapterContent]]] = {}
        self._packing: deque[tuple[int, futures.Future[None]]] = deque()

    # On rank 0

    def load(self, adapter: Adapter) -> int:
        handle = next(self._handles)
        self._reading[handle] = adapter, self._readers.submit(self.library.fetch, adapter)
        return handle

    def poll(self) -> dict[int, TokenlineError | None]:
        finished: dict[int, TokenlineError | None] = {}
        for handle in [handle for handle, (_, task) in self._reading.items() if task.done()]:
            adapter, reading = self._reading.pop(handle)
            try:
                content = reading.result()
            except TokenlineError as error:
                finished[handle] = error
                continue
            self._tell_ranks(_LOAD, handle, len(content.data))
            packing = self._packer.submit(self._install, adapter, handle, len(content.data), content)
            self._packing.append((handle, packing))
        while self._packing and self._packing[0][1].done():
            handle, packing = self._packing.popleft()
            try:
                finished[handle] = packing.result()
            except TokenlineError as error:
                finished[handle] = error
        return finished

    def unload(self, handle: int) -> None:
        self._tell_ranks(_UNLOAD, handle)
        self._drop(handle)

    def wait(self) -> None:
        tasks: list[futures.Future[Any]]
        tasks = [*(task for _, task in self._reading.values()), *(task for _, task in self._packing)]
        futures.wait(tasks, _WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _tell_ranks(self, command: int, handle: int, num_bytes: int = 0) -> None:
        if self._tp_group.size > 1:
            self._tp_group.broadcast(_COMMAND.pack(command, handle, num_bytes))

    # On the other ranks

    def follow(self, payload: bytes) -> bool:
        """False if what rank 0 sent is not about adapters."""
        if len(payload) != _COMMAND.size:
            return False
        command, handle, num_bytes = _COMMAND.unpack(payload)
        if command == _LOAD:
            # Rank 0 hears of any failure, and reports it.
            self._packer.submit(self._install, Adapter("from rank 0"), handle, num_bytes, None)
        elif command == _UNLOAD:
            self._drop(handle)
        return command in (_LOAD, _UNLOAD)

    # On every rank

    def _drop(self, handle: int) -> None:
        # Unmapping takes time too.
        self._packer.submit(self._executor.adapters.pop, handle, None)

    def _install(self, adapter: Adapter, handle: int, num_bytes: int, content: AdapterContent | None) -> None:
        """All ranks end with the adapter, or none does."""
        with naming_errors(adapter):
            with self._tp_group.failing_together(ModelLoadFailed):
                if content is None:
                    require_memory_for(num_bytes)
                    content = AdapterContent(torch.empty(num_bytes, dtype=torch.uint8))
            self._tp_group.broadcast_beside_steps(content.data)
            try:
                with self._tp_group.failing_together(ModelLoadFailed):
                    assert self.library.targets
                    weights = match_modules(content.weights(), self.library.targets)
                    # Before rank 0 can hear that it is there, and send a batch that needs it.
                    self._executor.adapters[handle] = self._executor.pack_adapter(weights)
            except Exception:
                self._executor.adapters.pop(handle, None)
                raise
