"""`hybrid.jit`: the object that it makes, the traces that this keeps while their guards hold, and replaying one."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch import placement, trees
from hybrid.dispatch.arguments import leaf_key
from hybrid.dispatch.call import INTERCEPTOR, handler_for
from hybrid.dispatch.complex_numbers import IN_PAIRS, Splitter, is_complex_array, on_pairs
from hybrid.dispatch.kernel import taken_target
from hybrid.dispatch.placement import brought, storage_of
from hybrid.errors import CompileError, user_span
from hybrid.explain.report import Report, Section
from hybrid.frontends.guards.dependencies import run_guarded
from hybrid.frontends.guards.guard_set import owner
from hybrid.frontends.guards.reach import Reach
from hybrid.frontends.signature import ConstantArgument
from hybrid.runtime import native
from hybrid.runtime.arrays import overlap
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.cuda.array import Storage, device_of
from hybrid.runtime.foreign import Library
from hybrid.tracing.jit.graph import Graph
from hybrid.tracing.jit.plan import Plan, SizeHistory
from hybrid.tracing.jit.trace import ARRAYS, Recorder, Reference, Untraceable

_MOST_TRACES = 64
# A replay, the leaves, the arrays that a run starts with, and the first other library that has an array among them.
_Found = tuple["Replay", list[Any], list[Any], Library | None]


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
        if (found := self._traces.find(args, kwargs)) is None:
            args, kwargs = (splitter := Splitter()).split((args, kwargs))
            return splitter.returned(self._replayed(args, kwargs, self._traces.found(args, kwargs)))
        results = self._replayed(args, kwargs, found)
        return Splitter().joined(results) if found[0].gives_pairs else results

    def _replayed(self, args: Sequence[Any], kwargs: dict[str, Any], found: _Found) -> Any:
        replay, leaves, arrays, library = found
        if library is None:
            return replay.run(leaves, arrays)
        for leaf in map(trees.leaves_of((args, kwargs)).__getitem__, replay.written_arguments):
            if own := placement.foreign_library(leaf):
                own.note_write(leaf)
        results = replay.run(leaves, arrays)
        return trees.map_leaves(lambda leaf: library(leaf.storage()) if isinstance(leaf, Tensor) else leaf, results)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Says which calls run together for these arguments, and why each tensor between them stayed.

        `target` is as for a kernel.
        """
        from hybrid.tracing.jit.explain import explain  # a graph that only runs never pays for loading it

        target = taken_target(kwargs)
        if not (replay := self._traces.found(*Splitter().split((args, kwargs)))[0]).reason:
            with native.COMPILER_LOCK:
                return explain(replay.plan, replay.why_retraced, target)
        advice = f"The function runs eagerly, because {replay.reason}. Make that a Tensor, or pass it in."
        return Report.of([Section(advice, ())])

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

    __slots__ = ("_captured", "_history", "_kept", "_lock", "function", "fuse")

    def __init__(self, function: Callable[..., Any], fuse: Callable[[], bool]) -> None:
        self.function, self.fuse, self._history, self._lock = function, fuse, SizeHistory(), threading.RLock()
        self._kept = BoundedCache[Hashable, tuple[Replay, Callable[[], bool], list[Tensor]]](_MOST_TRACES)
        self._captured: set[int] = set()  # the identities of the Tensors in the function's reach

    def found(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Found:
        found = self.find(args, kwargs)
        assert found is not None
        return found

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> _Found | None:
        """None if an array is complex, and so has to be given in pairs."""
        leaves, treedef = trees.flatten((args, kwargs))
        arrays, library = list[Any](), None
        key: list[Hashable] = [treedef, fuse := self.fuse(), placement.TARGET]
        for at, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray:
                if leaf.dtype.kind == "c":
                    return None
            else:
                if (leaf.pairs is not None) if isinstance(leaf, Tensor) else is_complex_array(leaf):
                    return None
                if not isinstance(leaf, ARRAYS):
                    if (own := placement.foreign_library(leaf)) is None or own.is_key(leaf):
                        key.append(ConstantArgument(leaf))
                        continue
                    leaves[at], library = (leaf := Tensor(own.borrow(leaf))), library or own
                if isinstance(leaf, Tensor):
                    placement.follow_target(leaf)
                    # A captured Tensor that is also an argument has two names, and a gradient has to know that.
                    name = id(leaf if leaf.base is None else leaf.base)
                    key.append((name in self._captured and name, leaf.is_scalar))
                    leaf = leaf.storage()
            arrays.append(leaf)
            key.append(leaf_key(leaf, False))
        key.append(library)
        if (kept := self._kept.get(signature := tuple(key))) is None:
            with self._lock:  # another thread may be tracing it
                kept = self._kept.get(signature)
        count = len(arrays)
        if kept and kept[1]() and kept[0].bind(arrays):
            return kept[0], leaves, arrays, library
        with self._lock:
            replay = self._trace(signature, treedef, leaves, fuse, library)
        replay.bind(arrays := arrays[:count])
        return replay, leaves, arrays, library

    def _trace(
        self, signature: Hashable, treedef: trees.TreeDef, leaves: list[Any], fuse: bool, library: Library | None
    ) -> Replay:
        """The trace is kept if it may be replayed."""
        self._kept.pop(signature, None)
        # Users may give Tensor methods of their own.
        roots = [self.function, *(leaf for leaf in leaves if not isinstance(leaf, ARRAYS)), Tensor]
        trace = functools.partial(
            Replay, functools.partial(on_pairs, self.function), treedef, leaves, fuse, self._history, library
        )
        replay, is_current, reason = run_guarded(roots, trace, lambda made: made.read)
        reach = Reach(roots)
        if any(isinstance(tensor, Tracer) and tensor.traced_by.hides_values for tensor in reach.tensors):
            remedy = "Return it instead, or update a Parameter in place with `ops.Assign`."
            raise CompileError("the function keeps a traced tensor after it has returned", user_span(), remedy)
        held = (each.storage() for each in reach.tensors if each.has_memory)
        if replay.exposed and not replay.exposed <= {id(owner(each)) for each in (*reach.arrays, *held)}:
            reason = reason or "it writes or returns an array that it made, which is new on each call"
        if replay.shares_generator:
            reason = reason or "it uses a generator of random numbers that a kernel also draws from"
        replay.note_reach(reach, reason)
        if is_current and not reason:
            self._kept[signature] = replay, is_current, reach.tensors
        others = [tensor for _, _, tensors in list(self._kept.values()) for tensor in tensors]
        self._captured = set(map(id, reach.tensors + others))
        return replay


class Replay:
    """With a `reason`, the function could not be traced, and runs eagerly."""

    def __init__(
        self,
        function: Callable[..., Any],
        treedef: trees.TreeDef,
        leaves: Sequence[Any],
        fuse: bool,
        history: SizeHistory,
        library: Library | None,
    ) -> None:
        self._function, self._treedef, self._fuse, self._history = function, treedef, fuse, history
        self._positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, ARRAYS)]
        self._recorder = recorder = Recorder([leaf for leaf in leaves if type(leaf) is int])
        recorder.library, given = library, list(leaves)
        for at in self._positions:
            leaf, array = leaves[at], storage_of(leaves[at])
            given[at] = Tracer(recorder, recorder.given(array), array, getattr(leaf, "is_scalar", False))
            given[at].argument_id = id(getattr(leaf, "root", leaf))
        self.reason, results = "", list[Any]()
        try:
            results, self._nesting = recorder.run(function, *trees.unflatten(treedef, given))
        except Untraceable as reason:
            self.reason = str(reason)
            recorder.captured.clear()
        recorder.draws.finish()
        self.shares_generator = recorder.draws.is_shared
        self.gives_pairs = bool(self.reason) or trees.has_any(self._nesting, IN_PAIRS)
        self._results = [
            recorder.reference(x) if isinstance(x, Tracer) and x.traced_by.hides_values else x for x in results
        ]
        self._scalars = {x.value for x in results if isinstance(x, Tracer) and x.is_scalar}
        values = tuple(value for each in self._results if isinstance(each, Reference) for value in each.values)
        self._graph = Graph(tuple(recorder.nodes), values)

        captured = recorder.captured.values()
        self._captured = [(each.value.slot, each.source, leaf_key(each.array, False)) for each in captured]
        held = dict(enumerate(leaves[at] for at in self._positions)) | {c.value.slot: c.source for c in captured}
        self._has_tensors = any(isinstance(source, Tensor) for source in held.values())
        is_given_one = any(isinstance(leaves[at], Tensor) for at in self._positions)
        self._gives_tensors = bool(recorder.device) or (is_given_one if self._positions else self._has_tensors)
        self._elsewhere = [slot for slot, x in held.items() if device_of(storage_of(x)) is not recorder.device]
        self._roaming = {each.value.slot for each in captured if id(each.source) in recorder.roaming}
        self._room = [None] * (recorder.slots - len(self._positions))
        self._written = [value.slot for value in recorder.written if value.slot in held]
        self.written_arguments = [at for slot, at in enumerate(self._positions) if slot in recorder.assigned]
        self._seen: list[Any] = []
        self.read = list(recorder.seen.values())
        exposed = [each.array for each in captured if each.value in recorder.written]
        exposed += [storage_of(each) for each in self._results if isinstance(each, ARRAYS)]
        self.exposed = {id(owner(array)) for array in exposed}  # memory that a call may alter or give out
        recorder.captured.clear()

    def note_reach(self, reach: Reach, why_retraced: str) -> None:
        """Python may have read these while it was traced, which is too early if the graph writes them."""
        self.why_retraced = why_retraced
        if self._written:
            self._seen = [*reach.arrays, *(loan() for loan in reach.loans), *self.read]

    @cached_property
    def plan(self) -> Plan:
        """Compiling is slow, so it waits until the caller has noted what the trace saw."""
        return Plan(self._graph, self._fuse, self._recorder.device, self._history)

    def bind(self, arrays: list[Any]) -> bool:
        """Adds a slot for every other value to the arguments' memory. False if the trace has to be made again."""
        arrays += self._room
        is_current = True
        for slot, source, key in self._captured:
            arrays[slot] = storage_of(source)
            is_current &= leaf_key(arrays[slot], False) == key
        for check in self._recorder.still_current:
            is_current = is_current and check()
        return is_current

    def run(self, leaves: Sequence[Any], arrays: list[Any]) -> Any:
        if self.reason or (self._seen and self._writes_what_python_read(arrays)):
            args, kwargs = trees.unflatten(self._treedef, leaves)
            return self._function(*args, **kwargs)
        if device := self._recorder.device:
            for slot in self._elsewhere:
                arrays[slot] = brought(None, arrays[slot], device, self._has_tensors, slot in self._roaming)
        self.plan.run(arrays)
        wrapped: dict[int, Any] = {}
        if self._nesting is None:
            return self._result(self._results[0], leaves, arrays, wrapped)
        return trees.unflatten(self._nesting, [self._result(each, leaves, arrays, wrapped) for each in self._results])

    def _writes_what_python_read(self, arrays: list[Storage]) -> bool:
        pairs = ((arrays[slot], seen) for slot in self._written for seen in map(storage_of, self._seen))
        return any(device_of(first) is device_of(second) and overlap(first, second) for first, second in pairs)

    def _result(self, leaf: Any, leaves: Sequence[Any], arrays: list[Any], wrapped: dict[int, Any]) -> Any:
        if type(leaf) is not Reference:
            return leaf
        slots = self.plan.result_slots
        if (whole := wrapped.get(slot := slots[leaf.values[0]])) is None:
            is_scalar = leaf.values[0] in self._scalars
            if slot < len(self._positions):
                whole = leaves[self._positions[slot]]
            elif self._gives_tensors:
                whole = Tensor.wrap(arrays[slot], is_scalar)
            else:
                whole = np.asarray(arrays[slot])[()] if is_scalar else arrays[slot]
            wrapped[slot] = whole
        if not leaf.steps:
            return whole
        _, steps = leaf.resolved(arrays[slots[value]] for value in leaf.values)
        return (
            reduce(Tensor.viewed, steps, whole)
            if isinstance(whole, Tensor)
            else views.followed(np.asarray(whole), steps)
        )
