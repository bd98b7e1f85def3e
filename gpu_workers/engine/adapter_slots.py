"""Decides which adapters are in memory. An attempt sits out until its own is, and then keeps it there."""

from collections.abc import Callable, KeysView
from dataclasses import dataclass, field
from typing import Protocol

from gpu_workers.engine.attempt import Attempt
from tokenline.errors import TokenlineError
from tokenline.protocol.models import Adapter

# Each time that the first in line has waited this long, one more adapter takes no new requests. After as
# long again, its running requests sit out too.
PATIENCE_STEPS = 128


class AdapterLoader(Protocol):
    """Only `wait` blocks. A handle names one load, and is above 0."""

    def load(self, adapter: Adapter) -> int: ...

    def poll(self) -> dict[int, TokenlineError | None]:
        """By handle, the loads that have ended since the last call."""

    def unload(self, handle: int) -> None: ...

    def wait(self) -> None:
        """For a moment, or until a load has got further."""


@dataclass(eq=False)
class _Entry:
    adapter: Adapter
    # The step in which it got in line for a slot.
    queued_at: int
    handle: int = 0
    # Ordered sets.
    users: dict[Attempt, None] = field(default_factory=dict)
    waiting: dict[Attempt, None] = field(default_factory=dict)


class AdapterSlots:
    def __init__(self, num_slots: int, loader: AdapterLoader, on_change: Callable[[Attempt], None]) -> None:
        self._num_slots = num_slots
        self._loader = loader
        self._on_change = on_change
        self._step = 0
        # By id. An entry moves from each of these to the next. The first is in order of arrival.
        self._queued: dict[str, _Entry] = {}
        self._loading: dict[str, _Entry] = {}
        self._loaded: dict[str, _Entry] = {}
        # Of the loaded: those that no attempt uses, least recently used first.
        self._idle: dict[str, None] = {}
        # Of the loaded: those that are to become idle, so that a steady load cannot keep others out for ever.
        # With the step at which that began.
        self._draining: dict[str, int] = {}

    @property
    def loaded_ids(self) -> KeysView[str]:
        return self._loaded.keys()

    @property
    def is_loading(self) -> bool:
        return bool(self._loading)

    @property
    def waiting_attempts(self) -> list[str]:
        entries = [
            *self._queued.values(),
            *self._loading.values(),
            *map(self._loaded.__getitem__, self._draining),
        ]
        return [attempt.name for entry in entries for attempt in entry.waiting]

    def add(self, attempt: Attempt, adapter: Adapter) -> None:
        entry = self._find(adapter.id) or self._queued.setdefault(adapter.id, _Entry(adapter, self._step))
        entry.waiting[attempt] = None
        if adapter.id in self._loaded and adapter.id not in self._draining:
            self._admit(entry)

    def remove(self, attempt: Attempt, adapter: Adapter) -> None:
        if not (entry := self._find(adapter.id)):
            return
        entry.users.pop(attempt, None)
        entry.waiting.pop(attempt, None)
        if adapter.id in self._queued and not entry.waiting:
            del self._queued[adapter.id]
        elif adapter.id in self._loaded and not entry.users:
            self._idle[adapter.id] = None

    def begin_step(self) -> dict[str, TokenlineError]:
        """Returns the attempts whose adapter could not be loaded."""
        self._step += 1
        failures = self._finish_loads() if self._loading else {}
        while self._queued and self._make_room():
            entry = self._queued.pop(next(iter(self._queued)))
            entry.handle = self._loader.load(entry.adapter)
            self._loading[entry.adapter.id] = entry
        if self._queued or self._draining:
            self._drain_for_first_in_line()
        return failures

    def wait(self) -> None:
        self._loader.wait()

    def _find(self, adapter_id: str) -> _Entry | None:
        return self._loaded.get(adapter_id) or self._loading.get(adapter_id) or self._queued.get(adapter_id)

    def _admit(self, entry: _Entry) -> None:
        for attempt in entry.waiting:
            attempt.adapter_handle = entry.handle
            self._on_change(attempt)
        entry.users |= entry.waiting
        entry.waiting.clear()
        if entry.users:
            self._idle.pop(entry.adapter.id, None)
        else:
            self._idle[entry.adapter.id] = None

    def _finish_loads(self) -> dict[str, TokenlineError]:
        failures, ended = {}, self._loader.poll()
        for entry in [entry for entry in self._loading.values() if entry.handle in ended]:
            del self._loading[entry.adapter.id]
            if error := ended[entry.handle]:
                for attempt in entry.waiting:
                    if (adapter := attempt.job.adapter) and adapter != entry.adapter:
                        # Its own source may still have this content.
                        self.add(attempt, adapter)
                    else:
                        failures[attempt.name] = error
            else:
                self._loaded[entry.adapter.id] = entry
                self._admit(entry)
        return failures

    def _make_room(self) -> bool:
        if len(self._loaded) + len(self._loading) < self._num_slots:
            return True
        if not self._idle:
            return False
        adapter_id = next(iter(self._idle))
        del self._idle[adapter_id]
        self._draining.pop(adapter_id, None)
        evicted = self._loaded.pop(adapter_id)
        self._loader.unload(evicted.handle)
        if evicted.waiting:
            self._queued[adapter_id] = _Entry(evicted.adapter, self._step, waiting=evicted.waiting)
        return True

    def _drain_for_first_in_line(self) -> None:
        first = next(iter(self._queued.values()), None)
        num_wanted = (self._step - first.queued_at) // PATIENCE_STEPS if first else 0
        if not num_wanted:
            while self._draining:
                self._admit(self._loaded[self._draining.popitem()[0]])
        while len(self._draining) < min(num_wanted, len(self._loaded)):
            others = (adapter_id for adapter_id in self._loaded if adapter_id not in self._draining)
            self._draining[min(others, key=lambda adapter_id: len(self._loaded[adapter_id].users))] = (
                self._step
            )
        oldest, since = next(iter(self._draining.items()), ("", self._step))
        if self._step - since >= PATIENCE_STEPS:
            self._suspend(self._loaded[oldest])

    def _suspend(self, entry: _Entry) -> None:
        """Their blocks stay good, since those go by the adapter's content."""
        for attempt in entry.users:
            attempt.adapter_handle = 0
            self._on_change(attempt)
        entry.waiting = entry.users | entry.waiting
        entry.users = {}
        self._idle[entry.adapter.id] = None
