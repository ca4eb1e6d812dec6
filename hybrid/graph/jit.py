"""`hybrid.jit`, and the object that it makes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from hybrid.errors import CompileError
from hybrid.frontends.signature import ConstantArgument
from hybrid.frontends.tir.node import user_span
from hybrid.graph import trees
from hybrid.graph.guards import Guard, owner, random_states
from hybrid.graph.reach import Reach
from hybrid.graph.replay import ARRAYS, Eager, Replay
from hybrid.graph.sizes import SizeHistory
from hybrid.graph.trace import Untraceable, is_tracing
from hybrid.graph.traced import Traced
from hybrid.kernels.arguments import leaf_key, unwrapped
from hybrid.kernels.frameworks import handler_for
from hybrid.reports.report import Report
from hybrid.runtime.cuda.array import Storage
from hybrid.tensor import Tensor, placement
from hybrid.tensor.foreign import Library

_MOST_TRACES = 64

_Found = tuple[Replay | Eager, list[Any], list[Storage], Library | None]


def _always() -> bool:
    return True


class Jit:
    """A function that is traced once for each signature, and whose graph then runs in its place."""

    def __init__(self, function: Callable[..., Any], fuse: Callable[[], bool] = _always) -> None:
        """`fuse` is asked on each call."""
        if not callable(function):
            raise CompileError(f"jit needs a function, not a {type(function).__name__}", user_span(), "Pass one.")
        functools.update_wrapper(self, function, updated=())
        self._traces = _Traces(function, fuse)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if handler := handler_for(args, kwargs):
            return handler(self, args, kwargs)
        if is_tracing():
            return self._traces.function(*args, **kwargs)
        replay, leaves, arrays, library = self._traces.find(args, kwargs)
        results = replay.run(leaves, arrays)
        if library is None:
            return results
        return trees.map_leaves(lambda leaf: library(leaf.storage()) if isinstance(leaf, Tensor) else leaf, results)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Says which calls run together for these arguments, and why each tensor between them stayed."""
        return self._traces.find(args, kwargs)[0].explain()

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no traces."""
        return Jit, (self._traces.function, self._traces.fuse)


class _Method(functools.partial[Any]):
    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        assert isinstance(self.func, Jit)
        return self.func.explain(*self.args, *args, **kwargs)


def jit(function: Callable[..., Any]) -> Jit:
    """Traces a function of kernels and `ops` into a graph, and fuses it."""
    return Jit(function)


class _Traces:
    """It has no `__dict__`, so that one traced function which calls another does not watch the other's traces."""

    __slots__ = ("_captured", "_guard", "_history", "_lock", "_replays", "function", "fuse")

    def __init__(self, function: Callable[..., Any], fuse: Callable[[], bool]) -> None:
        self.function, self.fuse = function, fuse
        # Each is kept with its arguments that are not arrays, whose state is watched too.
        self._replays: dict[Hashable, tuple[Replay | Eager, list[object]]] = {}
        self._guard: Guard | None = None
        self._captured: set[int] = set()  # the Tensors in its reach
        self._history = SizeHistory()
        self._lock = threading.RLock()

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Found:
        leaves: list[Any] = []
        outline, fuse = trees.flatten((args, kwargs), leaves), self.fuse()
        library = _prepare(leaves)
        # A captured Tensor that is also an argument has two names, and a gradient has to know that.
        renamed = tuple(id(leaf) if id(leaf) in self._captured else 0 for leaf in leaves)
        key = outline, fuse, placement.target(), renamed, *map(_key, leaves)
        with self._lock:
            if self._guard and not self._guard.holds():
                self._replays.clear()
                self._guard = None
            replay, _ = self._replays.get(key, (None, None))
            if replay is None or not replay.suits(arrays := replay.bind(leaves)):
                replay = self._trace(key, outline, leaves, fuse)
                arrays = replay.bind(leaves)
        return replay, leaves, arrays, library

    def _trace(self, key: Hashable, outline: trees.Outline, leaves: list[Any], fuse: bool) -> Replay | Eager:
        self._replays.pop(key, None)
        if len(self._replays) >= _MOST_TRACES:
            del self._replays[next(iter(self._replays))]
        objects = [leaf for leaf in leaves if not isinstance(leaf, ARRAYS)]
        roots = [self.function, *objects, *(each for _, others in self._replays.values() for each in others)]
        consulted = Reach(roots, only_consulted=True)
        before, drawn = Guard(consulted, ()), random_states(consulted.generators)
        replay: Replay | Eager
        try:
            replay = Replay(self.function, outline, leaves, fuse, self._history)
        except Untraceable as reason:
            replay = Eager(self.function, outline, str(reason))

        # A function that changes what it reads may do something else on its next call, whatever the arguments.
        is_steady = before.holds()
        if not is_steady:
            self._replays.clear()
        # What it changed without reading it, such as a count of its calls, is taken as it is now.
        reach = Reach(roots)
        if any(isinstance(tensor, Traced) for tensor in reach.tensors):
            remedy = "Return it instead, or update a Parameter in place with `ops.Assign`."
            raise CompileError("the function keeps a traced tensor after it has returned", user_span(), remedy)
        lasting = {id(owner(unwrapped(each))) for each in (*reach.arrays, *reach.tensors)}
        # An array that the function made is new on each call, and so is a random number or an iterator's item.
        is_drawn = consulted.has_hidden_state or random_states(consulted.generators) != drawn
        if is_steady and replay.exposed <= lasting and not is_drawn:
            self._replays[key] = replay, objects
        read = {id(tensor): tensor for each, _ in self._replays.values() for tensor in each.read}
        self._guard, self._captured = Guard(reach, read.values()), set(map(id, reach.tensors))
        return replay


def _prepare(leaves: list[Any]) -> Library | None:
    """Makes Tensors of other libraries' arrays, and gives the first such library. Tensors go to the target device."""
    first = None
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            placement.follow_target(leaf)
        elif library := placement.foreign_library(leaf):
            leaves[position], first = Tensor(library.borrow(leaf)), first or library
    return first


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, ARRAYS):
        return leaf_key(unwrapped(leaf), False), isinstance(leaf, Tensor)
    return ConstantArgument(leaf)
