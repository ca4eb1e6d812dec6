"""A graph that is ready to run: its launches in order, and when each array is let go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hybrid.runtime import native
from hybrid.runtime.cuda.array import Storage
from hybrid.runtime.cuda.device import Device
from hybrid.tracing.jit.cleanup import bypass_copies, drop_dead, share_common
from hybrid.tracing.jit.launches import Launch, launches_of
from hybrid.tracing.jit.nodes import Graph
from hybrid.tracing.jit.sizes import SizeHistory


@dataclass(frozen=True, slots=True)
class _Step:
    run: Callable[[list[Storage]], Sequence[Storage]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    finished: tuple[int, ...]  # the slots that nothing later needs


class Plan:
    def __init__(self, graph: Graph, fuse: bool, device: Device | None, history: SizeHistory) -> None:
        shared = share_common(graph)
        with native.COMPILER_LOCK:
            self.graph = drop_dead(bypass_copies(shared))
            self.launches: list[Launch] = launches_of(self.graph, fuse, device, history)
        self.shared_count = len(graph.nodes) - len(shared.nodes)
        self.dropped_count = len(shared.nodes) - len(self.graph.nodes)
        self.result_slots = {old: new.slot for old, new in zip(graph.results, self.graph.results, strict=True)}
        needed = set(self.graph.results)
        self._steps: list[_Step] = []
        for launch in reversed(self.launches):
            finished = {*launch.inputs, *launch.outputs} - needed
            needed.update(launch.inputs)
            slots = (tuple(value.slot for value in values) for values in (launch.inputs, launch.outputs, finished))
            self._steps.append(_Step(launch.run, *slots))
        self._steps.reverse()

    def run(self, arrays: list[Storage]) -> None:
        """Fills in `arrays`, by slot. The memory of one that is let go is what the runtime hands out next."""
        for step in self._steps:
            arrays_made = step.run([arrays[slot] for slot in step.inputs])
            for number, slot in enumerate(step.outputs):
                arrays[slot] = arrays_made[number]
            del arrays_made
            for slot in step.finished:
                arrays[slot] = None  # type: ignore[call-overload]
