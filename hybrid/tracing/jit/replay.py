"""One trace of a function, and all that is left to do on each later call with the same signature."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch import trees
from hybrid.dispatch.arguments import leaf_key
from hybrid.dispatch.placement import brought, storage_of
from hybrid.frontends.guards.guard_set import owner
from hybrid.frontends.guards.reach import Reach
from hybrid.runtime.arrays import overlap
from hybrid.runtime.cuda.array import Storage, device_of
from hybrid.tracing.jit.graph import Graph
from hybrid.tracing.jit.plan import Plan
from hybrid.tracing.jit.sizes import SizeHistory
from hybrid.tracing.jit.trace import ARRAYS, Recorder, Reference, Untraceable


class Replay:
    """With a `reason`, the function could not be traced, and runs eagerly."""

    def __init__(
        self,
        function: Callable[..., Any],
        treedef: trees.TreeDef,
        leaves: Sequence[Any],
        fuse: bool,
        history: SizeHistory,
    ) -> None:
        self._function, self._treedef, self._fuse, self._history = function, treedef, fuse, history
        self._positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, ARRAYS)]
        self._recorder = recorder = Recorder([leaf for leaf in leaves if type(leaf) is int])
        given = list(leaves)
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
        self._results = [
            recorder.reference(x) if isinstance(x, Tracer) and x.trace.hides_values else x for x in results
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
        self._room = [None] * (recorder.slots - len(self._positions))
        self._written = [value.slot for value in recorder.written if value.slot in held]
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
                arrays[slot] = brought(None, arrays[slot], device, self._has_tensors)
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
