"""`hybrid.jit`, and the object that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from hybrid.array.tensor import Tensor
from hybrid.dispatch import placement
from hybrid.dispatch.arguments import leaf_key, unwrapped
from hybrid.dispatch.frameworks import handler_for
from hybrid.errors import CompileError, user_span
from hybrid.explain.report import Report
from hybrid.frontends.signature import ConstantArgument
from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.foreign import Library
from hybrid.tracing.guards.cache import TraceCache
from hybrid.tracing.jit import trees
from hybrid.tracing.jit.replay import ARRAYS, Eager, Replay
from hybrid.tracing.jit.sizes import SizeHistory
from hybrid.tracing.jit.trace import Untraceable, is_tracing
from hybrid.tracing.jit.traced import Traced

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

    __slots__ = ("_cache", "_history", "function", "fuse")

    def __init__(self, function: Callable[..., Any], fuse: Callable[[], bool]) -> None:
        self.function, self.fuse = function, fuse
        self._cache, self._history = TraceCache[Replay | Eager](function), SizeHistory()

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Found:
        leaves: list[Any] = []
        outline, fuse = trees.flatten((args, kwargs), leaves), self.fuse()
        library = _prepare(leaves)
        # A captured Tensor that is also an argument has two names, and a gradient has to know that.
        renamed = tuple(id(leaf) if id(leaf) in self._cache.captured else 0 for leaf in leaves)
        key = outline, fuse, placement.target(), renamed, *map(_key, leaves)
        replay = self._cache.get(key)
        if replay is None or not replay.suits(arrays := replay.bind(leaves)):
            objects = [leaf for leaf in leaves if not isinstance(leaf, ARRAYS)]
            replay, reach = self._cache.add(key, objects, lambda: self._trace(outline, leaves, fuse))
            if any(isinstance(tensor, Traced) for tensor in reach.tensors):
                self._cache.discard(key)
                remedy = "Return it instead, or update a Parameter in place with `ops.Assign`."
                raise CompileError("the function keeps a traced tensor after it has returned", user_span(), remedy)
            arrays = replay.bind(leaves)
        return replay, leaves, arrays, library

    def _trace(self, outline: trees.Outline, leaves: list[Any], fuse: bool) -> Replay | Eager:
        try:
            return Replay(self.function, outline, leaves, fuse, self._history)
        except Untraceable as reason:
            return Eager(self.function, outline, str(reason))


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
