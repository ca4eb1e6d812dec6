"""The traces of one function, each kept for as long as all that it depended on is unchanged."""

import threading
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, Generic, Protocol, TypeVar

from hybrid.array.tensor import Tensor
from hybrid.frontends.guards.guard_set import Guard, owner, random_states
from hybrid.frontends.guards.reach import Reach

_MOST_TRACES = 64


class Trace(Protocol):
    @property
    def read(self) -> Sequence[Tensor]:
        """The Tensors whose contents Python has seen."""

    @property
    def exposed(self) -> Set[int]:
        """The identities of the owners of the memory that a replay may alter or give out, apart from its arguments."""


T = TypeVar("T", bound=Trace)


class TraceCache(Generic[T]):
    __slots__ = ("_function", "_guard", "_lock", "_traces", "captured")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._lock = function, threading.RLock()
        # Each is kept with its arguments that are not arrays, whose state is watched too.
        self._traces: dict[Hashable, tuple[T, list[object]]] = {}
        self._guard: Guard | None = None
        self.captured: set[int] = set()  # the identities of the Tensors in the function's reach

    def get(self, key: Hashable) -> T | None:
        """None unless it may be replayed."""
        with self._lock:
            if self._guard and not self._guard.holds():
                self._traces.clear()
                self._guard = None
            return self._traces.get(key, (None, None))[0]

    def discard(self, key: Hashable) -> None:
        self._traces.pop(key, None)

    def add(self, key: Hashable, objects: list[object], trace: Callable[[], T]) -> tuple[T, Reach]:
        """Runs `trace`, and keeps its result if that may be replayed. `objects` are its other arguments."""
        with self._lock:
            self.discard(key)
            if len(self._traces) >= _MOST_TRACES:
                del self._traces[next(iter(self._traces))]
            roots = [self._function, *objects, *(each for _, others in self._traces.values() for each in others)]
            consulted = Reach(roots, only_consulted=True)
            before, drawn = Guard(consulted, ()), random_states(consulted.generators)
            made = trace()
            # A function that changes what it reads may do something else on its next call, whatever the arguments.
            is_steady = before.holds()
            if not is_steady:
                self._traces.clear()
            # What it changed without reading it, such as a count of its calls, is taken as it is now.
            reach = Reach(roots)
            held = [each.storage() for each in reach.tensors if hasattr(each, "_array")]
            lasting = {id(owner(each)) for each in (*reach.arrays, *held)}
            # An array that the function made is new on each call, and so is a random number or an iterator's item.
            is_drawn = consulted.has_hidden_state or random_states(consulted.generators) != drawn
            if is_steady and made.exposed <= lasting and not is_drawn:
                self._traces[key] = made, objects
            read = {id(tensor): tensor for each, _ in self._traces.values() for tensor in each.read}
            self._guard, self.captured = Guard(reach, read.values()), set(map(id, reach.tensors))
            return made, reach
