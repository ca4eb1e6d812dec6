"""One trace of a function, and all that is left to do on each later call with the same signature."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import call
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.arguments import leaf_key, unwrapped
from hybrid.dispatch.parts import pass_on_writes, prepare_writes, sources_of
from hybrid.dispatch.placement import brought
from hybrid.explain.report import Report
from hybrid.frontends.guards.guard_set import owner
from hybrid.runtime.cuda.array import Storage, device_of
from hybrid.tracing.jit import trees
from hybrid.tracing.jit.nodes import Graph
from hybrid.tracing.jit.plan import Plan
from hybrid.tracing.jit.sizes import SizeHistory
from hybrid.tracing.jit.trace import Recorder
from hybrid.tracing.jit.traced import Traced, is_scalar, value_of

ARRAYS = (np.ndarray, Tensor)


class Replay:
    def __init__(
        self,
        function: Callable[..., Any],
        outline: trees.Outline,
        leaves: Sequence[Any],
        fuse: bool,
        history: SizeHistory,
    ) -> None:
        """Traces the function on the arguments that `outline` makes of the leaves."""
        recorder = Recorder([leaf for leaf in leaves if type(leaf) is int])
        self._positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, ARRAYS)]
        given = [recorder.given(unwrapped(leaf)) if isinstance(leaf, ARRAYS) else leaf for leaf in leaves]
        for position in self._positions:
            given[position].argument_id = id(leaves[position])
        self._results: list[Any] = []
        self._outline = trees.flatten(recorder.run(function, *trees.rebuild(outline, iter(given))), self._results)
        results = tuple(value_of(leaf, recorder) for leaf in self._results if isinstance(leaf, Traced))
        self._graph, self._fuse, self._recorder = Graph(tuple(recorder.nodes), results), fuse, recorder
        self._history = history
        self._assigned = [at for at in self._positions if value_of(given[at], recorder) in recorder.assigned]

        captured = recorder.captured.values()
        self._captured = [(each.value.slot, each.source, leaf_key(each.array, False)) for each in captured]
        sources = [leaves[position] for position in self._positions] or [each.source for each in captured]
        self._gives_tensors = any(isinstance(source, Tensor) for source in sources)
        held = [*enumerate(leaves[at] for at in self._positions), *((c.value.slot, c.source) for c in captured)]
        self._has_tensors = any(isinstance(source, Tensor) for _, source in held)
        self._elsewhere = [slot for slot, source in held if device_of(unwrapped(source)) is not recorder.device]
        self.read = list(recorder.read.values())
        written = [each.array for each in captured if each.value in recorder.written]
        returned = [unwrapped(r) for r in self._results if isinstance(r, ARRAYS) and not isinstance(r, Traced)]
        self.exposed = {id(owner(array)) for array in written + returned}  # memory that a call may alter or give out
        recorder.captured.clear()

    @cached_property
    def _plan(self) -> Plan:
        """Compiling is slow, so it waits until the caller has noted what the trace saw."""
        return Plan(self._graph, self._fuse, self._recorder.device, self._history)

    def explain(self) -> Report:
        from hybrid.tracing.jit.explain import explain  # a graph that only runs never pays for loading it

        return explain(self._plan)

    def bind(self, leaves: Sequence[Any]) -> list[Storage]:
        """The arrays that a run starts with, by slot."""
        arrays: list[Any] = [unwrapped(leaves[position]) for position in self._positions]
        arrays += [None] * (self._recorder.slots - len(arrays))
        for slot, source, _ in self._captured:
            arrays[slot] = unwrapped(source)
        return arrays

    def suits(self, arrays: list[Storage]) -> bool:
        """Whether the kernels, and the layouts of the captured arrays, are still as they were traced."""
        layouts = (leaf_key(arrays[slot], False) == key for slot, _, key in self._captured)
        return all(map(call, self._recorder.still_current)) and all(layouts)

    def run(self, leaves: Sequence[Any], arrays: list[Storage]) -> Any:
        if parts := [leaves[position] for position in self._assigned if sources_of(leaves[position])]:
            prepare_writes("the graph", [*leaves, *(source for _, source, _ in self._captured)], parts)
        if device := self._recorder.device:
            for slot in self._elsewhere:
                arrays[slot] = brought(None, arrays[slot], device, self._has_tensors)
        self._plan.run(arrays)
        if parts:
            pass_on_writes(parts)

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, Traced):
                return leaf
            slot = self._plan.result_slots[value_of(leaf, self._recorder)]
            if slot < len(self._positions):
                return leaves[self._positions[slot]]
            if self._gives_tensors or self._recorder.device:
                return Tensor(arrays[slot])
            return np.asarray(arrays[slot])[()] if is_scalar(leaf) else arrays[slot]

        return trees.rebuild(self._outline, map(result, self._results))


class Eager:
    """Stands in for the Replay of a function that cannot be traced."""

    read: Sequence[Tensor] = ()
    exposed: frozenset[int] = frozenset()

    def __init__(self, function: Callable[..., Any], outline: trees.Outline, reason: str) -> None:
        self._function, self._outline, self._reason = function, outline, reason

    def explain(self) -> Report:
        from hybrid.tracing.jit.explain import explain_eager

        return explain_eager(self._reason)

    def bind(self, leaves: Sequence[Any]) -> list[Storage]:
        return []

    def suits(self, arrays: list[Storage]) -> bool:
        return True

    def run(self, leaves: Sequence[Any], arrays: list[Storage]) -> Any:
        args, kwargs = trees.rebuild(self._outline, iter(leaves))
        return self._function(*args, **kwargs)
