"""The traces of one function, each kept for as long as all that it depended on is unchanged."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.frontends.guards.dependencies import run_guarded
from hybrid.frontends.guards.guard_set import owner
from hybrid.frontends.guards.reach import Reach
from hybrid.tracing.jit.replay import Replay

_MOST_TRACES = 64


class TraceCache:
    __slots__ = ("_function", "_lock", "_traces", "captured", "reason")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._lock = function, threading.RLock()
        self._traces: dict[Hashable, tuple[Replay, Callable[[], bool], list[Tensor]]] = {}
        self.captured: set[int] = set()  # the identities of the Tensors in the function's reach
        self.reason = ""  # why the last trace was not kept

    def get(self, key: Hashable) -> Replay | None:
        """None unless it may be replayed."""
        if (entry := self._traces.get(key)) is None:
            with self._lock:  # another thread may be tracing it
                entry = self._traces.get(key)
        return entry[0] if entry and entry[1]() else None

    def discard(self, key: Hashable) -> None:
        self._traces.pop(key, None)

    def add(self, key: Hashable, objects: list[object], trace: Callable[[], Replay]) -> tuple[Replay, Reach]:
        """Runs `trace`, and keeps its result if that may be replayed. `objects` are its other arguments."""
        with self._lock:
            self.discard(key)
            roots = [self._function, *objects, Tensor]  # users may give the class methods of their own
            made, is_current, self.reason = run_guarded(roots, trace, lambda made: made.read)
            reach = Reach(roots)
            held = (each.storage() for each in reach.tensors if each.has_memory)
            if made.exposed and not made.exposed <= {id(owner(each)) for each in (*reach.arrays, *held)}:
                self.reason = self.reason or "it writes or returns an array that it made, which is new on each call"
            if is_current and not self.reason:
                if len(self._traces) >= _MOST_TRACES:
                    self.discard(next(iter(self._traces)))
                self._traces[key] = made, is_current, reach.tensors
            kept = [tensor for _, _, tensors in list(self._traces.values()) for tensor in tensors]
            self.captured = set(map(id, reach.tensors + kept))
            return made, reach
