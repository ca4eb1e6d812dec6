"""`hybrid.jit`, and the object that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch import placement, trees
from hybrid.dispatch.arguments import leaf_key
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.dispatch.frameworks import handler_for
from hybrid.errors import CompileError, user_span
from hybrid.explain.report import Report
from hybrid.frontends.signature import ConstantArgument
from hybrid.runtime.foreign import Library
from hybrid.tracing.jit.cache import TraceCache
from hybrid.tracing.jit.replay import Replay
from hybrid.tracing.jit.sizes import SizeHistory
from hybrid.tracing.jit.trace import ARRAYS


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
        if INTERCEPTOR.get() is not None:
            return self._traces.function(*args, **kwargs)
        replay, leaves, arrays, library = self._traces.find(args, kwargs)
        results = replay.run(leaves, arrays)
        if library is None:
            return results
        return trees.map_leaves(lambda leaf: library(leaf.storage()) if isinstance(leaf, Tensor) else leaf, results)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Says which calls run together for these arguments, and why each tensor between them stayed."""
        from hybrid.tracing.jit.explain import explain  # a graph that only runs never pays for loading it

        return explain(self._traces.find(args, kwargs)[0])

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

    __slots__ = ("_history", "cache", "function", "fuse")

    def __init__(self, function: Callable[..., Any], fuse: Callable[[], bool]) -> None:
        self.function, self.fuse = function, fuse
        self.cache, self._history = TraceCache(function), SizeHistory()

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Replay, list[Any], list[Any], Library | None]:
        """With the leaves, the arrays that a run starts with, and the first other library that has an array here."""
        leaves, treedef = trees.flatten((args, kwargs))
        arrays, library = list[Any](), None
        key: list[Hashable] = [treedef, fuse := self.fuse(), placement.TARGET]
        for at, leaf in enumerate(leaves):
            if type(leaf) is not np.ndarray:
                if not isinstance(leaf, ARRAYS):
                    if (own := placement.foreign_library(leaf)) is None:
                        key.append(ConstantArgument(leaf))
                        continue
                    leaves[at], library = (leaf := Tensor(own.borrow(leaf))), library or own
                if isinstance(leaf, Tensor):
                    placement.follow_target(leaf)
                    # A captured Tensor that is also an argument has two names, and a gradient has to know that.
                    name = id(leaf if leaf.base is None else leaf.base)
                    key.append((name in self.cache.captured and name, leaf.is_scalar))
                    leaf = leaf.storage()
            arrays.append(leaf)
            key.append(leaf_key(leaf, False))
        replay, count = self.cache.get(signature := tuple(key)), len(arrays)
        if replay is None or not replay.bind(arrays):
            objects = [leaf for leaf in leaves if not isinstance(leaf, ARRAYS)]
            trace = functools.partial(Replay, self.function, treedef, leaves, fuse, self._history)
            replay, reach = self.cache.add(signature, objects, trace)
            if any(isinstance(tensor, Tracer) and tensor.trace.hides_values for tensor in reach.tensors):
                self.cache.discard(signature)
                remedy = "Return it instead, or update a Parameter in place with `ops.Assign`."
                raise CompileError("the function keeps a traced tensor after it has returned", user_span(), remedy)
            replay.note_reach(reach, self.cache.reason)
            replay.bind(arrays := arrays[:count])
        return replay, leaves, arrays, library
